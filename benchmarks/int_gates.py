"""The figures on which the gates of integer weights were fitted, and what those gates catch.

Run from the checkout: python -m benchmarks.int_gates [rounding] [peers] [damage]
"""

import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import weighbridge
from benchmarks.peer_integers import OUTPUTS, source_model
from benchmarks.quality import print_row

_MODELS = (
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "EleutherAI/pythia-160m",
)
_SCHEMES = [(bits, scope) for bits in (2, 3, 4, 8) for scope in ("group", "channel", "tensor")]
_SCALES = (".weight_scale", ".scales")
_FACTOR = 1.25


def _worst_sqnrs(weight: torch.Tensor, bits: int, scope: str) -> tuple[float, float]:
    """Returns the SQNR and the row SQNR of plain symmetric rounding, in groups of 128."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128))
    size = {"group": 128, "channel": padded.shape[1], "tensor": padded.numel()}[scope]
    groups, limit = padded.view(-1, size), 2 ** (bits - 1)
    scales = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / (limit - 0.5)
    rounded = (groups / scales).round().clamp(-limit, limit - 1) * scales
    error, energy = (rounded - groups).view_as(padded).square().sum(1), weight.square().sum(1)
    ratios = energy.sum() / error.sum(), (energy.clamp(min=energy.mean()) / error).min()
    return 10 * ratios[0].log10().item(), 10 * ratios[1].log10().item()


def rounding() -> None:
    figures: dict[tuple[int, str], list[tuple[float, float]]] = {each: [] for each in _SCHEMES}
    for model in _MODELS:
        folder = Path(snapshot_download(model, allow_patterns=["model.safetensors"]))
        for name, weight in load_file(folder / "model.safetensors").items():
            if weight.ndim == 2 and ".layers." in name:
                for scheme in _SCHEMES:
                    figures[scheme].append(_worst_sqnrs(weight.float(), *scheme))
    print("| Bits | A scale for each | Worst SQNR | Worst row |\n|--:|---|--:|--:|")
    for (bits, scope), pairs in figures.items():
        whole, row = map(min, zip(*pairs, strict=True))
        print(f"| {bits} | {scope} | {whole:.1f} | {row:.1f} |")


def peers() -> None:
    print("| | Worst SQNR | KL | Perplexity ratio | Top-1 | Verdict |\n|---|--:|--:|--:|--:|---|")
    for name, make in OUTPUTS.items():
        folder = make()
        tensors = weighbridge.open_checkpoint(folder).tensors
        for key, expected in load_file(f"{folder}.expected.safetensors").items():
            torch.testing.assert_close(torch.tensor(tensors[key].read()), expected)
        print_row(name, weighbridge.validate(folder, source_model(), validation={"prompts": []}))


def _named(folder: Path, step: int, damage: Callable[[torch.Tensor], object]) -> str:
    """Damages the scales of every `step`th weight in one copy, and counts those that are named."""
    tensors = load_file(folder / "model.safetensors")
    victims = sorted(name for name in tensors if name.endswith(_SCALES))[::step]
    for name in victims:
        damage(tensors[name])
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        save_file(tensors, Path(copy, "model.safetensors"))
        report = weighbridge.validate(copy, source_model(), validation={"level": "weights"})
    named = {finding.tensor for finding in report.findings if finding.severity == "fail"}
    damaged = {name.split("_proj.")[0] + "_proj.weight" for name in victims}
    return f"{len(named & damaged)} of {len(damaged)}, and {len(named - damaged - {None})} others"


def damage() -> None:
    chance = random.Random(0)

    def one_scale(scales: torch.Tensor) -> None:
        scales.view(-1)[chance.randrange(scales.numel())] *= _FACTOR

    print("| Named | One scale of a weight | All of its scales |\n|---|--:|--:|")
    for name, make in OUTPUTS.items():
        if "nf4" in name:  # Its scales are codes themselves.
            continue
        one, every = _named(make(), 2, one_scale), _named(make(), 15, lambda s: s.mul_(_FACTOR))
        print(f"| {name} | {one} | {every} |", flush=True)


if __name__ == "__main__":
    parts = {"rounding": rounding, "peers": peers, "damage": damage}
    for part in sys.argv[1:] or parts:
        parts[part]()
