"""This parser shows examples in its help, and suggests what was meant in its errors."""

import argparse
import difflib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NoReturn

from weighbridge_service.cli.terminal import ExitStatus
from weighbridge_service.text import printable


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, examples: Iterable[str]) -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog="examples:" + "".join(f"\n  weighbridge {line}" for line in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def parse_words(self, words: Sequence[str]) -> argparse.Namespace:
        # Unknown flags come first, or a misspelt `--format` would be reported as a missing one.
        flags = self._option_string_actions
        for word in takewhile(lambda word: word != "--", words):
            flag = word.partition("=")[0]
            if flag.startswith("--") and " " not in word and flag not in flags:
                self.error(f"unknown option {flag}{suggestion(flag, flags)}")
        # Only this way may an optional positional argument follow a flag.
        return self.parse_intermixed_args(words)

    def error(self, message: str) -> NoReturn:
        advice = f"`{self.prog} --help` has the options and examples."
        self.exit(ExitStatus.WRONG_REQUEST, f"error: {printable(message)}\n{advice}\n")
