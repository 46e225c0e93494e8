"""Runs jobs on a model of 90,543 tensors, each unit in a new process, and prints their peaks.

Run from the checkout, on Linux: python -m benchmarks.units [NAME ...]
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.machine import processor_name
from benchmarks.processes import WORK
from weighbridge_workers.unit_process import DEFAULT_ENVIRONMENT

TARGET_MEBIBYTES = 300
_SMALL_SHARDS = {"max_shard_size": 5_000_000}
JOBS = {
    "fp8": {"target": {"format": "fp8", **_SMALL_SHARDS}},
    "nvfp4": {"target": {"format": "nvfp4", **_SMALL_SHARDS}},
    "amx": {"target": {"format": "amx", **_SMALL_SHARDS}},
    "amx-tensors": {"target": {"format": "amx", "layout": "tensors", **_SMALL_SHARDS}},
    "torch": {"target": {"format": "torch", "dtype": "float16", **_SMALL_SHARDS}},
    "fp8-one-file": {"target": {"format": "fp8"}},
    "nvfp4-one-file": {"target": {"format": "nvfp4"}},
    "pt": {"target": {"format": "torch", "container": "pt"}},
    "validate": {},
}
_STAGES = ("plan", "convert", "store", "check 0", "check", "publish")
_SIZE, _EXPERTS, _VOCABULARY = 32, 500, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--layers", type=int, default=60, help="each has 1,509 tensors")
    options = parser.parse_args()
    source = moe_checkpoint(options.layers)
    print(f"{processor_name()}. The most MiB and CPU seconds that one unit took.\n")
    print(f"| Job | Files | {' | '.join(_STAGES)} |\n|---|--:|{'--:|' * len(_STAGES)}")
    for name in options.names or JOBS:
        costs = _run_job(source, JOBS[name])
        cells = [_cell(costs[stage]) if stage in costs else "" for stage in _STAGES]
        print(f"| {name} | {len(costs.get('convert', ()))} | {' | '.join(cells)} |", flush=True)


def _cell(costs: list[tuple[float, float]]) -> str:
    mebibytes, seconds = map(max, zip(*costs, strict=True))
    missed = " **missed**" * (mebibytes > TARGET_MEBIBYTES)
    return f"{mebibytes:.0f} MiB{missed}, {seconds:.1f} s"


def moe_checkpoint(layers: int) -> Path:
    """Returns a Qwen3-MoE whose matrices are 32 by 32, with a shard for each layer."""
    import numpy as np

    from weighbridge.formats.containers.safetensors.writer import small_safetensors
    from weighbridge_kernels.dtypes import BF16

    folder = WORK / f"moe-{layers}"
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    chance, homes = np.random.default_rng(0), {}
    for layer in range(layers):
        file = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        arrays = {
            f"{name}.weight": chance.normal(len(shape) == 1, 0.02, shape).astype(BF16)
            for name, shape in _shapes(layer).items()
        }
        (folder / file).write_bytes(small_safetensors(arrays))
        homes |= dict.fromkeys(arrays, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "num_experts": _EXPERTS,
        "vocab_size": _VOCABULARY,
        "tie_word_embeddings": False,
        **dict.fromkeys(("hidden_size", "moe_intermediate_size", "head_dim"), _SIZE),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _shapes(layer: int) -> dict[str, tuple[int, ...]]:
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"]
    matrices += [
        f"mlp.experts.{expert}.{part}_proj"
        for expert in range(_EXPERTS)
        for part in ("gate", "up", "down")
    ]
    norms = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
    shapes = dict.fromkeys(matrices, (_SIZE, _SIZE)) | dict.fromkeys(norms, (_SIZE,))
    shapes["mlp.gate"] = (_EXPERTS, _SIZE)
    table = (_VOCABULARY, _SIZE)
    ends = {"model.embed_tokens": table, "model.norm": (_SIZE,), "lm_head": table}
    inside = {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}
    return inside | ({} if layer else ends)


def _run_job(source: Path, fields: dict[str, object]) -> dict[str, list[tuple[float, float]]]:
    """Returns each unit's peak in MiB and its CPU seconds, by stage."""
    folder = WORK / "units"
    shutil.rmtree(folder, ignore_errors=True)
    request = {"source": str(source), "validation": {"level": "weights"}, **fields}
    if not fields:
        request["reference"] = str(source)
    places = {"destination": str(folder / "output"), "workspace": str(folder / "workspace")}
    job = {"id": "benchmark", "request": request, **places}
    results, costs = {}, {}

    def run(stage: str, index: int) -> dict[str, object]:
        done = subprocess.run(
            [sys.executable, "-c", "import benchmarks.units as units; units.run_one_unit()"],
            input=json.dumps([job, stage, index, results]).encode(),
            stdout=subprocess.PIPE,
            env=DEFAULT_ENVIRONMENT | dict(os.environ),
            check=True,
        )
        result, *cost = json.loads(done.stdout)
        costs.setdefault("check 0" if (stage, index) == ("check", 0) else stage, []).append(cost)
        return result

    results["plan"] = [run("plan", 0)]
    for stage in results["plan"][0]["stages"]:
        results[stage["name"]] = [run(stage["name"], n) for n in range(len(stage["unit_bytes"]))]
    if (outcome := results["publish"][0])["status"] != "succeeded":
        raise SystemExit(f"the job was rejected: {outcome['error']}")
    shutil.rmtree(folder)
    return costs


def run_one_unit() -> None:
    """Runs the unit that stdin names, and prints its result and its costs."""
    from weighbridge.stages.protocol import JobContext
    from weighbridge.stages.units import run_unit

    job, stage, index, results = json.load(sys.stdin)
    started = time.process_time()
    result = run_unit(JobContext.model_validate(job), stage, index, results, lambda done: None)
    # Not getrusage, whose peak starts at that of the parent.
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(json.dumps([result, int(kibibytes) / 1024, time.process_time() - started]))


if __name__ == "__main__":
    main()
