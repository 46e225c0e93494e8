"""The dashboard keeps what people type and where they are, and says what stands in their way."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests import servers
from tests.models import write_llama
from tests.service.browsing import assert_accessible, button, field, shown_job, sign_in
from tests.service.markup import TOKEN
from weighbridge import Client


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A client of a service that has a read-only token too, and may not use the Hub."""
    folder = tmp_path_factory.mktemp("guarded")
    write_llama(folder / "tiny")
    environment = {
        "WEIGHBRIDGE_API_TOKENS": TOKEN,
        "WEIGHBRIDGE_API_READ_TOKENS": "reader",
        "WEIGHBRIDGE_ALLOW": str(folder),
    }
    with servers.service(folder, environment) as (_, api), Client(str(api.base_url), TOKEN) as own:
        yield own


def open_form(page, *sections):
    page.expected.append("422")
    sign_in(page, "#/new?source=tiny")
    for section in sections:
        page.get_by_text(section).click()


def start(page, client):
    button(page, "Show the plan").click()
    button(page, "Start the job").click()
    return client.wait(shown_job(page)).request


def test_options_outlast_a_change_of_format(page, client):
    open_form(page, "Options of fp8")
    field(page, "skip").fill("*.o_proj\n*.down_proj")
    field(page, "layout").select_option("deepseek")
    field(page, "max_shard_size").fill("1GB")
    field(page, "format").select_option("nvfp4")
    expect(field(page, "skip")).to_have_value("*.o_proj\n*.down_proj")
    expect(page.get_by_role("status")).to_contain_text("do not apply here: layout.")
    field(page, "max_shard_size").fill("")
    for name in ("torch", "", "int4"):
        field(page, "format").select_option(name)
    target = start(page, client).target
    assert (target.skip, target.max_shard_size) == (("*.o_proj", "*.down_proj"), None)
    page.go_back()
    expect(field(page, "format")).to_have_value("int4")
    expect(field(page, "skip")).to_have_value("*.o_proj\n*.down_proj")


def test_the_reference_stands_beside_a_source_that_is_only_validated(page, client):
    open_form(page)
    field(page, "format").select_option("")
    field(page, "source").focus()
    page.keyboard.press("Tab")
    expect(field(page, "reference")).to_be_focused()
    page.keyboard.type("tiny")
    request = start(page, client)
    assert (request.target, request.reference) == (None, request.source)


@pytest.mark.parametrize(
    ("typed", "value", "blamed", "said"),
    [
        ("calibration-tokens", "64", "calibration", "kv_cache"),
        ("target-input_backoff", "0.5", "target-input_backoff", "activations: static"),
        ("target-skip", "re:(", "target-skip", "not a regular expression"),
        ("destination", "original", "destination", "already holds"),
        ("adapter", "original", "adapter", "adapter_model"),
        ("reference", "nowhere", "reference", "no files at"),
    ],
)
def test_an_error_stands_at_its_field_until_that_is_corrected(page, typed, value, blamed, said):
    open_form(page, "Options of fp8", "Reference, labels and more")
    page.locator(f"#field-{typed}").fill(value)
    button(page, "Show the plan").click()
    expect(page.locator(f"#field-{blamed}-error")).to_contain_text(said)
    expect(page.locator(".error:not(:empty), .notice:not(:empty)")).to_have_count(1)
    page.locator(f"#field-{typed}").fill("")
    expect(page.locator(".error:not(:empty), [aria-invalid]")).to_have_count(0)


def test_correcting_one_field_leaves_the_other_s_error(page):
    open_form(page, "Validation and gates")
    for name in ("max_new_tokens", "min_sqnr_db"):
        field(page, name).fill("many")
    button(page, "Show the plan").click()
    expect(page.locator("[aria-invalid]")).to_have_count(2)
    assert_accessible(page)
    field(page, "min_sqnr_db").fill("20")
    expect(page.locator("[aria-invalid]")).to_have_id("field-validation-max_new_tokens")


