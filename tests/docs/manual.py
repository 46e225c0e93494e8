"""The examples in the README and the manual."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests import servers

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLLOWED = [ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
"""A reader follows these pages from top to bottom."""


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


def run_script(script, folder, environment=None):
    """Returns what the script prints. Each of its commands must succeed."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:{servers.TOOLS}"
    done = subprocess.run(
        ["bash", "-xeuo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": path} | (environment or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def follow(name, folder, environment=None):
    """Saves the files that a page shows, and runs all of its commands as they are printed."""
    page = ROOT / "docs" / name
    for text in blocks(page, "yaml"):
        (folder / text.partition("\n")[0].removeprefix("# ")).write_text(text)
    return run_script("".join(blocks(page, "sh")), folder, environment)
