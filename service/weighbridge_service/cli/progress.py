"""Shows progress on standard error: a bar on a terminal, and plain lines in a log."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from weighbridge.contract.job import Job
from weighbridge_service.reports.wording import byte_count
from weighbridge_service.text import printable

_BAR_WIDTH = 24
_LOG_SECONDS = 15
_REDRAW_SECONDS = 0.1
_RATE_AFTER_SECONDS = 1


class ProgressLine:
    def __init__(self) -> None:
        self._started_at = self._shown_at = time.monotonic()
        self._stage = ""
        # Each stage has its own rate, counted from the time and the bytes of its first advance.
        self._first_advance: tuple[float, int] | None = None
        self._done = 0
        self.seconds_left = 0.0
        """The stage will take about so long. It is 0 until the stage's rate is known."""

        self._bar = Progress(
            BarColumn(_BAR_WIDTH),
            TextColumn(
                "{task.description}",
                markup=False,
                table_column=Column(no_wrap=True, overflow="crop", ratio=1),
            ),
            console=Console(stderr=True, force_terminal=sys.stderr.isatty()),
            expand=True,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=1)
        self._has_bar = self._bar.console.is_interactive

    def show(self, job: Job) -> None:
        stage = "queued" if job.status == "queued" else job.progress.stage
        waiting = job.waiting_for
        note = waiting.message if waiting and waiting.code != "free_worker" else ""
        self.update(stage, job.progress.done_bytes, job.progress.total_bytes, note)

    def update(self, stage: str, done: int, total: int, note: str = "") -> None:
        now, is_new_stage = time.monotonic(), stage != self._stage
        if is_new_stage:
            self._stage, self._first_advance = stage, None
        elif self._first_advance is None and done > self._done:
            self._first_advance = now, done
        self._done, rate = done, self._rate(now, done)
        self.seconds_left = (total - done) / rate if rate else 0
        interval = _REDRAW_SECONDS if self._has_bar else _LOG_SECONDS
        if not is_new_stage and now - self._shown_at < interval:
            return
        self._shown_at, share = now, done / max(total, 1)
        if rate and not note:
            note = f"{byte_count(rate)}/s, about {_duration(self.seconds_left)} left"
        note = printable(note)
        line = f"{stage:<10}{share:4.0%} {_duration(now - self._started_at):>6}  {note}".rstrip()
        if self._has_bar:
            self._draw_bar(share, line)
        else:
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        """Removes the bar until the next update."""
        if self._bar.live.is_started:
            self._bar.stop()

    def _draw_bar(self, share: float, line: str) -> None:
        self._bar.update(self._task, completed=share, description=line, refresh=True)
        if not self._bar.live.is_started:
            self._bar.start()
            self._bar.console.show_cursor()  # A command that is killed could not bring it back.

    def _rate(self, now: float, done: int) -> float | None:
        since, done_then = self._first_advance or (now, done)
        if now - since < _RATE_AFTER_SECONDS or done <= done_then:
            return None
        return (done - done_then) / (now - since)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
