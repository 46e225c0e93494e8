"""What all probes of models that predict no tokens share: the cosine between their outputs."""

from collections.abc import Sequence

import torch

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.contract.report import Outputs
from weighbridge.quality.probes.trial import Measurement
from weighbridge.quality.scoring import mean_cosine


class Cosines:
    """Gathers one cosine for each input. Where an input has several outputs, the worst counts."""

    def __init__(self) -> None:
        self.inputs = 0
        self._cosines: list[float] = []
        self._is_finite = True

    def add(self, theirs: Sequence[torch.Tensor] | None, ours: Sequence[torch.Tensor]) -> None:
        """Takes the outputs for one batch, each with the batch as its first axis."""
        self.inputs += len(ours[0])
        self._is_finite &= all(bool(output.isfinite().all()) for output in ours)
        if theirs is not None:
            by_output = [list(map(mean_cosine, *pair)) for pair in zip(theirs, ours, strict=True)]
            self._cosines += torch.tensor(by_output).amin(0).tolist()

    def measurement(self, kind: str, account: str) -> Measurement:
        if not self._cosines:
            broken = finding(
                "fail", FindingCode.DOES_NOT_RUN, "The model's outputs hold NaN or Inf."
            )
            outputs = Outputs(kind=kind, inputs=self.inputs)
            return Measurement(
                account, outputs=outputs, findings=[] if self._is_finite else [broken]
            )
        cosines = torch.tensor(self._cosines, dtype=torch.float64)
        mean, least = float(cosines.mean()), float(cosines.min())
        outputs = Outputs(kind=kind, inputs=self.inputs, cosine_mean=mean, cosine_min=least)
        return Measurement(account, {"min_cosine": least}, outputs=outputs)
