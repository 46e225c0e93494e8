"""Progress on standard error: one live line on a terminal, plain lines in a log."""

import shutil
import sys
import time

from weighbridge.contract.job import Job
from weighbridge_service.cli.terminal import printable
from weighbridge_service.reports.wording import byte_count

_BAR_WIDTH = 24
_LOG_SECONDS = 15
_REDRAW_SECONDS = 0.1
_RATE_AFTER_SECONDS = 1


class ProgressLine:
    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._stage = ""
        # When this stage first moved, and where it stood. Stages differ too much to share a rate.
        self._origin: tuple[float, int] | None = None
        self._done = 0
        self._is_live = sys.stderr.isatty()

    def show(self, job: Job) -> None:
        stage = "queued" if job.status == "queued" else job.progress.stage
        waiting = job.waiting_for
        note = waiting.message if waiting and waiting.code != "free_worker" else ""
        self.update(stage, job.progress.done_bytes, job.progress.total_bytes, note)

    def update(self, stage: str, done: int, total: int, note: str = "") -> None:
        now, is_new = time.monotonic(), stage != self._stage
        if is_new:
            self._stage, self._origin = stage, None
        elif self._origin is None and done > self._done:
            self._origin = now, done
        self._done = done
        if not is_new and now - self._shown < (_REDRAW_SECONDS if self._is_live else _LOG_SECONDS):
            return
        self._shown, share = now, done / max(total, 1)
        note = printable(note) or self._pace(now, done, total)
        line = f"{stage:<10}{share:4.0%} {_duration(now - self._started):>6}  {note}".rstrip()
        if self._is_live:
            line = f"[{'#' * round(share * _BAR_WIDTH):<{_BAR_WIDTH}}] {line}"
            width = shutil.get_terminal_size().columns - 1  # A line that wraps cannot be redrawn.
            print(f"\r{line[:width]}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._is_live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _pace(self, now: float, done: int, total: int) -> str:
        since, before = self._origin or (now, done)
        if now - since < _RATE_AFTER_SECONDS or done <= before:
            return ""
        rate = (done - before) / (now - since)
        return f"{byte_count(rate)}/s, about {_duration((total - done) / rate)} left"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
