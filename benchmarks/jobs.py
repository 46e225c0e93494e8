"""Whole processes, on all cores, with the input in the page cache.

Ours are at level `weights`: they hash, flush, read back and check their output. The peers do none
of that. The floor reads the input, writes, hashes and flushes as many bytes, and reads both again.
"""

import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks import floor, outputs
from benchmarks.checkpoints import llama_checkpoint
from benchmarks.llama_cpp import gguf_of, smollm2_gguf
from benchmarks.peers import llm_compressor, transformers_gguf
from benchmarks.processes import (
    MAX_MEBIBYTES,
    OUTPUT,
    Command,
    conversion,
    on_threads,
    run_measured,
    take_turns,
)
from benchmarks.table import Row, Timing
from weighbridge_kernels.cpu import thread_count

_PEER, _FLOOR = "llm-compressor", "The floor"


def _compare(
    source: Path,
    ours: Mapping[str, Command],
    peers: Mapping[str, Command],
    check_output: Callable[[Path, Path], None],
    rounds: int,
) -> list[Timing]:
    """Ours, the floor of the first of them, and the peers."""

    def check(name: str) -> None:
        if name in ours:
            outputs.check_published(OUTPUT)
        if name != _FLOOR:
            check_output(source, OUTPUT)

    shutil.rmtree(OUTPUT, ignore_errors=True)
    run_measured(next(iter(ours.values())))
    size = sum(file.stat().st_size for file in OUTPUT.iterdir())
    copy = [sys.executable, floor.__file__, source, OUTPUT, str(size), str(thread_count())]
    commands = {**ours, _FLOOR: copy, **peers}
    return list(take_turns(commands, OUTPUT, rounds, check, cached=[source]).values())


def _near_floor(work: str, ours: Timing, least: Timing, max_time: float = 1.3) -> Row:
    return Row(work, ours, least, max_time=max_time, max_mebibytes=MAX_MEBIBYTES)


def _quantizing(source: Path, rounds: int) -> Iterator[Row]:
    for work, granularity, scheme in (
        ("3 GB to FP8", "channel", "FP8_DYNAMIC"),
        ("3 GB to FP8 in blocks", "block", "FP8_BLOCK"),
    ):
        job = {work: conversion(source, f"--format fp8 --granularity {granularity}")}
        peers = {_PEER: llm_compressor(source, OUTPUT, scheme)}
        ours, least, peer = _compare(source, job, peers, outputs.check_fp8, rounds)
        yield Row(work, ours, peer, min_speed=10)
        yield _near_floor(work, ours, least, max_time=1.2)

    jobs = {
        "3 GB to NVFP4": conversion(source, "--format nvfp4 --no-scale-search"),
        "3 GB to NVFP4, with scale search": conversion(source, "--format nvfp4"),
    }
    peers = {_PEER: llm_compressor(source, OUTPUT, "NVFP4A16")}
    plain, searched, _, peer = _compare(source, jobs, peers, outputs.check_nvfp4, rounds)
    yield Row(plain.name, plain, peer, min_speed=20)
    yield Row(searched.name, searched, peer, min_speed=12)


def _packing(source: Path, rounds: int) -> Iterator[Row]:
    job = {"3 GB to AMX": conversion(source, "--format amx")}
    ours, least = _compare(source, job, {}, outputs.check_amx, rounds)
    yield _near_floor(ours.name, ours, least)


def _decoding(rounds: int) -> Iterator[Row]:
    options = "--format torch --dtype bfloat16"
    source = gguf_of("llama-24", llama_checkpoint(24, with_tokenizer=True), "Q4_K_M")
    job = {f"{source.stat().st_size / 1e9:.2f} GB of Q4_K_M to bf16": conversion(source, options)}
    ours, least = _compare(source, job, {}, outputs.check_decoded, rounds)
    yield _near_floor(ours.name, ours, least)

    source = smollm2_gguf("Q4_K_M")
    job = {"SmolLM2's Q4_K_M to bf16, one thread": on_threads(1, conversion(source, options))}
    peers = {"transformers": on_threads(1, transformers_gguf(source, OUTPUT))}
    ours, _, peer = _compare(source, job, peers, outputs.check_decoded, rounds)
    yield Row(ours.name, ours, peer, min_speed=10)


def measure(rounds: int) -> Iterator[Row]:
    yield from _quantizing(llama_checkpoint(), rounds)
    yield from _packing(llama_checkpoint(), rounds)
    yield from _decoding(rounds)
