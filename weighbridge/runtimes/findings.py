"""Says what the runtimes' answers mean for a job's verdict."""

from collections.abc import Iterable, Iterator, Sequence

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, Severity, finding
from weighbridge.contract.runtimes import Runtime, RuntimeStatus
from weighbridge.runtimes.table import Assessment

_NOTES = (
    FindingCode.NEEDS_OTHER_LOADER,
    FindingCode.FUSED_WITH_ONE_SCALE,
    FindingCode.RUNTIME_ROUNDS_INPUTS,
)
_OF_TRANSFORMERS: dict[str, RuntimeStatus] = {
    FindingCode.TRANSFORMERS_REFUSES: "refuses",
    FindingCode.TRANSFORMERS_MISREADS: "misreads",
}


def runtime_findings(assessments: Sequence[Assessment], wanted: str | None) -> Iterator[Finding]:
    """Once a request names its runtime, the faults of the others are only notes."""
    form = assessments[0].form
    for each in assessments:
        for rule in each.rules:
            # Another tool's checkpoint need not be meant for the runtime that refuses it.
            if rule.finding and (form.is_ours or rule.status != "refuses"):
                matters = wanted in (None, each.name) and rule.finding not in _NOTES
                severity: Severity = "warn" if matters else "info"
                code, tensor = FindingCode(rule.finding), rule.tensor_in(form)
                yield finding(severity, code, each.sentence(rule), tensor)
    is_plain = not form.traits.keys().isdisjoint({"safetensors", "pytorch"})  # torch loads these.
    if form.is_ours and not is_plain and all(each.status != "loads" for each in assessments):
        message = "No runtime that we know of loads the result; `runtimes` says why for each."
        yield finding("warn", FindingCode.NO_RUNTIME, message)


def unless_for_another(findings: Iterable[Finding], wanted: str | None) -> list[Finding]:
    """Turns the checks' warnings about transformers into notes, for a job with another runtime."""
    is_moot = wanted not in (None, "transformers")
    return [
        each.model_copy(update={"severity": "info"})
        if is_moot and each.code in _OF_TRANSFORMERS
        else each
        for each in findings
    ]


def corrected(runtimes: Iterable[Runtime], findings: Sequence[Finding]) -> Iterator[Runtime]:
    """What the checks found in these very files overrules the table's word on transformers."""
    fault = next((each for each in findings if each.code in _OF_TRANSFORMERS), None)
    for runtime in runtimes:
        if fault and runtime.name == "transformers" and runtime.status == "loads":
            found = {"status": _OF_TRANSFORMERS[fault.code], "message": fault.message}
            runtime = runtime.model_copy(update=found | {"basis": "read", "snippet": None})
        yield runtime


def unfit_for(wanted: str | None, runtimes: Iterable[Runtime]) -> list[Finding]:
    return [
        finding(
            "warn" if each.status == "unknown" else "fail",
            FindingCode.UNFIT_FOR_RUNTIME,
            f"runtime: {each.message}",
        )
        for each in runtimes
        if each.name == wanted and each.status != "loads"
    ]
