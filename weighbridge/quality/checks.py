"""Turns what each check covered and found into the report's `checks` and `scope`."""

from collections.abc import Iterable, Sequence
from typing import get_args

from weighbridge.contract.document import Document
from weighbridge.contract.findings import Finding
from weighbridge.contract.report import Check, CheckName
from weighbridge.quality.gates import verdict_of

CHECK_NAMES: tuple[CheckName, ...] = get_args(CheckName)
_MAX_REASON_CHARACTERS = 400


class Examination(Document):
    """One check's result, as a unit hands it on."""

    name: CheckName
    account: str
    """A sentence on what was covered or, if nothing was, on why."""

    was_run: bool = True
    findings: list[Finding] = []  # noqa: RUF012 - pydantic copies defaults


def not_run(name: CheckName, reason: str, findings: Iterable[Finding] = ()) -> Examination:
    return Examination(name=name, account=reason, was_run=False, findings=list(findings))


def to_check(examination: Examination) -> Check:
    if not examination.was_run:
        return Check(name=examination.name, status="not_run", reason=examination.account)
    status = verdict_of(examination.findings)
    gravest = [each.message for each in examination.findings if each.severity == status]
    if not gravest:
        return Check(name=examination.name, status=status, reason=examination.account)
    first = gravest[0][:_MAX_REASON_CHARACTERS] + "…" * (len(gravest[0]) > _MAX_REASON_CHARACTERS)
    others = f" (and {len(gravest) - 1} more)" if gravest[1:] else ""
    return Check(name=examination.name, status=status, reason=first + others)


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
    return " ".join([*sentences, "No serving runtime's loader or kernels were tried."])
