"""The dashboard in Chromium, against a real service."""

import hashlib
import json
import re
import subprocess
import time

from playwright.sync_api import expect

from tests.service.browsing import (
    assert_accessible,
    assert_markup_is_text,
    button,
    field,
    shown_job,
    sign_in,
)
from tests.service.markup import MARKUP, TENSOR, TOKEN, with_generations


def test_a_token_is_asked_for_and_can_be_given_up(page):
    page.expected.append("401")
    page.goto("/#/workers")
    field(page, "Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("form")).to_contain_text("does not know this token")
    assert_accessible(page)
    field(page, "Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="1 live worker")).to_be_visible()
    assert_accessible(page)
    button(page, "Sign out").click()
    expect(field(page, "Token")).to_be_focused()
    assert TOKEN not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_a_job_goes_from_the_form_to_its_files(page, client):
    sign_in(page, "#/new")
    field(page, "source").fill("tiny")
    page.get_by_text("Options of fp8").click()
    field(page, "granularity").select_option("tensor")
    field(page, "skip").fill("*.o_proj")
    page.get_by_text("Validation and gates").click()
    field(page, "min_sqnr_db").fill("20.5")
    page.keyboard.press("Enter")
    expect(page.get_by_role("row").filter(has_text="o_proj")).to_contain_text("skip")
    assert_accessible(page)
    button(page, "Start the job").click()

    expect(page.locator(".verdict")).to_contain_text("Passed, and published")
    job = client.job(shown_job(page))
    assert (job.request.target.granularity, job.request.target.skip) == ("tensor", ("*.o_proj",))
    expect(page.get_by_role("row").filter(has_text="min_sqnr_db")).to_contain_text("below 20.5 dB")
    assert page.locator(".cells .cell").count() == 2 * 6
    assert_accessible(page)

    button(page, "Files").click()
    expect(page.get_by_text("load_state_dict(")).to_contain_text(job.output.uri)
    assert_accessible(page)
    with page.expect_download() as download:
        button(page, "model.safetensors").click()
    digest = hashlib.sha256(download.value.path().read_bytes()).hexdigest()
    page.reload()
    expect(page.get_by_role("row").filter(has_text="model.safetensors").first).to_contain_text(
        digest
    )


def test_the_launch_command_is_that_of_the_manifest(page, client, tmp_path):
    job = client.wait(client.submit("tiny", "amx").id)
    client.download(job.id, tmp_path)
    manifest = json.loads((tmp_path / "weighbridge-manifest.json").read_text())
    report = client.report(job.id).model_dump(mode="json")
    for finding in report["findings"]:
        finding["message"] = "This was reworded."
    page.route("**/report", lambda route: route.fulfill(json=report))
    sign_in(page, f"#/jobs/{job.id}?tab=files")
    command = f"cd {job.output.uri}\n{manifest['layout']['launch_command']}"
    expect(page.get_by_text("sglang.launch_server")).to_have_text(command)


def test_the_form_shows_errors_at_their_fields_and_forgets_a_stale_plan(page):
    page.expected.append("422")
    sign_in(page, "#/new?source=tiny")
    button(page, "Show the plan").click()
    expect(button(page, "Start the job")).to_be_visible()
    field(page, "source").fill("tinny")
    expect(button(page, "Start the job")).to_be_hidden()
    button(page, "Show the plan").click()
    expect(field(page, "source")).to_have_accessible_description(re.compile("no files at .*tinny"))

    page.get_by_text("Validation and gates").click()
    field(page, "max_new_tokens").fill("many")
    page.get_by_text("Validation and gates").click()
    button(page, "Show the plan").click()
    expect(field(page, "max_new_tokens")).to_be_focused()
    expect(field(page, "max_new_tokens")).to_have_accessible_description(re.compile("integer"))
    expect(field(page, "source")).not_to_have_attribute("aria-invalid", "true")


def test_copies_of_a_job_have_its_request(page, client, rejected):
    sign_in(page, f"#/jobs/{rejected.id}")
    button(page, "Copy as curl").click()
    expect(button(page, "Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert TOKEN not in command
    reply = subprocess.check_output(f"WEIGHBRIDGE_TOKEN={TOKEN}; {command} -s", shell=True)
    assert client.wait(json.loads(reply)["id"]).request == rejected.request

    page.get_by_role("link", name="Edit as new job").click()
    button(page, "Show the plan").click()
    button(page, "Start the job").click()
    assert client.wait(shown_job(page)).request == rejected.request


def test_a_rejected_job_shows_its_cause_and_its_text_as_text(page, client, rejected):
    report = with_generations(client.report(rejected.id)).model_dump(mode="json")
    page.route("**/report", lambda route: route.fulfill(json=report))
    sign_in(page, "#/?status=rejected")
    assert_markup_is_text(page, ".jobs .chip", ".jobs .reason")
    page.locator(f'a[href="#/jobs/{rejected.id}"]').click()
    expect(page.locator(".verdict")).to_contain_text("its scale is off by a factor of 2")
    assert page.locator(".cells .cell.fail").count() == 1
    assert page.locator("mark").all_inner_texts() == ["reference", "candidate"]
    places = (".heading .chip", ".verdict", ".findings", ".heat", ".prompt", ".generated")
    assert_markup_is_text(page, *places)
    assert_accessible(page)

    button(page, "Show the tensor").click()
    expect(page.get_by_label("Search tensors")).to_have_value(TENSOR)
    expect(page.locator("tbody tr")).to_have_count(1)
    assert_markup_is_text(page, "tbody tr")
    assert_accessible(page)


def test_a_running_job_is_cancelled_and_retried(held, page):
    client, release = held
    job = client.submit("tiny", "fp8")
    page.goto(f"{client.url}/#/jobs/{job.id}")
    expect(page.get_by_role("progressbar", name="Planning")).to_be_visible()
    assert_accessible(page)
    button(page, "Cancel").focus()
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/events" in response.url)
    expect(button(page, "Cancel")).to_be_focused()
    page.once("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("Enter")
    expect(page.get_by_role("cell", name="cancelling")).to_be_visible()
    release()
    expect(page.locator(".verdict")).to_contain_text("Cancelled")
    assert client.job(job.id).status == "cancelled"
    button(page, "Retry").click()
    expect(page.locator(".verdict")).to_contain_text("Passed")
    assert client.job(shown_job(page)).retry_of == job.id


def test_progress_tells_its_rate_and_the_time_left(page, passed):
    job, started = passed.model_dump(mode="json") | {"status": "running"}, time.monotonic()

    def advance(route):
        done = int((time.monotonic() - started) * 500e6)
        progress = {"stage": "convert", "done_bytes": done, "total_bytes": 915 * 10**9}
        route.fulfill(json=job | {"progress": progress, "finished_at": None})

    page.route(f"**/jobs/{passed.id}", advance)
    sign_in(page, f"#/jobs/{passed.id}")
    pace = re.compile(r"[45]\d\d\.\d MB/s · [23]\d min \d+ s left")
    expect(page.locator(".progress")).to_contain_text(pace)


def test_filters_and_pages_are_kept_in_the_address(page, passed, rejected):
    sign_in(page, "#/?limit=1")
    first = page.locator("a.model").get_attribute("href")
    page.get_by_role("link", name="Older").click()
    page.reload()
    expect(page.locator("a.model")).not_to_have_attribute("href", first)

    page.goto("/#/")
    expect(page.locator(".reason").first).to_contain_text(MARKUP)
    assert_accessible(page)
    page.get_by_role("link", name="team=search").click()
    page.reload()
    expect(page.locator("a.model")).to_have_attribute("href", f"#/jobs/{passed.id}")
    expect(page.locator("tbody")).to_contain_text(re.compile(r"\d+% smaller"))
    page.get_by_role("link", name="Rejected").click()
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_an_empty_service_offers_a_job_and_an_outage_is_shown_until_it_ends(page):
    page.expected.append("ERR_CONNECTION_REFUSED")
    page.route("**/jobs?limit=25", lambda route: route.fulfill(json={"jobs": []}))
    sign_in(page)
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    page.route("**/workers", lambda route: route.abort("connectionrefused"))
    expect(page.locator("#outage")).to_contain_text("does not answer")
    page.unroute("**/workers")
    expect(page.locator("#outage")).to_be_empty()
    page.get_by_role("link", name="Convert SmolLM2").click()
    expect(field(page, "source")).to_have_value(re.compile("^hf://"))
    expect(field(page, "format")).to_have_value("fp8")


def test_the_api_docs_work_offline(page):
    page.goto("/docs")
    page.get_by_text("/healthz").first.click()
    button(page, "Try it out").click()
    button(page, "Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"ok"')
