"""Converts a random Llama to FP8 and validates it at level `generation`, as whole processes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.processes import WORK
from benchmarks.table import Timing

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
LLAMA_8B = dict(zip(_SIZES, (4096, 14336, 32, 32, 8, 128256), strict=True))
TINY = dict(zip(_SIZES, (64, 128, 1, 4, 2, 512), strict=True))
_VALIDATION_SECONDS = 60

_CONVERT = """import sys, weighbridge
source, output, device = sys.argv[1:]
weighbridge.convert(source, "fp8", output, device=device, validation={"level": "weights"})
"""
_VALIDATE = """import json, sys, weighbridge
source, output, device, validation = sys.argv[1:]
validation = json.loads(validation)
report = weighbridge.validate(output, source, device=device, validation=validation)
if not report.generation or report.generation.tokens != validation["tokens"]:
    sys.exit(f"the models were not run: {report.findings}")
"""


def measure(sizes: dict[str, int], rounds: int) -> Iterator[tuple[str, Timing, int | None]]:
    """Each work, its time, and the seconds that it may take."""
    WORK.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        source, digests = Path(folder, "source"), []
        _write_llama(source, sizes)
        for device in ("cpu", "gpu"):
            output, seconds = Path(folder, "fp8"), []
            for _ in range(rounds):
                shutil.rmtree(output, ignore_errors=True)
                seconds.append(_seconds(_CONVERT, source, output, device))
            manifest = json.loads((output / "weighbridge-manifest.json").read_text())
            digests.append([f for f in manifest["files"] if f["name"].endswith(".safetensors")])
            yield f"To FP8 at level `weights`, `device: {device}`", Timing(device, seconds), None
        if not digests[0] or digests[0] != digests[1]:
            raise AssertionError("the GPU's files are not the CPU's")
        validation = {"level": "generation", "tokens": 2048}
        if sizes is TINY:
            validation |= {"tokens": 16, "prompts": []}
        for device in ("auto", "gpu"):
            arguments = source, output, device, json.dumps(validation)
            timing = Timing(device, [_seconds(_VALIDATE, *arguments) for _ in range(rounds)])
            yield (
                f"Validation at level `generation`, `device: {device}`",
                timing,
                _VALIDATION_SECONDS,
            )
        store = str(Path(folder, "store"))
        seconds = [_seconds(_VALIDATE, *arguments, store=store) for _ in range(1 + rounds)]
        yield "The same, with the reference in the cache", Timing("gpu", seconds[1:]), None


def _seconds(program: str, *arguments: str | Path, store: str = "") -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", program, *arguments],
        check=True,
        env=os.environ | {"WEIGHBRIDGE_STORE": store},
    )
    return time.perf_counter() - started


def _write_llama(folder: Path, sizes: dict[str, int]) -> None:
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = list(transformers.LlamaForCausalLM(config).state_dict().items())
    torch.manual_seed(0)
    device, homes, shards = "cuda" if torch.cuda.is_available() else "cpu", {}, 4
    for number in range(shards):
        file = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        tensors = {
            name: torch.empty_like(meta, device=device)
            .normal_(meta.ndim == 1, 0.02)
            .bfloat16()
            .cpu()
            for name, meta in shapes[
                len(shapes) * number // shards : len(shapes) * (number + 1) // shards
            ]
        }
        save_file(tensors, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    torch.cuda.empty_cache()

    # A token for each byte, spread out so that all of the embedding is read, as for a real text.
    alphabet, step = sorted(pre_tokenizers.ByteLevel.alphabet()), sizes["vocab_size"] // 256
    vocabulary = {f"unused{number}": number for number in range(256 * step) if number % step}
    vocabulary |= {char: number * step for number, char in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
