"""A LoRA of rank 16 on every linear layer, merged and converted by whole processes as in `jobs`."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks import outputs
from benchmarks.checkpoints import llama_checkpoint
from benchmarks.peers import peft_and_llm_compressor
from benchmarks.processes import MAX_MEBIBYTES, OUTPUT, WORK, conversion, take_turns
from benchmarks.table import Row

_RANK = 16
_PEER = "PEFT, then llm-compressor"
_MERGED = WORK / "merged"


def _write_adapter(source: Path) -> Path:
    folder = WORK / f"{source.name}-lora"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    tensors = {}
    for shard in sorted(source.glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if name.endswith("_proj.weight"):
                    rows, cols = file.get_slice(name).get_shape()
                    module = f"base_model.model.{name.removesuffix('.weight')}"
                    tensors[f"{module}.lora_A.weight"] = torch.randn(_RANK, cols) * 0.03
                    tensors[f"{module}.lora_B.weight"] = torch.randn(rows, _RANK) * 0.03
    save_file(tensors, folder / "adapter_model.safetensors")
    layers = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK, "target_modules": layers}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _check(name: str) -> None:
    """Each result is held to what PEFT merged. The base alone has some 10 dB against that."""
    if name != _PEER:
        outputs.check_published(OUTPUT)
    outputs.check_fp8(_MERGED, OUTPUT)


def measure(rounds: int) -> Iterator[Row]:
    source = llama_checkpoint()
    adapter = _write_adapter(source)
    commands = {
        _PEER: peft_and_llm_compressor(source, adapter, _MERGED, OUTPUT),
        "3 GB and a LoRA to FP8": [*conversion(source, "--format fp8"), "--adapter", adapter],
    }
    peer, ours = take_turns(commands, OUTPUT, rounds, _check, cached=[source]).values()
    shutil.rmtree(_MERGED)
    yield Row(ours.name, ours, peer, min_speed=3, max_mebibytes=MAX_MEBIBYTES)
