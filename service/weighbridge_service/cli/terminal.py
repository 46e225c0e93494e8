"""What every subcommand's output has in common."""

import os
import sys
import unicodedata
from enum import IntEnum

# Controls, lone surrogates, and line and paragraph separators.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_OVERRIDES = {*range(0x202A, 0x202F), *range(0x2066, 0x206A)}


class ExitStatus(IntEnum):
    SUCCEEDED = 0
    FAILED = 1
    WRONG_REQUEST = 2
    REJECTED = 3


def fill_closed_streams() -> None:
    """As after `>&-`. Otherwise the next file or socket to be opened would take its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def printable(text: str) -> str:
    """Spells out what a terminal would obey. Names and generations come from strangers' files."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in _UNSAFE_CATEGORIES
        or ord(character) in _DIRECTION_OVERRIDES
        else character
        for character in text
    )
