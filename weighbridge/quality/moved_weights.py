"""Tells weights that were moved on purpose from damaged ones.

Smoothing, GPTQ and rotations change a kind of tensor in every layer alike, and keep the model's
function. Damage stands out from its peers, or has a cause that no method has a use for.
"""

import math
import statistics
from collections.abc import Sequence, Set
from dataclasses import dataclass

from pydantic import ValidationError

from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.gates import TENSOR_GATES
from weighbridge.contract.report import GateResult, Report, TensorQuality
from weighbridge.families.roles import kind_of
from weighbridge.storage.files import File

_GATE_CODES = [gate.code for gate in TENSOR_GATES.values()]
RESCALED = (Cause.ROWS_RESCALED, Cause.COLUMNS_RESCALED)
MAY_BE_ON_PURPOSE = (None, Cause.COMPENSATED, *RESCALED)
_SMOOTHED = (*MAY_BE_ON_PURPOSE, Cause.SCALE_FACTOR)
_USUAL_SHARE = 0.75
_STANDS_OUT_DB = 6
_NO_RESEMBLANCE_DB = 3
_SAME_DB = 0.005


@dataclass(frozen=True)
class MovedWeights:
    names: set[str]
    median_sqnr_db: float
    is_explained: bool
    """Most of them are known to hold the reference's weights, under factors or noise."""

    def finding(self, was_run: bool, may_publish: bool) -> Finding:
        seen = (
            f"{len(self.names)} tensors differ by more than rounding explains (median "
            f"SQNR {self.median_sqnr_db:.1f} dB), as after smoothing, GPTQ or a rotation."
        )
        if was_run:
            message = f"{seen} The model's own figures decide."
            return finding("info", FindingCode.WEIGHTS_MOVED, message)
        # Another model altogether looks the same as a rotated one.
        is_blind = may_publish or (
            self.median_sqnr_db < _NO_RESEMBLANCE_DB and not self.is_explained
        )
        message = f"{seen} Only running the model can tell whether it is sound, and it was not run."
        return finding("fail" if is_blind else "warn", FindingCode.WEIGHTS_MOVED, message)


def find_moved(
    tensors: Sequence[TensorQuality],
    findings: Sequence[Finding],
    cancelled: Set[str],
    rounded: Set[str],
) -> MovedWeights | None:
    """The factors on the tensors in `cancelled` are made up for by their neighbours'.

    Those in `rounded` are as our calibrated rounding left them.
    """
    causes = {f.tensor: f.cause for f in findings if f.code in _GATE_CODES}
    explained = {
        tensor.name: tensor.sqnr_db or 0
        for tensor in tensors
        if (cause := causes.get(tensor.name, "none")) == Cause.COMPENSATED
        or (tensor.name in cancelled and cause in _SMOOTHED)
        or (tensor.name in rounded and tensor.name in causes)
    }
    movers: dict[str, dict[str, float]] = {}
    peers: dict[str, int] = {}
    for tensor in tensors:
        kind = kind_of(tensor.name)
        peers[kind] = peers.get(kind, 0) + 1
        if causes.get(tensor.name, "none") in MAY_BE_ON_PURPOSE and tensor.sqnr_db is not None:
            movers.setdefault(kind, {})[tensor.name] = tensor.sqnr_db
    moved_kinds = [
        k for k, moved in movers.items() if len(moved) >= max(2, _USUAL_SHARE * peers[k])
    ]
    if len(moved_kinds) < 2:
        if not explained:
            return None
        return MovedWeights(set(explained), statistics.median(explained.values()), True)
    vectors = {tensor.name for tensor in tensors if len(tensor.shape) < 2}
    names = set(explained)
    for kind in moved_kinds:
        middle = statistics.median(movers[kind].values())
        spread = statistics.median(abs(sqnr - middle) for sqnr in movers[kind].values())
        floor = middle - max(_STANDS_OUT_DB, 5 * spread)
        # Smoothing factors differ widely between layers, and each layer's norm takes them up.
        rescaled = {name for name in movers[kind] if causes[name] in RESCALED or name in vectors}
        if 2 * len(rescaled) > len(movers[kind]):
            names |= rescaled
        names |= {name for name, sqnr in movers[kind].items() if sqnr >= floor}
    median = statistics.median(sqnr for kind in moved_kinds for sqnr in movers[kind].values())
    # A rotation also moves what has no peers: the embedding, the last norm and the head.
    for kind, moved in movers.items():
        if peers[kind] == 1 and median < _NO_RESEMBLANCE_DB:
            names |= moved.keys()
    return MovedWeights(names, median, 2 * len(explained) > len(names))


def as_rounded(tensors: Sequence[TensorQuality], published: File | None) -> set[str]:
    """Returns the calibrated weights that still have the figures of their published report."""
    try:
        report = Report.model_validate(read_json_object(published)) if published else None
    except (CheckpointError, ValidationError):  # A checkpoint needs no report.
        return set()
    if not (report and report.calibration and report.calibration.rounding != "nearest"):
        return set()
    calibrated = {layer.name for layer in report.calibration.layers if layer.tokens}
    earlier = {each.name: each.sqnr_db for each in report.tensors if each.name in calibrated}
    return {
        each.name
        for each in tensors
        if each.sqnr_db and abs(each.sqnr_db - (earlier.get(each.name) or math.inf)) < _SAME_DB
    }


def without_moved(
    moved: MovedWeights, findings: Sequence[Finding], gates: Sequence[GateResult]
) -> tuple[list[Finding], list[GateResult]]:
    """Returns the findings and the gates, less those that only say that these tensors moved."""
    left = [f for f in findings if f.code not in _GATE_CODES or f.tensor not in moved.names]
    if any(f.code in _GATE_CODES and f.severity == "fail" for f in left):
        return left, list(gates)
    return left, [gate for gate in gates if gate.tensor not in moved.names]
