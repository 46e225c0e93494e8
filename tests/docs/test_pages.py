"""The manual's pages agree with the code and with each other."""

import re

import pytest

from scripts.reference import MARK, TABLES, with_tables
from tests.docs.manual import PAGES, ROOT
from tests.source import modules

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_its_tables_are_current(page):
    assert page.read_text() == with_tables(page.read_text()), "run `make reference`"


def test_each_table_stands_once():
    marked = [mark[2] for page in PAGES for mark in MARK.finditer(page.read_text())]
    assert sorted(marked) == sorted(TABLES)


@each_page
def test_its_links_lead_somewhere(page):
    broken = [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_manuals_first_page_leads_to_every_other():
    first = ROOT / "docs/README.md"
    assert {*PAGES[1:]} - {path for path, _ in links(first)} == {first}


def test_every_setting_is_explained():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    texts = ((ROOT / path).read_text() for path, _ in modules())
    settings = {name for text in texts for name in re.findall(r'"(WEIGHBRIDGE_\w+)"', text)}
    assert "WEIGHBRIDGE_STORE" in settings
    assert [name for name in settings if f"`{name}`" not in manual] == []
