"""Says which of the gates that a request sets could not be measured, and how they could be."""

from collections.abc import Collection, Sequence

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.gates import TENSOR_GATES
from weighbridge.contract.report import GateResult
from weighbridge.contract.request import JobRequest


def unmeasured_gates(
    request: JobRequest, gates: Sequence[GateResult], has_compared: bool, why_not_run: str | None
) -> list[Finding]:
    """`why_not_run` is a sentence, or None if the model was run."""
    # Tensors that are exact have no figures, and pass every gate.
    measured = {gate.name for gate in gates} | (set(TENSOR_GATES) if has_compared else set())
    wanted = request.validation.gates.model_dump(exclude_none=True)
    return [
        _explain(name, request, measured, why_not_run) for name in wanted if name not in measured
    ]


def _explain(
    name: str, request: JobRequest, measured: Collection[str], why_not_run: str | None
) -> Finding:
    level, subject = request.validation.level, f"validation.gates.{name} was not measured"
    if level == "none" or (level == "weights" and name not in TENSOR_GATES):
        message = f"{subject}, as the level is `{level}`; use `auto`, or drop the gate."
        return finding("warn", FindingCode.GATE_NOT_MEASURED, message)
    if request.target is None and request.reference is None:
        message = (
            f"{subject}, as there is nothing to compare with; set `reference`, or drop the gate."
        )
    elif name in TENSOR_GATES:
        message = f"{subject}, as no tensor could be compared with the reference's."
    elif why_not_run:
        message = (
            f"{subject}. {why_not_run} Mend that (`config_from` can supply a config and a "
            "tokenizer), or drop the gate."
        )
    else:
        others = ", ".join(sorted(set(measured) - set(TENSOR_GATES)))
        message = f"{subject}, as this kind of model has no such figure; its gates are {others}."
    return finding("fail", FindingCode.GATE_NOT_MEASURED, message)
