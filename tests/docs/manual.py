"""The examples in the README and the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    """Each shell command as it is written, with the words that follow any `name=$(`."""
    text = ""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines(keepends=True):
        text += line
        try:
            words = shlex.split(re.sub(r"^\w+=\$\((.*)\)$", r"\1", text, flags=re.DOTALL), True)
        except ValueError:
            continue  # A quotation goes on in the next line.
        if words:
            yield text, [word for word in words if word != "&"]
        text = ""
    assert not text, f"{page.name} has an unclosed quotation"
