"""Makes temporary folders that are cleared even if their process is killed."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError

_PREFIX = "weighbridge-scratch-"
_LOCKING_SECONDS = 2
"""A folder this new may be about to get its lock."""


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Yields a new folder, and holds a lock on it that ends with this process at the latest."""
    with reporting_full_disk():
        temporary = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
    with temporary as folder, _locked(folder):
        yield folder


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write a temporary file ({error.strerror}); make room, or set TMPDIR"
        raise TransientError(ErrorCode.NO_SPACE, message) from error


def clear_abandoned_folders() -> None:
    """Removes the scratch folders whose processes have died."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if time.time() - folder.stat().st_mtime > _LOCKING_SECONDS:
                    with _locked(folder):
                        shutil.rmtree(folder)


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
