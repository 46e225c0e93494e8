"""Whole processes as in `jobs`, to integers, beside llm-compressor and our other formats."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import outputs
from benchmarks.checkpoints import llama_checkpoint
from benchmarks.peers import llm_compressor
from benchmarks.processes import MAX_MEBIBYTES, OUTPUT, conversion, take_turns
from benchmarks.table import Row

_PEER = "llm-compressor"
_JOBS = {
    "3 GB to INT4": ("--format int4 --no-scale-search", outputs.check_int4),
    "3 GB to INT4, with scale search": ("--format int4", outputs.check_int4),
    "Our NVFP4": ("--format nvfp4", outputs.check_nvfp4),
    "3 GB to INT8": ("--format int8", outputs.check_int8),
    "Our FP8": ("--format fp8", outputs.check_fp8),
}


def _check(source: Path, name: str) -> None:
    if name == _PEER:
        outputs.check_int4(source, OUTPUT)
    else:
        outputs.check_published(OUTPUT)
        _JOBS[name][1](source, OUTPUT)


def measure(rounds: int) -> Iterator[Row]:
    source = llama_checkpoint()
    commands = {name: conversion(source, options) for name, (options, _) in _JOBS.items()}
    commands[_PEER] = llm_compressor(source, OUTPUT, "W4A16")
    timings = take_turns(commands, OUTPUT, rounds, partial(_check, source), cached=[source])
    plain, searched, nvfp4, int8, fp8, peer = timings.values()
    yield Row(plain.name, plain, peer, min_speed=10, max_mebibytes=MAX_MEBIBYTES)
    yield Row(searched.name, searched, nvfp4, max_time=1, max_mebibytes=MAX_MEBIBYTES)
    yield Row(int8.name, int8, fp8, max_time=1.15, max_mebibytes=MAX_MEBIBYTES)
