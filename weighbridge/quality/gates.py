"""Holds a figure against its limits."""

import math
from collections.abc import Iterable, Mapping

from weighbridge.checkpoint.encoding import Limits, Tolerance
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.gates import GATES
from weighbridge.contract.report import GateResult, Verdict
from weighbridge.contract.request import Gates

_GRAVITY = {"pass": 0, "info": 0, "warn": 1, "fail": 2}


def judge(
    name: str, value: float, tolerance: Tolerance, overrides: Gates, tensor: str | None = None
) -> GateResult:
    """NaN fails every gate. A request's own limit takes the place of both defaults."""
    limit = getattr(overrides, name)
    limits: Limits = getattr(tolerance, name) if limit is None else Limits(limit, limit)

    def within(bound: float) -> bool:
        return value >= bound if GATES[name].is_minimum else value <= bound

    verdict: Verdict = "pass" if within(limits.warn) else "warn"
    if math.isnan(value) or (limits.fail is not None and not within(limits.fail)):
        verdict = "fail"
    return GateResult(
        name=name,
        verdict=verdict,
        value=value if math.isfinite(value) else None,
        warn_at=limits.warn,
        fail_at=limits.fail,
        tensor=tensor,
    )


def finding_of(gates: Iterable[GateResult]) -> Finding | None:
    """Returns the worst gate's finding, or None if all pass."""
    gate = max(gates, key=lambda gate: _GRAVITY[gate.verdict])
    if gate.verdict == "pass":
        return None
    limit = gate.fail_at if gate.verdict == "fail" else gate.warn_at
    figure = "a figure is not finite" if gate.value is None else GATES[gate.name].wording
    message = f"{figure.format(gate.value)}; {gate.name} is {limit}"
    return finding(
        gate.verdict,
        GATES[gate.name].code,
        f"{gate.tensor}: {message}" if gate.tensor else message,
        gate.tensor,
    )


def worst_gates(gates: Iterable[GateResult]) -> list[GateResult]:
    """Returns the worst result of each gate: the gravest, and then the nearest to its limit."""

    def badness(gate: GateResult) -> tuple[int, float]:
        if gate.value is None:
            return _GRAVITY[gate.verdict], math.inf if gate.verdict == "fail" else -math.inf
        excess = gate.value - (gate.warn_at or 0)
        return _GRAVITY[gate.verdict], -excess if GATES[gate.name].is_minimum else excess

    worst: dict[str, GateResult] = {}
    for gate in gates:
        worst[gate.name] = max(worst.get(gate.name, gate), gate, key=badness)
    return list(worst.values())


def gravest_first(findings: Iterable[Finding], sqnrs: Mapping[str, float]) -> list[Finding]:
    """Within a severity, faults of structure go first, then the worst tensors, then figures."""

    def rank(finding: Finding) -> tuple[int, float]:
        is_gate = finding.code in (
            FindingCode.WEIGHTS_MOVED,
            *(gate.code for gate in GATES.values()),
        )
        place = sqnrs.get(finding.tensor, -math.inf) if finding.tensor else math.inf
        return -_GRAVITY[finding.severity], place if is_gate else -math.inf

    return sorted(dict.fromkeys(findings), key=rank)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    return "fail" if "fail" in severities else "warn" if "warn" in severities else "pass"
