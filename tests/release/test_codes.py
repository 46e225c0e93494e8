"""A release's `codes.txt` holds each code that its source could emit, after the name of its list.

The file is a record, and is never regenerated: a line that fails here is a promise to users.
"""

import pytest

from scripts.codes import SECTIONS
from tests.release.restore import RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_released_codes_keep_their_spelling(release):
    released = (release / "codes.txt").read_text().splitlines()
    present = {f"{title.lower()} {code}" for title, codes in SECTIONS.items() for code in codes}
    assert sorted(set(released) - present) == []
