"""One thing that a plan or a check has to say of a checkpoint."""

from typing import Literal

from weighbridge.contract.document import Document
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import Cause, FindingCode

Severity = Literal["info", "warn", "fail"]


class Finding(Document):
    severity: Severity
    """The gravest severity among the findings decides the verdict."""

    code: str
    """Stable, for programs."""

    tensor: str | None = None
    """The tensor that it is about, if it is about one."""

    message: str
    """What was found, for people."""

    cause: str | None = None
    """What the numbers suggest went wrong with the tensor, such as `scale_inverted`."""


def finding(
    severity: Severity,
    code: FindingCode,
    message: str,
    tensor: str | None = None,
    cause: Cause | None = None,
) -> Finding:
    """Makes a finding from the closed lists. A stored one may have a later release's codes."""
    return Finding(severity=severity, code=code, tensor=tensor, message=message, cause=cause)


def finding_of_error(error: CheckpointError, severity: Severity = "fail") -> Finding:
    return Finding(severity=severity, code=error.code, tensor=error.tensor, message=error.message)
