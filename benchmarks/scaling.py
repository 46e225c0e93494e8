"""Weighbridge against itself, as whole processes at level `weights`, with the input cached."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.checkpoints import llama_checkpoint, one_matrix_checkpoint
from benchmarks.outputs import check_published
from benchmarks.processes import (
    MAX_MEBIBYTES,
    OUTPUT,
    Command,
    conversion,
    on_threads,
    take_turns,
)
from benchmarks.table import Row, Timing


def _size(source: Path) -> int:
    return sum(file.stat().st_size for file in source.iterdir())


def _time(commands: dict[str, Command], sources: list[Path], rounds: int) -> list[Timing]:
    timings = take_turns(commands, OUTPUT, rounds, lambda _: check_published(OUTPUT), sources)
    return list(timings.values())


def _threads(rounds: int) -> Row:
    """Each run is held to as many cores as it has threads, or one thread would still use two."""
    source = llama_checkpoint()
    job, cores = conversion(source, "--format nvfp4"), sorted(os.sched_getaffinity(0))
    commands = {
        name: ["taskset", "--cpu-list", ",".join(map(str, cores[:count])), *on_threads(count, job)]
        for name, count in (("Two threads", 2), ("One thread", 1))
    }
    two, one = _time(commands, [source], rounds)
    return Row("NVFP4 with scale search, two threads", two, one, min_speed=1.8)


def _growth(work: str, large: Path, small: Path, options: str, rounds: int) -> Row:
    sources = [large, small]
    commands = {f"{_size(source) / 1e9:.2f} GB": conversion(source, options) for source in sources}
    ours, other = _time(commands, sources, rounds)
    in_proportion = round(_size(large) / _size(small), 1)
    return Row(
        f"{work}, {ours.name}", ours, other, max_time=in_proportion, max_mebibytes=MAX_MEBIBYTES
    )


def measure(rounds: int) -> Iterator[Row]:
    yield _threads(rounds)
    yield _growth("FP8", llama_checkpoint(50), llama_checkpoint(3), "--format fp8", rounds)
    matrices = one_matrix_checkpoint(4), one_matrix_checkpoint(0.4)
    yield _growth("FP8 of one tensor", *matrices, "--format fp8", rounds)
    yield _growth("NVFP4 of one tensor", *matrices, "--format nvfp4", rounds)
