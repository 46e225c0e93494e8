"""Asks torch whether this machine has a GPU, in a subprocess, so that the worker stays small."""

import subprocess
import sys

_PROGRAM = "from weighbridge.runner.devices import choose_device; choose_device('gpu')"
_SECONDS = 240


def gpu_obstacle() -> str | None:
    """Returns why units could not use a GPU here, or None if they can."""
    command = [sys.executable, "-P", "-c", _PROGRAM]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"torch was still looking for a GPU after {_SECONDS} s"
    if done.returncode == 0:
        return None
    # torch warns of a driver that is too old, and then finds no GPU.
    causes = [line.partition("Warning: ")[2] for line in done.stderr.splitlines()]
    return "; ".join(["torch finds no GPU here", *filter(None, causes)])