def test_labels_are_spelt_one_way(page, client):
    open_form(page, "Reference, labels and more")
    field(page, "labels").fill("team: spelling")
    button(page, "Show the plan").click()
    expect(field(page, "labels")).to_have_accessible_description(re.compile("Write team=spelling"))
    field(page, "labels").fill("team = spelling")
    assert start(page, client).labels == {"team": "spelling"}

    page.goto("/#/")
    field(page, "Filter by label").fill("team spelling")
    page.keyboard.press("Enter")
    expect(page.locator("#label-error")).to_contain_text("Write team=spelling")
    field(page, "Filter by label").fill(" team = spelling ")
    expect(page.locator("#label-error")).to_be_empty()
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Remove the filter team=spelling")).to_be_visible()
    expect(page.locator("a.model")).to_have_count(1)


def test_the_example_is_not_offered_where_the_hub_is_not_allowed(page, guarded):
    page.route("**/jobs?limit=25", lambda route: route.fulfill(json={"jobs": []}))
    sign_in(page, url=guarded.url)
    expect(page.locator(".welcome")).to_contain_text("add hf:// to WEIGHBRIDGE_ALLOW")
    expect(page.get_by_text("SmolLM2")).to_have_count(0)
    page.get_by_role("link", name="Convert a model of your own").click()
    expect(field(page, "source")).to_be_empty()


def test_the_place_the_focus_and_the_search_are_kept(page, client, passed):
    jobs = [passed.model_dump(mode="json") | {"id": f"job-{n}", "output": None} for n in range(25)]
    jobs[20]["id"] = passed.id
    page.route("**/jobs?limit=25", lambda route: route.fulfill(json={"jobs": jobs}))
    sign_in(page)
    link = page.locator(f'a[href="#/jobs/{passed.id}"]')
    link.focus()
    scrolled = page.evaluate("scrollY")
    assert scrolled > 500
    page.keyboard.press("Enter")
    button(page, "Tensors").click()
    page.get_by_label("Sort by").select_option("Tensor")
    page.get_by_label("Search tensors").fill("layers.1.*_proj")
    page.reload()
    expect(page.get_by_label("Search tensors")).to_be_focused()
    expect(page.get_by_label("Sort by")).to_have_value("Tensor")
    expect(page.locator("tbody tr")).to_have_count(7)

    for move in (page.go_back, page.reload):
        move()
        expect(link).to_be_focused()
        assert page.evaluate("scrollY") == scrolled
    page.go_forward()
    expect(page.get_by_label("Search tensors")).to_have_value("layers.1.*_proj")


def test_a_file_that_has_gone_gets_a_message(page, client):
    page.expected.append("410")
    job = client.wait(client.submit("tiny", "fp8").id)
    Path(job.output.uri, "model.safetensors").unlink()
    sign_in(page, f"#/jobs/{job.id}?tab=files")
    button(page, "model.safetensors").click()
    expect(page.locator(".notice")).to_contain_text("model.safetensors has been removed")
    with page.expect_download():
        button(page, "config.json").click()
    expect(page.locator(".notice")).to_have_count(0)


def test_the_notice_of_an_outage_goes_when_the_service_answers_with_a_refusal(page):
    page.expected += ["ERR_CONNECTION_REFUSED", "404"]
    page.route("**/jobs/unknown", lambda route: route.abort("connectionrefused"))
    sign_in(page, "#/jobs/unknown")
    expect(page.locator("#outage")).to_contain_text("does not answer")
    page.unroute("**/jobs/unknown")
    expect(page.locator("main")).to_contain_text("there is no job")
    expect(page.locator("#outage")).to_be_empty()


def test_a_read_only_token_finds_the_actions_disabled_with_the_reason(page, guarded):
    job = guarded.wait(guarded.submit("nowhere", "fp8").id)
    for fragment, names in [
        ("#/", ["New job"]),
        ("#/new", ["Show the plan"]),
        (f"#/jobs/{job.id}", ["Retry", "Edit as new job"]),
    ]:
        sign_in(page, fragment, guarded.url, "reader")
        for name in names:
            expect(button(page, name)).to_be_disabled()
        expect(page.locator(".notice").first).to_contain_text("may only read")
    page.goto(f"{guarded.url}/#/new")
    expect(field(page, "source")).to_be_disabled()
