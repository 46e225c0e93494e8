"""Lets a job's processes share what the Hub has told one of them, through the job's workspace."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError, TransientError
from weighbridge.storage.files import Folder
from weighbridge.storage.locations import join, open_folder
from weighbridge.storage.retries import retry

_FOLDER = ".hub"
_TURN_SECONDS = 5
"""After this long, the process whose turn it was to ask is taken for dead."""


class _NoAnswerYet(TransientError):
    pass


def shared_answer(
    workspace: str | None, question: str, ask: Callable[[], bytes], stale: bytes = b""
) -> bytes:
    """Returns the answer that the job has, unless it is `stale`. Otherwise one process asks."""
    if workspace is None:
        return ask()
    folder, name = open_folder(join(workspace, _FOLDER)), _digest(question.encode())
    turn = f"{name}.{_digest(stale)}.turn"

    def find() -> bytes | None:
        """Returns None if it is this process's turn to ask."""
        if (answer := _read(folder, name)) not in (None, stale):
            return answer
        if not folder.create(turn, b""):
            raise _NoAnswerYet(ErrorCode.HUB_UNAVAILABLE, "another worker is asking the Hub")
        return None

    with suppress(_NoAnswerYet):
        if answer := retry(find, _max_wait):
            return answer
    try:
        answer = ask()
    except BaseException:
        folder.delete(turn)
        raise
    folder.put(name, answer)
    return answer


def forget_answers(workspace: str) -> None:
    """Deletes an ended job's answers, as a signed link among them opens a file for an hour."""
    with suppress(StorageError, TransientError):  # They go with the workspace in any case.
        open_folder(join(workspace, _FOLDER)).remove_all()


def _max_wait(error: TransientError) -> float:
    return _TURN_SECONDS if isinstance(error, _NoAnswerYet) else 0


def _read(folder: Folder, name: str) -> bytes | None:
    with suppress(StorageError):  # It may be replaced between the two requests.
        return file.read_all() if (file := folder.file(name)) else None
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
