"""Turns two models' predictions for the same tokens into the report's figures."""

import math
from typing import Any

import torch

from weighbridge.contract.report import LayerDrift

_PERCENTILES = (50, 90, 99)


class Scores:
    def __init__(self) -> None:
        self.tokens = self.vocabulary = 0
        self.drift: list[LayerDrift] = []
        self._divergences: list[torch.Tensor] = []
        self._agreements: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []
        self._reference_losses: list[torch.Tensor] = []

    def add(self, targets: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor | None) -> None:
        """Takes log-probabilities [tokens, vocabulary], and uses `ours` up."""
        self.tokens, self.vocabulary = self.tokens + len(targets), ours.shape[1]
        if theirs is not None and theirs.shape[1] != ours.shape[1]:  # One has more padding.
            shared = min(theirs.shape[1], ours.shape[1])
            ours, theirs = ours[:, :shared].log_softmax(-1), theirs[:, :shared].log_softmax(-1)
        index = targets.to(ours.device).unsqueeze(1)
        self._losses.append(-ours.gather(1, index).flatten())
        if theirs is not None:
            self._reference_losses.append(-theirs.gather(1, index).flatten())
            self._agreements.append(ours.argmax(-1) == theirs.argmax(-1))
            gaps = ours.neg_().add_(theirs).masked_fill_(theirs == -math.inf, 0)
            self._divergences.append(gaps.mul_(theirs.exp()).sum(-1))

    def figures(self) -> dict[str, Any]:
        losses = _joined(self._losses)
        perplexity = float(losses.mean().exp())
        figures = {"tokens": self.tokens, "candidate_perplexity": perplexity, "drift": self.drift}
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


def mean_cosine(theirs: torch.Tensor, ours: torch.Tensor) -> float:
    """Returns the mean cosine along the last axis, which is 0 if the shapes differ.

    It is taken token by token, as the few with huge states would otherwise be all that counts.
    """
    if theirs.shape != ours.shape:
        return 0.0
    cosines = torch.cosine_similarity(theirs.double(), ours.double(), dim=-1, eps=1e-100)
    return float(cosines.masked_fill((theirs == ours).all(-1), 1).mean().clamp(-1, 1))


def layer_drift(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> list[LayerDrift]:
    if [sample.shape for sample in ours] != [sample.shape for sample in theirs]:
        return []
    drift = []
    for layer, (actual, expected) in enumerate(zip(ours, theirs, strict=True)):
        # Each token has its own error, for the reason that `mean_cosine` gives.
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
        drift.append(LayerDrift(layer=layer, relative_error=float(errors.mean())))
    return drift
