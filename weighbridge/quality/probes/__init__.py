"""Each kind of model has a probe, which gives it inputs and measures its outputs."""

from typing import Any

from weighbridge.quality.probes.causal import CausalProbe, VisionLanguageProbe
from weighbridge.quality.probes.diffusion import DiffusionProbe
from weighbridge.quality.probes.encoder import EncoderProbe
from weighbridge.quality.probes.encoder_decoder import EncoderDecoderProbe
from weighbridge.quality.probes.trial import Probe
from weighbridge.runner.faults import UnknownClassError

# The first that suits a class is taken.
PROBES: tuple[Probe, ...] = (
    DiffusionProbe(),
    EncoderDecoderProbe(),
    VisionLanguageProbe(),
    CausalProbe(),
    EncoderProbe(),
)


def probe_for(model_class: Any) -> Probe:
    for probe in PROBES:
        if probe.suits(model_class):
            return probe
    raise UnknownClassError(f"Weighbridge has no inputs for a {model_class.__name__}")
