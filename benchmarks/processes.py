"""Times whole commands, with the peak memory of all their processes together."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.table import Timing

WORK = Path(__file__).parent / ".work"
OUTPUT = WORK / "output"
MAX_MEBIBYTES = 512
WEIGHBRIDGE = Path(sys.executable).with_name("weighbridge")

# A virtual machine hands freed pages back to its host within seconds, and they are then slow to
# use again. Without a pause, only a command that starts quickly would still find them fast.
_SETTLE_SECONDS = 3

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    """The sum of resident sets, which counts shared libraries once for each process."""


def conversion(source: Path, options: str, output: Path = OUTPUT) -> Command:
    return [WEIGHBRIDGE, "convert", source, output, "--level", "weights", *options.split()]


def on_threads(count: int, command: Command) -> Command:
    return ["env", f"WEIGHBRIDGE_THREADS={count}", f"OMP_NUM_THREADS={count}", *command]


def run_measured(command: Command) -> Run:
    ended, sizes = threading.Event(), [0]

    def watch_memory() -> None:
        family = [process]
        while not ended.wait(0.05):
            with suppress(psutil.Error):
                # Looking for children reads all of /proc, which would take a core from the job.
                if len(sizes) % 10 == 1:
                    family = [process, *process.children(recursive=True)]
                sizes.append(sum(member.memory_info().rss for member in family))
                continue
            sizes.append(0)

    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        child = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log)
        process = psutil.Process(child.pid)
        threading.Thread(target=watch_memory, daemon=True).start()
        status = child.wait()
        seconds = time.perf_counter() - started
        ended.set()
        if status:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return Run(seconds, max(sizes))


def timing_of(name: str, runs: Sequence[Run]) -> Timing:
    return Timing(name, [run.seconds for run in runs], max(run.peak_bytes for run in runs))


def take_turns(
    commands: Mapping[str, Command],
    output: Path,
    rounds: int,
    check: Callable[[str], None] = lambda name: None,
    cached: Sequence[Path] = (),
) -> dict[str, Timing]:
    """Every command writes to `output`. `check` is told whose first output lies there."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for number in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(output, ignore_errors=True)
            os.sync()  # What one left unflushed must not fall on the next.
            time.sleep(_SETTLE_SECONDS)
            for source in cached:
                _read_into_cache(source)
            runs[name].append(run_measured(command))
            if number == 0:
                check(name)
    shutil.rmtree(output, ignore_errors=True)
    return {name: timing_of(name, done) for name, done in runs.items()}


def _read_into_cache(source: Path) -> None:
    for path in source.iterdir() if source.is_dir() else [source]:
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
