"""Weighbridge against itself, as whole processes at level `weights`, with the input cached.

A run on fewer threads is held to as many cores. NVFP4 has its scale search on.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.checkpoints import llama_checkpoint, one_matrix_checkpoint
from benchmarks.outputs import check_published
from benchmarks.processes import MAX_MEBIBYTES, OUTPUT, Command, conversion, on_threads, take_turns
from benchmarks.table import Row, Timing


def _size(source: Path) -> int:
    return sum(file.stat().st_size for file in source.iterdir())


def _time(
    commands: dict[str, Command], output: Path, sources: list[Path], rounds: int
) -> list[Timing]:
    timings = take_turns(commands, output, rounds, lambda _: check_published(output), sources)
    return list(timings.values())


def _threads(work: str, output: Path, rounds: int) -> Row:
    source, cores = llama_checkpoint(), sorted(os.sched_getaffinity(0))
    job = conversion(source, "--format nvfp4", output)
    commands = {
        name: ["taskset", "--cpu-list", ",".join(map(str, cores[:count])), *on_threads(count, job)]
        for name, count in (("Two threads", 2), ("One thread", 1))
    }
    return Row(work, *_time(commands, output, [source], rounds), min_speed=1.8)


def _growth(work: str, large: Path, small: Path, options: str, rounds: int) -> Row:
    sources = [large, small]
    commands = {f"{_size(source) / 1e9:.2f} GB": conversion(source, options) for source in sources}
    ours, other = _time(commands, OUTPUT, sources, rounds)
    in_proportion = round(_size(large) / _size(small), 1)
    return Row(
        f"{work}, {ours.name}", ours, other, max_time=in_proportion, max_mebibytes=MAX_MEBIBYTES
    )


def measure(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        yield _threads("Two threads, 3 GB to NVFP4 in memory", Path(memory, "output"), rounds)
    yield _threads("The same to disk", OUTPUT, rounds)
    yield _growth("FP8", llama_checkpoint(50), llama_checkpoint(3), "--format fp8", rounds)
    matrices = one_matrix_checkpoint(4), one_matrix_checkpoint(0.4)
    yield _growth("FP8 of one tensor", *matrices, "--format fp8", rounds)
    yield _growth("NVFP4 of one tensor", *matrices, "--format nvfp4", rounds)
