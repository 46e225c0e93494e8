"""Matches a stored checkpoint's tensors with the reference's, and says what each may cost."""

from collections.abc import Collection
from dataclasses import dataclass

from weighbridge.checkpoint import Checkpoint
from weighbridge.encoding import Tolerance
from weighbridge.formats.layouts import CONFIG_MISMATCH
from weighbridge.report import Finding
from weighbridge.tensor import Tensor


@dataclass(frozen=True)
class Pair:
    reference: Tensor
    candidate: Tensor
    tolerance: Tolerance
    must_equal: bool
    """Whether the candidate has to be the reference, rounded once to the candidate's dtype."""


def pair_tensors(
    reference: Checkpoint,
    source: Checkpoint,
    candidate: Checkpoint,
    dropped: Collection[str],
    rearranged: Collection[str] = (),
) -> tuple[dict[str, Pair], list[Finding]]:
    """Tensors that were only `rearranged` may lose nothing, even if they are quantized."""
    pairs, findings = {}, []

    def fail(code: str, name: str, problem: str) -> None:
        findings.append(
            Finding(severity="fail", code=code, tensor=name, message=f"{name} {problem}")
        )

    optional = set(dropped)
    if reference is not source and reference.setting("tie_word_embeddings", True):
        optional.add("lm_head.weight")  # some exporters store a tied head, and some do not
    for name, expected in reference.tensors.items():
        stored = candidate.tensors.get(name)
        if stored is None:
            if name not in optional:
                fail("missing_tensor", name, "is in the reference, but not in the result")
        elif stored.shape != expected.shape:
            fail("wrong_shape", name, f"is {stored.shape}, but {expected.shape} in the reference")
        else:
            earlier = None if reference is source else source.tensors.get(name)
            is_lossless = name in rearranged or not stored.encoding.quantized
            must_equal = reference is source and is_lossless
            tolerance = _tolerance(stored, earlier, is_lossless)
            pairs[name] = Pair(expected, stored, tolerance, must_equal)
    for name in candidate.tensors:
        if name not in reference.tensors and name not in optional:
            fail("extra_tensor", name, "is in the result, but not in the reference")
    # A runtime goes by the config, so a result's has to agree with its tensors.
    mismatches = (finding for finding in candidate.findings if finding.code == CONFIG_MISMATCH)
    return pairs, findings + [found.model_copy(update={"severity": "fail"}) for found in mismatches]


def _tolerance(stored: Tensor, earlier: Tensor | None, is_lossless: bool) -> Tolerance:
    """Against another reference, the source's own rounding counts too."""
    if earlier is None or not earlier.encoding.quantized:
        return stored.encoding.tolerance
    if is_lossless:
        return earlier.encoding.tolerance
    return stored.encoding.tolerance.after(earlier.encoding.tolerance)


def model_tolerance(pairs: Collection[Pair]) -> Tolerance:
    """That of the coarsest tensor, or of a reference that runs on coarser inputs."""
    tolerances = [pair.tolerance for pair in pairs]
    tolerances += [p.reference.encoding.tolerance for p in pairs if p.reference.encoding.inputs]
    return max(tolerances, key=lambda tolerance: tolerance.max_kl_mean.warn)
