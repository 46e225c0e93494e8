"""Pairs a checkpoint's tensors with the reference's, and says what each may cost."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.encoding import PLAIN_TOLERANCE, Limits, Tolerance
from weighbridge.checkpoint.views import ColumnRange, RowRange
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.gates import GATES, TENSOR_GATES
from weighbridge.contract.job import Action
from weighbridge.families.class_facts import facts_of
from weighbridge.families.experts import stacked_alike
from weighbridge.families.precision import precision_rule
from weighbridge.families.tying import may_tie, tied_groups
from weighbridge.quality.matching import match_tensors
from weighbridge.quality.names_and_shapes import REBUILT, facts_of_architecture, use_of
from weighbridge.quality.vocabulary import shared_rows
from weighbridge.quality.yardsticks import Yardstick
from weighbridge.storage.storable import storable

Match = tuple[Tensor, Tensor]


@storable
@dataclass(frozen=True, eq=False, slots=True)
class Pair:
    reference: Tensor
    """This is the candidate itself where there is no reference."""

    candidate: Tensor
    tolerance: Tolerance
    must_equal: bool
    """The candidate has to be the reference, rounded once to the candidate's dtype."""

    is_narrowed: bool = False
    """The tensor has to keep its precision, and is stored with less."""

    yardstick: Yardstick | None = None
    """Calibrated rounding has chosen the candidate's values."""


def pair_tensors(
    reference: Checkpoint, source: Checkpoint, candidate: Checkpoint, actions: Mapping[str, Action]
) -> tuple[list[Pair], list[Finding]]:
    """`actions` says what the job did to each of the source's tensors."""
    alike = stacked_alike(reference, candidate)
    matching = match_tensors(alike[0].tensors, alike[1].tensors, facts_of(reference))
    is_own, matched = reference is source, list(matching.pairs)
    missing = [tensor for tensor in matching.missing if actions.get(tensor.name) != Action.DROP]
    extra = matching.extra
    findings: list[Finding] = []
    if not is_own:
        missing = _without_tied(missing, reference, candidate, matched.append)
        extra = _without_tied(extra, candidate, reference, lambda pair: matched.append(pair[::-1]))
        matched = _without_padding(matched, reference, candidate, findings.append)
    findings += _unmatched(
        missing, reference, is_own, FindingCode.MISSING_TENSOR, "reference", "candidate"
    )
    findings += _unmatched(
        extra, candidate, is_own, FindingCode.EXTRA_TENSOR, "candidate", "reference"
    )
    pairs, keeps_precision = [], precision_rule(reference)
    for expected, stored in matched:
        if stored.shape != expected.shape:
            findings.append(_wrong_shape(expected, stored))
            continue
        earlier = None if is_own or source is candidate else source.tensors.get(stored.name)
        is_lossless = actions.get(stored.name) == Action.PACK or not stored.encoding.quantized
        tolerance = _tolerance(stored, earlier, is_lossless)
        is_narrower = (
            not stored.encoding.quantized and stored.dtype.itemsize < expected.dtype.itemsize
        )
        is_narrowed = is_narrower and not is_own and keeps_precision(expected.name)
        pairs.append(Pair(expected, stored, tolerance, is_own and is_lossless, is_narrowed))
    return pairs, findings


def _without_tied(
    unmatched: list[Tensor], owner: Checkpoint, other: Checkpoint, pair_up: Callable[[Match], None]
) -> list[Tensor]:
    """Pairs a head that only one side stores with the embedding that the other side ties it to."""
    if not unmatched or not may_tie(other):
        return unmatched
    left = dict.fromkeys(unmatched)
    for ours, theirs in zip(tied_groups(owner), tied_groups(other), strict=False):
        substitute = next(filter(None, theirs.values()), None)
        for tensor in filter(None, ours.values()):
            if substitute and tensor in left:
                del left[tensor]
                pair_up((tensor, RowRange(tensor.name, substitute.shape, substitute)))
    return list(left)


