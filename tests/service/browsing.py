"""What the browser tests ask of any page."""

import re

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.service.markup import MARKUP, TOKEN


def sign_in(page, fragment="#/", url="", token=TOKEN):
    page.add_init_script(f"sessionStorage.setItem('weighbridge-token', '{token}')")
    page.goto(f"{url}/{fragment}")


def field(page, name):
    return page.get_by_label(name, exact=True)


def shown_job(page):
    page.wait_for_url(re.compile("#/jobs/"))
    return re.search(r"#/jobs/(\w+)", page.url)[1]


def button(page, name):
    return page.get_by_role("button", name=name).first


def assert_accessible(page):
    """In light on a desktop, and in dark on a phone, where it must not scroll sideways."""
    for scheme, width in (("dark", 360), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        violations = Axe().run(page).response["violations"]
        serious = [v for v in violations if v["impact"] in ("serious", "critical")]
        assert [(v["id"], v["nodes"][0]["html"]) for v in serious] == []


def assert_markup_is_text(page, *selectors):
    for selector in selectors:
        expect(page.locator(selector).first).to_contain_text(MARKUP)
    assert page.locator("#obeyed").count() == 0
