"""Fixtures that are read in place, from the folder `shared` beside the checkout."""

from pathlib import Path

import pytest

_SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared_path(relative: str) -> Path:
    """Skips the test only if the whole folder is absent: a missing file in it is a failure."""
    if not _SHARED.is_dir():
        pytest.skip(f"no shared fixtures at {_SHARED}")
    return _SHARED / relative
