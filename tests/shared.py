"""Fixtures that are read in place, from the folder `shared` beside the checkout."""

import os
from pathlib import Path

import pytest

_SHARED = Path(__file__).resolve().parents[2] / "shared"
NO_FIXTURES = f"there are no shared fixtures at {_SHARED}"


def shared_path(relative: str) -> Path:
    """Skips the test if the whole folder is absent, but never in CI."""
    if not _SHARED.is_dir() and not os.environ.get("CI"):
        pytest.skip(NO_FIXTURES)
    return _SHARED / relative
