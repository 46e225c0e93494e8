"""Pairs a checkpoint's tensors with the reference's, and says what each may cost."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from weighbridge.checkpoint import Checkpoint
from weighbridge.encoding import Tolerance
from weighbridge.families.experts import stacked_alike
from weighbridge.quality.matching import match_tensors
from weighbridge.report import Finding
from weighbridge.tensor import Tensor

# Models rebuild these, so exporters keep or drop them as they like.
_REBUILT = re.compile(r".*(rotary_emb\.inv_freq|position_ids|\.attn\.bias|\.masked_bias)")


@dataclass(frozen=True, eq=False)
class Pair:
    reference: Tensor
    """The candidate itself, where there is no reference."""

    candidate: Tensor
    tolerance: Tolerance
    must_equal: bool
    """Whether the candidate has to be the reference, rounded once to the candidate's dtype."""


def pair_tensors(
    reference: Checkpoint, source: Checkpoint, candidate: Checkpoint, actions: Mapping[str, str]
) -> tuple[list[Pair], list[Finding]]:
    """`actions` says what the job did to each of the source's tensors."""
    matching = match_tensors(*(each.tensors for each in stacked_alike(reference, candidate)))
    is_own = reference is source
    may_tie = any(c.setting("tie_word_embeddings", True) for c in (reference, candidate))

    def is_optional(name: str, other: Checkpoint) -> bool:
        if is_own:
            return actions.get(name) == "drop"
        # Some exporters store a tied head and some do not. An untied one must be there.
        is_tied_head = name == "lm_head.weight" and other.setting("tie_word_embeddings", may_tie)
        return bool(is_tied_head or _REBUILT.fullmatch(name) or actions.get(name) == "drop")

    findings = [
        _failure("missing_tensor", tensor, "is in the reference, but not in the candidate")
        for tensor in matching.missing
        if not is_optional(tensor.name, candidate)
    ]
    findings += [
        _failure("extra_tensor", tensor, "is in the candidate, but not in the reference")
        for tensor in matching.extra
        if not is_optional(tensor.name, reference)
    ]
    pairs = []
    for expected, stored in matching.pairs:
        if stored.shape != expected.shape:
            findings.append(_wrong_shape(expected, stored))
            continue
        earlier = None if is_own or source is candidate else source.tensors.get(stored.name)
        is_lossless = actions.get(stored.name) == "pack" or not stored.encoding.quantized
        tolerance = _tolerance(stored, earlier, is_lossless)
        pairs.append(Pair(expected, stored, tolerance, is_own and is_lossless))
    return pairs, findings


def _failure(code: str, tensor: Tensor, problem: str, cause: str | None = None) -> Finding:
    message = f"{tensor.name} {problem}"
    return Finding(severity="fail", code=code, tensor=tensor.name, message=message, cause=cause)


def _wrong_shape(expected: Tensor, stored: Tensor) -> Finding:
    problem = f"is {stored.shape}, but {expected.shape} in the reference"
    if stored.shape == expected.shape[:-2] + expected.shape[:-3:-1]:
        return _failure("wrong_shape", stored, f"{problem}: it is transposed", "transposed")
    return _failure("wrong_shape", stored, problem)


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