def _without_padding(
    matched: list[Match],
    reference: Checkpoint,
    candidate: Checkpoint,
    note: Callable[[Finding], None],
) -> list[Match]:
    if (rows := shared_rows(reference, candidate)) is None:
        return matched
    sizes = tuple(each.setting("vocab_size") for each in (reference, candidate))
    message = (
        f"The vocabulary has {sizes[1]} rows, and the reference's {sizes[0]}. No token reaches "
        f"those from {rows} on, so they were not compared."
    )
    note(finding("info", FindingCode.PADDING_DIFFERS, message))

    def cut(tensor: Tensor) -> Tensor:
        view = ColumnRange if len(tensor.shape) == 1 else RowRange
        return view(tensor.name, (rows, *tensor.shape[1:]), tensor)

    return [
        (cut(first), cut(second))
        if len(first.shape) < 3 and (*first.shape[:1], *second.shape[:1]) == sizes
        else (first, second)
        for first, second in matched
    ]


def _unmatched(
    tensors: list[Tensor], owner: Checkpoint, is_own: bool, code: FindingCode, here: str, there: str
) -> list[Finding]:
    facts, findings = facts_of_architecture(owner), []
    idle: dict[str, list[str]] = {"side": [], "none": []}
    for tensor in tensors:
        if is_own or not REBUILT.fullmatch(tensor.name):
            if facts and not is_own and (use := use_of(owner, facts, tensor.name)) != "main":
                idle[use].append(tensor.name)
            else:
                findings.append(_failure(code, tensor, f"is in the {here}, but not in the {there}"))
    for kind, names in idle.items():
        if names:
            but = ", but a runtime may use them, as for drafts" * (kind == "side")
            message = (
                f"{len(names)} tensors, such as {names[0]}, are in the {here}, but not in the "
                f"{there}. The model runs without them{but}."
            )
            findings.append(finding("warn" if but else "info", code, message, names[0]))
    return findings


def _failure(
    code: FindingCode, tensor: Tensor, problem: str, cause: Cause | None = None
) -> Finding:
    message = f"{tensor.name} {problem}"
    return finding("fail", code, message, tensor.name, cause=cause)


def _wrong_shape(expected: Tensor, stored: Tensor) -> Finding:
    problem = f"is {stored.shape}, but {expected.shape} in the reference"
    if stored.shape == expected.shape[:-2] + expected.shape[:-3:-1]:
        return _failure(
            FindingCode.WRONG_SHAPE, stored, f"{problem}: it is transposed", Cause.TRANSPOSED
        )
    return _failure(FindingCode.WRONG_SHAPE, stored, problem)


def _tolerance(stored: Tensor, earlier: Tensor | None, is_lossless: bool) -> Tolerance:
    """Against another reference, the source's own rounding counts too."""
    if earlier is None or not earlier.encoding.quantized:
        return stored.encoding.tolerance
    if is_lossless:
        return earlier.encoding.tolerance
    return stored.encoding.tolerance.after(earlier.encoding.tolerance)


def with_yardsticks(pairs: Iterable[Pair], yardsticks: Mapping[str, Yardstick]) -> list[Pair]:
    return [
        replace(pair, tolerance=yardstick.widen(pair.tolerance), yardstick=yardstick)
        if (yardstick := yardsticks.get(pair.candidate.name))
        else pair
        for pair in pairs
    ]


def mixed_tolerance(pairs: Collection[Pair]) -> Tolerance:
    """Returns limits between those of a mix's formats, by the share of the weights in each."""
    sizes: Counter[Tolerance] = Counter()
    for pair in pairs:
        if pair.candidate.encoding.quantized:
            sizes[pair.tolerance] += pair.candidate.rows * pair.candidate.cols
    coarsest = model_tolerance(pairs)
    if len({each.max_kl_mean for each in sizes}) < 2 or coarsest not in sizes:
        return coarsest

    def mean(gate: str, level: int) -> float:
        total = sum(getattr(each, gate)[level] * size for each, size in sizes.items())
        return float(round(total / sizes.total(), 4))

    limits = {
        gate: Limits(mean(gate, 0), getattr(coarsest, gate).fail and mean(gate, 1))
        for gate in GATES.keys() - TENSOR_GATES.keys()
    }
    return replace(coarsest, **limits)


def model_tolerance(pairs: Collection[Pair]) -> Tolerance:
    """Returns the tolerance of the coarsest tensor, or of a reference with coarser inputs."""
    tolerances = [pair.tolerance for pair in pairs]
    tolerances += [p.reference.encoding.tolerance for p in pairs if p.reference.encoding.inputs]
    return max(
        tolerances or [PLAIN_TOLERANCE],
        key=lambda each: (each.max_kl_mean.warn, -each.min_cosine.warn),
    )
