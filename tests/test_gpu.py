"""Runs `tests/gpu`, on the GPU or in Triton's interpreter, in a process of its own."""

import subprocess
import sys
from pathlib import Path


def test_the_gpu_suite_passes_and_skips_nothing():
    folder = Path(__file__).parent / "gpu"
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", folder, folder]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "skipped" not in ran.stdout.splitlines()[-1]
