"""Builds the first release beside this checkout, as a peer that runs on the same libraries."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from benchmarks.processes import WORK

RELEASE = "e43999a"


def released_command() -> Path:
    """Returns that release's `weighbridge`. It needs the checkout's history."""
    folder = (WORK / RELEASE).resolve()
    python, command = folder / "bin/python", folder / "bin/weighbridge"
    if not command.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        # A folder that a .pth file names has its own .pth files passed over, ours among them.
        (site,) = folder.glob("lib/*/site-packages")
        (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.check_output(["git", "archive", RELEASE], cwd=WORK.parents[1])
            subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
            options = ["--quiet", "--no-deps", "--ignore-installed"]
            subprocess.run([python, "-m", "pip", "install", *options, source], check=True)
    return command
