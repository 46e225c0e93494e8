import ast
import re

import pytest

from scripts.codes import PAGE, SECTIONS, meanings, page
from tests.source import imported_names, modules
from weighbridge.runtimes.table import table

each_list = pytest.mark.parametrize("codes", SECTIONS.values(), ids=SECTIONS)
# Calibration raises the loading check's failure as an error, under the finding's own code.
RAISED_FROM_FINDINGS = {"ErrorCode.CONFIG_MISMATCH", "ErrorCode.UNLOADABLE"}


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `make reference`"


@each_list
def test_every_member_has_a_meaning_that_fits_a_table(codes):
    sentences = re.compile(r"[^|]+ [^|]+\.")
    assert [code for code, text in meanings(codes).items() if not sentences.fullmatch(text)] == []


@pytest.fixture(scope="module")
def used():
    found = RAISED_FROM_FINDINGS | {
        f"FindingCode.{r.finding.upper()}" for r in table().rules if r.finding
    }
    for _, tree in modules():
        names = imported_names(tree)
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(ast.Name(owner), member):
                    found.add(f"{names.get(owner, owner)}.{member}")
    return found


@each_list
def test_every_member_is_used(codes, used):
    assert [code for code in codes if f"{codes.__name__}.{code.name}" not in used] == []
