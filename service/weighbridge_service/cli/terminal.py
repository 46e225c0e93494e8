"""Every command shares these exit statuses and this handling of the standard streams."""

import os
import sys
from enum import IntEnum

from weighbridge_service.text import printable


class ExitStatus(IntEnum):
    SUCCEEDED = 0
    FAILED = 1
    WRONG_REQUEST = 2
    REJECTED = 3


def fill_closed_streams() -> None:
    """Opens /dev/null for each closed stream, or the next file opened would take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def print_error(code: str, message: str) -> None:
    print(f"error ({code}): {printable(message)}", file=sys.stderr)
