"""Times scoring against its matrix products alone, in a process set up as a unit's is.

Scoring starts from the weights in their files, and ends with the figures.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import weighbridge
from benchmarks.processes import OUTPUT
from benchmarks.table import Row, Timing
from weighbridge.contract.request import Validation
from weighbridge.quality.probes.causal import CausalProbe
from weighbridge.quality.probes.trial import Trial
from weighbridge.runner.memory import run_within_memory
from weighbridge.runner.models import load_model
from weighbridge.runner.processors import load_tokenizer
from weighbridge.runner.session import torch_session
from weighbridge.runner.texts import evaluation_text
from weighbridge_workers.unit_process import DEFAULT_ENVIRONMENT

_CPU = torch.device("cpu")
_VALIDATION = Validation(prompts=())
_HEAD_TOKENS = 128
_KEPT_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20)}  # as in a unit that runs a model


def measure(source: Path, rounds: int) -> Iterator[Row]:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    weighbridge.convert(source, "fp8", OUTPUT, validation={"level": "none"})
    command = [sys.executable, "-m", __name__, source, OUTPUT, str(max(rounds, 5))]
    seconds = json.loads(
        subprocess.check_output(command, env=DEFAULT_ENVIRONMENT | _KEPT_MEMORY | os.environ)
    )
    shutil.rmtree(OUTPUT)
    yield Row("Scoring", *(Timing(*named) for named in seconds.items()), max_time=1.4)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _scoring(checkpoints: list[weighbridge.Checkpoint]) -> float:
    def run(footprint, advance) -> float:
        models = (load_model(checkpoint, _CPU) for checkpoint in checkpoints)
        trial = Trial(*models, [evaluation_text()], _VALIDATION, footprint, advance)
        vars(trial)["tokenizer"] = load_tokenizer(checkpoints[0])
        return _seconds(lambda: CausalProbe().measure(trial))

    return run_within_memory(run, checkpoints, _CPU, lambda _: None, may_keep_weights=True)


def _products(reference: weighbridge.Checkpoint) -> float:
    """Multiplies by float32 weights that are in memory, with the faster of oneDNN and MKL."""
    matrices = [t for t in reference.tensors.values() if len(t.shape) == 2]
    weights = [torch.from_numpy(t.read().astype("float32")) for t in matrices]
    inputs = {t.cols: torch.randn(_VALIDATION.tokens, t.cols) for t in matrices}

    def run(multiply: Callable[..., object]) -> None:
        for weight in weights:
            # The tied embedding is the head, whose logits are fastest in chunks that are reused.
            is_head = len(weight) == reference.setting("vocab_size")
            for rows in inputs[weight.shape[1]].split(_HEAD_TOKENS if is_head else 1 << 20):
                multiply(rows, weight)

    def in_onednn(rows: torch.Tensor, weight: torch.Tensor) -> object:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")

    one_model = min(_seconds(lambda f=f: run(f)) for f in (torch.nn.functional.linear, in_onednn))
    return 2 * one_model


def main(reference: str, candidate: str, rounds: str) -> None:
    checkpoints = [weighbridge.open_checkpoint(folder) for folder in (reference, candidate)]
    with torch_session():
        times = [(_scoring(checkpoints), _products(checkpoints[0])) for _ in range(int(rounds))]
    print(
        json.dumps(
            dict(zip(["Weighbridge", "Its products alone"], zip(*times, strict=True), strict=True))
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
