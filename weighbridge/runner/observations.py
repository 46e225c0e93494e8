"""Gathers what is seen inside a model as it runs, also over several units."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Observations:
    peaks: dict[str, torch.Tensor] = field(default_factory=dict)
    """Calibration notes the largest magnitudes here, by a weight's name or a `kv_key`."""

    overflows: dict[str, float] = field(default_factory=dict)
    """These modules' peaks are too large for float16, in the order in which they first arose."""

    unrounded: set[str] = field(default_factory=set)
    """A runtime rounds these weights' inputs, but they were not used as linear layers here."""

    is_paused: bool = False
    """Past a block that was skipped, the model's values are not those of a whole pass."""

    def note_peak(self, name: str, values: torch.Tensor) -> None:
        if values.numel() and not self.is_paused:
            least, most = values.aminmax()
            earlier = self.peaks.get(name, most).to(most.device)
            self.peaks[name] = torch.stack([-least, most, earlier]).max()

    def note_overflow(self, name: str, peak: float) -> None:
        if not self.is_paused:
            self.overflows[name] = max(peak, self.overflows.get(name, 0))

    def as_plain(self) -> dict[str, Any]:
        return {
            "peaks": {name: float(peak) for name, peak in self.peaks.items()},
            "overflows": dict(self.overflows),
            "unrounded": sorted(self.unrounded),
        }

    def add_plain(self, plain: dict[str, Any]) -> None:
        for name, peak in plain["peaks"].items():
            self.note_peak(name, torch.tensor(peak))
        for name, peak in plain["overflows"].items():
            self.note_overflow(name, peak)
        self.unrounded.update(plain["unrounded"])
