"""Makes untrusted text safe to print. Names and generations come from other people's files."""

import unicodedata

# These are controls, lone surrogates, and line and paragraph separators.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_DIRECTION_OVERRIDES = {*range(0x202A, 0x202F), *range(0x2066, 0x206A)}


def printable(text: str) -> str:
    """Returns the text with escapes in place of the characters that a terminal would obey."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in _UNSAFE_CATEGORIES
        or ord(character) in _DIRECTION_OVERRIDES
        else character
        for character in text
    )
