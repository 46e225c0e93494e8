"""From two models' predictions for the same tokens to the report's figures."""

import math
from typing import Any

import torch

from weighbridge.report import LayerDrift

_PERCENTILES = (50, 90, 99)


class Scores:
    def __init__(self) -> None:
        self._divergences: list[torch.Tensor] = []
        self._agreements: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []
        self._reference_losses: list[torch.Tensor] = []

    def add(self, targets: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor | None) -> None:
        """Takes log-probabilities [tokens, vocabulary], and uses `ours` up."""
        index = targets.to(ours.device).unsqueeze(1)
        self._losses.append(-ours.gather(1, index).flatten())
        if theirs is not None:
            self._reference_losses.append(-theirs.gather(1, index).flatten())
            self._agreements.append(ours.argmax(-1) == theirs.argmax(-1))
            gaps = ours.neg_().add_(theirs).masked_fill_(theirs == -math.inf, 0)
            self._divergences.append(gaps.mul_(theirs.exp()).sum(-1))

    def figures(self) -> dict[str, Any]:
        losses = _joined(self._losses)
        figures = {"tokens": len(losses), "candidate_perplexity": float(losses.mean().exp())}
        if not self._divergences:
            return figures
        divergences, reference_losses = _joined(self._divergences), _joined(self._reference_losses)
        ratio = float((losses - reference_losses).mean().exp())
        return figures | {
            "kl_mean": float(divergences.mean()),
            "kl_standard_error": _standard_error(divergences),
            "kl_percentiles": {f"p{p}": float(divergences.quantile(p / 100)) for p in _PERCENTILES}
            | {"max": float(divergences.max())},
            "reference_perplexity": float(reference_losses.mean().exp()),
            "perplexity_ratio": ratio,
            "perplexity_ratio_standard_error": ratio * _standard_error(losses - reference_losses),
            "top1_agreement": float(_joined(self._agreements).mean()),
            "top1_standard_error": _standard_error(_joined(self._agreements)),
        }


def _joined(chunks: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(chunks).cpu().double()


def _standard_error(values: torch.Tensor) -> float:
    return float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def layer_drift(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> list[LayerDrift]:
    if [probe.shape for probe in ours] != [probe.shape for probe in theirs]:
        return []
    drift = []
    for layer, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        # Token by token: the few with huge states would otherwise be all that counts.
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
        drift.append(LayerDrift(layer=layer, relative_error=float(errors.mean())))
    return drift
