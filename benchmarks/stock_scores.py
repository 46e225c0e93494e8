"""Measures KL with stock transformers in float32, so that no code of ours scores our own work."""

from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from benchmarks.rounding_texts import SCORED_TOKENS, windows_of


class Scorer:
    def __init__(self, source: Path, texts: Sequence[str]) -> None:
        transformers.logging.disable_progress_bar()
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
    options = {}
    declared = getattr(transformers.AutoConfig.from_pretrained(folder), "quantization_config", {})
    if declared.get("quant_method") == "compressed-tensors":
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **options
    )
    return model.float()


@torch.no_grad()
def _predict(model, window: list[int]) -> torch.Tensor:
    return model(torch.tensor([window]), use_cache=False).logits[0].log_softmax(-1)
