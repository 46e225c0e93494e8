"""The messages between a unit process and its parent, each sent as one line of JSON.

The parent sends an `Order`. The process answers with any number of `BytesDone`, and then with one
`Finished` or `Failed`. This module imports nothing of the library, so that a command can start
the process before it loads the library itself.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

RetryTime = Literal["now", "later", "never"]
"""A crash is retried now, an outage later, and bad input never."""


class Order(NamedTuple):
    job: dict[str, Any]
    """This is the job's `JobContext`, as JSON."""

    stage: str
    number: int
    results: Mapping[str, Sequence[dict[str, Any]]]
    scratch: str | None
    """Temporary files go to this folder, which the parent clears."""

    deadline: float | None = None
    """The kernel ends the process at this time on the monotonic clock, even if it is frozen."""


class NewDeadline(NamedTuple):
    """The parent moves the running order's deadline, if that order has one."""

    deadline: float


class LoadTorch(NamedTuple):
    """The process imports what a later order will need to run a model. It does not answer."""


class BytesDone(NamedTuple):
    total: int


class Finished(NamedTuple):
    result: dict[str, Any]
    has_torch: bool


class Failed(NamedTuple):
    code: str
    message: str
    retry: RetryTime
    retry_after: float | None = None
    """A server asked its callers to wait for this many seconds."""

    traceback: str | None = None
    """Only a bug has a traceback."""


Reply = Finished | Failed
ToProcess = Order | NewDeadline | LoadTorch
ToParent = BytesDone | Reply

_TYPES = {kind.__name__: kind for kind in get_args(ToProcess | ToParent)}


def encode(message: ToProcess | ToParent) -> bytes:
    return json.dumps([type(message).__name__, *message]).encode() + b"\n"


def decode(line: bytes | bytearray) -> ToProcess | ToParent:
    name, *fields = json.loads(line)
    message: ToProcess | ToParent = _TYPES[name](*fields)
    return message
