"""Every failure that has a cause a user can act on, each with a stable code."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, cast

from weighbridge.contract.error_codes import ErrorCode

_OPENING_FIELD = re.compile(
    r"((?:source|adapter|target|runtime|reference|destination|config_from|validation|calibration"
    r"|device|webhook)[\w.]*): (.*)",
    re.DOTALL,
)


class FieldFault(NamedTuple):
    field: str
    """This is a path in the request, such as `target.skip.0`."""
    message: str


class WeighbridgeError(Exception):
    """An error's `code` is stable, for programs. Its message names the cause and the cure."""

    retryable = False

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(str(code), message)
        self.code = str(code)
        self.message = message
        # An error about one field of the request opens with that field's path.
        opening = _OPENING_FIELD.fullmatch(message)
        self.faults = [FieldFault(*opening.groups())] if opening else []

    @classmethod
    def relayed(cls, code: str, message: str, *details: Any) -> Self:
        """Rebuilds another process's error, whose release may have codes that ours lacks."""
        return cls(cast(ErrorCode, code), message, *details)

    def __str__(self) -> str:
        return self.message


class RequestError(WeighbridgeError):
    """The request is wrong, or asks for something that its source cannot give."""


class CheckpointError(WeighbridgeError):
    """A checkpoint's files are missing, damaged or of a kind that cannot be read."""

    def __init__(self, code: ErrorCode, message: str, tensor: str | None = None) -> None:
        super().__init__(code, message)
        self.tensor = tensor


class StorageError(WeighbridgeError):
    """A location does not exist, refuses access, is taken, or changed under the job."""


class NoCredentialsError(StorageError):
    """None were found, either because there are none or because their source did not answer."""


class TransientError(WeighbridgeError):
    """The network or a server failed; the same work may succeed later."""

    retryable = True

    def __init__(self, code: ErrorCode, message: str, retry_after: float | None = None) -> None:
        """`retry_after` is the number of seconds that the server asked all callers to wait."""
        super().__init__(code, message)
        self.retry_after = retry_after


class RunError(WeighbridgeError):
    """Weighbridge or the machine failed while a model was being checked. It is no verdict."""

    retryable = True

    def __init__(self, cause: str) -> None:
        super().__init__(
            ErrorCode.RUN_FAILED,
            f"{cause}; this says nothing of the model, so retry the job, on another machine if it "
            "happens again, or set `validation.level` to `weights`",
        )
        self.args = (cause,)


@contextmanager
def about_field(field: str, kind: type[WeighbridgeError] = WeighbridgeError) -> Iterator[None]:
    """Gives this field to any error of the block that names none."""
    try:
        yield
    except kind as error:
        error.faults = error.faults or [FieldFault(field, error.message)]
        raise
