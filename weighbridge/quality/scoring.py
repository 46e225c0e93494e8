"""Turns two models' predictions for the same tokens into the report's figures."""

from typing import Any

import torch

from weighbridge.contract.report import LayerDrift
from weighbridge.quality.standard_errors import standard_error
from weighbridge.runner.faults import CannotRun
from weighbridge_kernels import scores
from weighbridge_kernels.gpu import support

_PERCENTILES = (50, 90, 99)


class Scores:
    def __init__(self) -> None:
        self.tokens = self.vocabulary = 0
        self.drift: list[LayerDrift] = []
        self.windows: list[int] = []
        """The tokens came in windows of these lengths."""

        self._chunks: list[torch.Tensor] = []
        self._has_reference = False

    def add(self, targets: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor | None) -> None:
        """Takes logits [tokens, vocabulary]."""
        self.tokens, self.vocabulary = self.tokens + len(targets), ours.shape[1]
        self._has_reference = theirs is not None
        theirs = ours if theirs is None else theirs
        shared = min(theirs.shape[1], ours.shape[1])  # One may have more padding.
        if int(targets.max()) >= shared:
            raise CannotRun(f"it has no logit for the token {int(targets.max())}")
        ours, theirs = (each[:, :shared].float().contiguous() for each in (ours, theirs))
        self._chunks.append(score_tokens(ours, theirs, targets.to(ours.device)))

    def figures(self) -> dict[str, Any]:
        losses, reference_losses, divergences, agreements = torch.cat(self._chunks).cpu().T
        perplexity = float(losses.mean().exp())
        figures = {"tokens": self.tokens, "candidate_perplexity": perplexity, "drift": self.drift}
        if not self._has_reference:
            return figures
        gaps = losses - reference_losses
        ratio = float(gaps.mean().exp())
        return figures | {
            "kl_mean": float(divergences.mean()),
            "kl_standard_error": standard_error(divergences.numpy(), self.windows),
            "kl_percentiles": {f"p{p}": float(divergences.quantile(p / 100)) for p in _PERCENTILES}
            | {"max": float(divergences.max())},
            "reference_perplexity": float(reference_losses.mean().exp()),
            "perplexity_ratio": ratio,
            "perplexity_ratio_standard_error": ratio * standard_error(gaps.numpy(), self.windows),
            "top1_agreement": float(agreements.mean()),
            "top1_standard_error": standard_error(agreements.numpy(), self.windows),
        }


def score_tokens(ours: torch.Tensor, theirs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Returns each token's loss, the reference's, the KL and the agreement, on their device."""
    if support.obstacle(ours.device) is None:
        from weighbridge_kernels.gpu import scores as gpu_scores  # It needs Triton.

        return gpu_scores.score_tokens(ours, theirs, targets)
    arrays = ours.cpu().numpy(), theirs.cpu().numpy(), targets.cpu().numpy()
    return torch.from_numpy(scores.score_tokens(*arrays, torch.get_num_threads()))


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
