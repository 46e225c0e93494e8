"""Says in the report what each check covered, and which requested gates were not measured."""

from collections.abc import Collection, Iterable, Sequence
from typing import get_args

from weighbridge.contract.document import Document
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.gates import TENSOR_GATES
from weighbridge.contract.report import Check, CheckName, GateResult
from weighbridge.contract.request import JobRequest
from weighbridge.quality.differences import shortened
from weighbridge.quality.gates import verdict_of

CHECK_NAMES: tuple[CheckName, ...] = get_args(CheckName)
_MAX_REASON_CHARACTERS = 400


class Examination(Document):
    """An examination is one check's result, as a unit hands it on."""

    name: CheckName
    account: str
    """This sentence says what was covered or, if nothing was, why."""

    was_run: bool = True
    findings: list[Finding] = []  # noqa: RUF012 - pydantic copies defaults


def not_run(name: CheckName, reason: str, findings: Iterable[Finding] = ()) -> Examination:
    return Examination(name=name, account=reason, was_run=False, findings=list(findings))


def to_check(examination: Examination) -> Check:
    if not examination.was_run:
        return Check(name=examination.name, status="not_run", reason=examination.account)
    status = verdict_of(examination.findings)
    worst = [each.message for each in examination.findings if each.severity == status]
    reason = shortened(worst[0], _MAX_REASON_CHARACTERS) if worst else examination.account
    others = f" (and {len(worst) - 1} more)" if len(worst) > 1 else ""
    return Check(name=examination.name, status=status, reason=reason + others)


def scope_of(checks: Sequence[Check]) -> str:
    ran = [check.name.replace("_", " ") for check in checks if check.status != "not_run"]
    left = [check.name.replace("_", " ") for check in checks if check.status == "not_run"]
    if not ran:
        return "Nothing was checked."
    sentences = [f"Checked: {', '.join(ran)}."]
    if left:
        sentences.append(f"Not checked: {', '.join(left)}.")
    if "model" in ran:
        sentences.append("The stored files were run in stock modules, with the format's rounding.")
    else:
        sentences.append("The model was not run.")
    return " ".join([*sentences, "No serving runtime was tried on these files."])


def unmeasured_gates(
    request: JobRequest, gates: Sequence[GateResult], has_compared: bool, why_not_run: str | None
) -> list[Finding]:
    """Explains each gate that has no figure. `why_not_run` is None if the model was run."""
    # Tensors that are exact have no figures, and pass every gate.
    measured = {gate.name for gate in gates} | (set(TENSOR_GATES) if has_compared else set())
    wanted = request.validation.gates.model_dump(exclude_none=True)
    missing = [name for name in wanted if name not in measured]
    return [_unmeasured_gate(name, request, measured, why_not_run) for name in missing]


def _unmeasured_gate(
    name: str, request: JobRequest, measured: Collection[str], why_not_run: str | None
) -> Finding:
    level, subject = request.validation.level, f"validation.gates.{name} was not measured"
    if level == "none" or (level == "weights" and name not in TENSOR_GATES):
        message = f"{subject}, as the level is `{level}`; use `auto`, or drop the gate."
        return finding("warn", FindingCode.GATE_NOT_MEASURED, message)
    if request.target is None and request.reference is None:
        cure = "set `reference`, or drop the gate"
        message = f"{subject}, as there is nothing to compare with; {cure}."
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
