"""Every failure that has a cause a user can act on, each with a stable code."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from weighbridge.report import Report


class WeighbridgeError(Exception):
    """`code` is stable and meant for programs; the message names the cause and the cure."""

    retryable = False

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class RequestError(WeighbridgeError):
    """The request is wrong, or asks for something that its source cannot give."""


class CheckpointError(WeighbridgeError):
    """A checkpoint's files are missing, damaged or of a kind that cannot be read."""

    tensor: str | None = None


class StorageError(WeighbridgeError):
    """A location does not exist, refuses access, is taken, or changed under the job."""


class NoCredentialsError(StorageError):
    """None were found, either because there are none or because their source did not answer."""


class TransientError(WeighbridgeError):
    """The network or a server failed; the same work may succeed later."""

    retryable = True

    def __init__(self, code: str, message: str, retry_after: float | None = None) -> None:
        """`retry_after` is the number of seconds that the server asked all callers to wait."""
        super().__init__(code, message)
        self.retry_after = retry_after


class RunError(WeighbridgeError):
    """Weighbridge or the machine failed while a model was being checked. It is no verdict."""

    retryable = True

    def __init__(self, cause: str) -> None:
        super().__init__(
            "run_failed",
            f"{cause}; this says nothing of the model, so retry the job, on another machine if it "
            "happens again, or set `validation.level` to `weights`",
        )
        self.args = (cause,)


class RejectedError(WeighbridgeError):
    """The job ran, and its result failed a gate, so nothing was published."""

    def __init__(self, message: str, report: "Report") -> None:
        super().__init__("validation_failed", message)
        self.args = (message, report)
        self.report = report
