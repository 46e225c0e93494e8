"""Measures KL with stock transformers in float32, so that no code of ours scores our own work."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from benchmarks.rounding_texts import SCORED_TOKENS, windows_of


class Scorer:
    def __init__(self, source: Path, texts: Sequence[str]) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._windows = [windows_of(source, text, SCORED_TOKENS) for text in texts]
        model = _load(source)
        self._expected = [[_predict(model, each) for each in text] for text in self._windows]

    def divergences(self, folder: Path) -> list[float]:
        """Returns the mean KL for each text."""
        model, means = _load(folder), []
        for windows, expected in zip(self._windows, self._expected, strict=True):
            total = sum(
                float((theirs.exp() * (theirs - _predict(model, window))).sum())
                for window, theirs in zip(windows, expected, strict=True)
            )
            means.append(total / sum(map(len, windows)))
        return means


def _load(folder: Path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if quantizer := getattr(model, "hf_quantizer", None):
        # The first call would do this, but leave some weights in bfloat16.
        quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)


class _FastLinear(torch.overrides.TorchFunctionMode):
    """torch's convolution gives the same product, and on AMD's processors three times as fast."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.nn.functional.linear or args[0].ndim != 3:
            return func(*args, **kwargs or {})
        pixels, weight = args[0][:, None].permute(0, 3, 1, 2), args[1][..., None, None]
        return torch.conv2d(pixels, weight, *args[2:]).permute(0, 2, 3, 1)[:, 0]


@torch.no_grad()
def _predict(model, window: list[int]) -> torch.Tensor:
    with _FastLinear():
        return model(torch.tensor([window]), use_cache=False).logits[0].log_softmax(-1)
