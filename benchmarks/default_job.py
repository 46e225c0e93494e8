"""SmolLM2-135M to FP8 with default options, which score 2,048 tokens and take four samples.

The command has no cache of the reference. The service's second job is timed from
`POST /jobs` until it has succeeded.
The products are those of all linear layers of both models, in oneDNN or MKL, whichever is faster.
"""

import json
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import outputs, scoring
from benchmarks.checkpoints import smollm2
from benchmarks.cluster import seconds_of
from benchmarks.peers import llm_compressor
from benchmarks.processes import OUTPUT, WEIGHBRIDGE, WORK, take_turns
from benchmarks.release import RELEASE, released_command
from benchmarks.table import Row, Timing
from tests import servers
from tests.service.driving import submit
from weighbridge.runner.texts import evaluation_text

_PEER = "llm-compressor, then a transformers script"
_ERRORS = {
    "kl_mean": "kl_standard_error",
    "perplexity_ratio": "perplexity_ratio_standard_error",
    "top1_agreement": "top1_standard_error",
}


def require_same_work(ours: dict, released: dict) -> None:
    """Prints both releases' figures. They differ where a rounded input falls on another code."""
    for name, error in _ERRORS.items():
        away = abs(ours[name] - released[name]) / ours[error]
        print(
            f"{name}: {ours[name]:.4f}, {away:.2f} errors from {released[name]:.4f}",
            file=sys.stderr,
        )
        if away > 3:
            raise AssertionError(f"{name} is not that of {RELEASE}")
    counts = [(each["tokens"], len(each["samples"])) for each in (ours, released)]
    if counts[0] != counts[1]:
        raise AssertionError(f"the counts of tokens and samples differ: {counts}")


def _commands(source: Path, rounds: int) -> Iterator[Row]:
    text, figures = WORK / "text.txt", {}
    text.write_text(evaluation_text())
    script = [sys.executable, "-m", "benchmarks.plain_script", source, OUTPUT, text]
    steps = [
        shlex.join(map(str, step))
        for step in (llm_compressor(source, OUTPUT, "FP8_DYNAMIC"), script)
    ]
    job = ["convert", source, OUTPUT, "--format", "fp8"]
    commands = {
        "Weighbridge": ["env", "WEIGHBRIDGE_STORE=", WEIGHBRIDGE, *job],
        RELEASE: [released_command(), *job],
        _PEER: ["sh", "-c", " && ".join(steps)],
    }

    def check(name: str) -> None:
        outputs.check_fp8(source, OUTPUT)
        if name != _PEER:
            outputs.check_published(OUTPUT)
            figures[name] = json.loads((OUTPUT / "weighbridge-report.json").read_text())[
                "generation"
            ]

    ours, released, peer = take_turns(commands, OUTPUT, rounds, check, cached=[source]).values()
    require_same_work(*figures.values())
    yield Row("The default job", ours, released, min_speed=2)
    yield Row("The default job", ours, peer, min_speed=3)


def _second_format(source: Path, rounds: int) -> Iterator[Row]:
    programs = {"Weighbridge": WEIGHBRIDGE, RELEASE: released_command()}
    targets = {
        "FP8 per tensor": {"format": "fp8", "granularity": "tensor"},
        "NVFP4": {"format": "nvfp4"},
    }
    seconds: dict[tuple[str, str], list[float]] = {}
    figures = {}
    for _ in range(rounds):
        for name, program in programs.items():
            settings = {"WEIGHBRIDGE_ALLOW": str(source.parents[2])}
            with (
                tempfile.TemporaryDirectory(dir=WORK.resolve()) as folder,
                servers.service(Path(folder), settings, program=program) as (_, api),
            ):
                for work, target in {"first": {"format": "fp8"}, **targets}.items():
                    job_id = submit(api, {"source": str(source), "target": target})
                    seconds.setdefault((work, name), []).append(seconds_of(api, job_id))
                    figures[work, name] = api.get(f"/jobs/{job_id}/report").json()["generation"]
    for work in targets:
        require_same_work(*(figures[work, name] for name in programs))
        timings = (Timing(name, seconds[work, name]) for name in programs)
        yield Row(f"{work} after FP8, on a running service", *timings, min_speed=4)


def measure(rounds: int) -> Iterator[Row]:
    yield from _commands(smollm2(), rounds)
    yield from scoring.measure(smollm2(), rounds)
    yield from _second_format(smollm2(), rounds)
