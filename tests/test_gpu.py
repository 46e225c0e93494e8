"""Runs `tests/gpu`, on the GPU or in Triton's interpreter, in processes of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "gpu"


@pytest.mark.parametrize("file", sorted(FOLDER.glob("test_*.py")), ids=lambda file: file.stem)
def test_the_gpu_suite_passes_and_skips_nothing(file):
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir", FOLDER, file]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "skipped" not in ran.stdout.splitlines()[-1]
