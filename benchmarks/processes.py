"""Times whole commands, with the peak memory of all their processes together."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

WORK = Path(__file__).parent / ".work"
WEIGHBRIDGE = Path(sys.executable).with_name("weighbridge")

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    """The sum of resident sets, which counts shared libraries once for each process."""


def run_measured(command: Command) -> Run:
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = psutil.Popen([str(part) for part in command], stdout=log, stderr=log)
        family, peak, samples = [process], 0, 0
        while process.poll() is None:
            with suppress(psutil.Error):
                # Looking for children reads all of /proc, which would take a core from the job.
                if samples % 10 == 0:
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            samples += 1
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return Run(seconds, peak)


def take_turns(commands: Mapping[str, Command], output: Path, rounds: int) -> dict[str, list[Run]]:
    """Every command writes to `output`, which is removed before it starts."""
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            shutil.rmtree(output, ignore_errors=True)
            runs[name].append(run_measured(command))
    shutil.rmtree(output, ignore_errors=True)
    return runs


def print_runs(runs: Mapping[str, list[Run]], peer: str) -> None:
    medians = {name: statistics.median(run.seconds for run in all_) for name, all_ in runs.items()}
    print(f"| | Median | Range | Speed over {peer} | Peak memory |\n|---|--:|--:|--:|--:|")
    for name, all_ in runs.items():
        times = sorted(run.seconds for run in all_)
        print(
            f"| {name} | {medians[name]:.2f} s | {times[0]:.2f}-{times[-1]:.2f} s "
            f"| {medians[peer] / medians[name]:.1f}x "
            f"| {max(run.peak_bytes for run in all_) / 2**20:.0f} MiB |"
        )
