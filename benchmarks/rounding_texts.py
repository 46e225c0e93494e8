"""Makes the texts that roundings are calibrated and scored on, from what Python itself ships."""

import sysconfig
from itertools import zip_longest
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from benchmarks.processes import WORK
from weighbridge.runner.texts import Tokens, calibration_text, make_windows

CALIBRATION_TOKENS, SCORED_TOKENS = 16384, 4096
_PASSAGE = 2000
_MODULES = (
    "argparse ast bisect calendar cmd configparser csv dataclasses difflib enum fractions ftplib "
    "gettext gzip heapq inspect ipaddress mailbox optparse pathlib pdb pickle pprint queue random "
    "shlex shutil smtplib socket statistics tarfile tempfile textwrap threading timeit uuid"
)


def technical_text(share: int) -> str:
    """Returns one of three shares of Python's manual and code. No two have a passage in common."""
    library = Path(sysconfig.get_path("stdlib"))
    code = [(library / f"{name}.py").read_text("utf-8") for name in _MODULES.split()]
    seen: set[str] = set()
    prose = []
    for _, topic in sorted(topics.items()):  # Some topics repeat others.
        paragraphs = [each for each in topic.split("\n\n") if each not in seen]
        seen.update(paragraphs)
        prose.append("\n\n".join(paragraphs)[:_PASSAGE])
    middles = [text[len(text) // 2 :][:_PASSAGE] for text in code]
    starts = [text[:_PASSAGE] for text in code]
    turns = zip_longest(prose[share::3], middles[share::3], starts[share::3])
    return "\n\n".join(passage for turn in turns for passage in turn if passage)


def everyday_text() -> str:
    """Returns the prose, the chat and the other languages of the verdict's text."""
    folder = Path(__file__).parents[1] / "weighbridge/runner/text"
    names = "prose", "chat", "languages"
    return "\n\n".join((folder / f"{name}.txt").read_text("utf-8") for name in names)


def calibration_file(is_broad: bool = False) -> Path:
    """The broad text begins with all the everyday text that we have and that is never scored."""
    path = WORK / "rounding" / ("broad.txt" if is_broad else "calibration.txt")
    path.parent.mkdir(parents=True, exist_ok=True)
    content = ((calibration_text() + "\n\n") * is_broad + technical_text(0)).encode()
    if not path.exists() or path.read_bytes() != content:  # A job fails if its text is rewritten.
        path.write_bytes(content)
    return path


def windows_of(model: Path, text: str, tokens: int) -> list[Tokens]:
    """Returns the windows that a job would run, so that peers get the very same tokens."""
    windows = make_windows(AutoTokenizer.from_pretrained(model), [text], tokens, 512, "text")
    return [window[:-1] for window in windows]
