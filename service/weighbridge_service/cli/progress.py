"""A job's progress on standard error: one live line on a terminal, plain lines in a log."""

import sys
import time

from weighbridge.job import Job

_BAR_WIDTH = 24
_LOG_SECONDS = 15


class ProgressLine:
    def __init__(self) -> None:
        self._started = self._logged = time.monotonic()
        self._stage = ""
        self._is_live = sys.stderr.isatty()

    def show(self, job: Job) -> None:
        stage = "queued" if job.status == "queued" else job.progress.stage
        share = job.progress.done_bytes / max(job.progress.total_bytes, 1)
        now = time.monotonic()
        line = f"{stage:<10}{share:4.0%} {now - self._started:4.0f} s"
        if self._is_live:
            bar = "#" * round(share * _BAR_WIDTH)
            print(f"\r[{bar:<{_BAR_WIDTH}}] {line}\x1b[K", end="", file=sys.stderr, flush=True)
        elif stage != self._stage or now - self._logged > _LOG_SECONDS:
            print(line, file=sys.stderr, flush=True)
            self._stage, self._logged = stage, now

    def clear(self) -> None:
        if self._is_live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
