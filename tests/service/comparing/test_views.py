"""A comparison on the command line, over HTTP, in the dashboard and in saved files."""

import itertools
import json
import random

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.models import write_llama
from tests.service.browsing import assert_accessible, assert_markup_is_text, sign_in
from tests.service.comparing.reports import report_of, save
from tests.service.markup import MARKUP, with_generations


@pytest.fixture(scope="module")
def jobs(client, folder):
    write_llama(folder / "compared", tokenizer=True)
    brief = {"validation": {"tokens": 128, "prompts": ["a b"]}, "labels": {"for": "comparing"}}
    submitted = [client.submit("compared", target, **brief) for target in ("fp8", "nvfp4", "int4")]
    return [client.wait(job.id) for job in submitted]


def test_ids_folders_and_saved_reports_give_the_reports_figures(run, client, jobs, tmp_path):
    first, second, third = jobs
    (tmp_path / "job.json").write_text(run(f"status {third.id} --json")[1])
    names = [first.id, second.output.uri, "job.json"]
    status, output, _ = run(f"compare {' '.join(names)} --json")
    reports = [client.report(job.id) for job in jobs]
    assert status == 0
    assert [
        (each["name"], each["output_bytes"], each["verdict"], each["kl_mean"])
        for each in json.loads(output)["results"]
    ] == [
        (name, report.output_bytes, report.verdict, report.generation.kl_mean)
        for name, report in zip(names, reports, strict=True)
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{id} {id}", "2 to 50 different results, not 1"),
        ("{id} nowhere", "no files at"),
        ("{id} {source}", "has no weighbridge-report.json"),
        ("{id} 0123456789abcdef01234", "no job"),
        ("{id} r.json --report r.json", "would overwrite"),
    ],
)
def test_what_cannot_be_compared_is_named(run, passed, line, said):
    status, _, error = run("compare " + line.format(id=passed.id, source=passed.request.source))
    assert status and said in error


def test_jobs_are_ticked_and_compared_by_keyboard(page, run, jobs):
    sign_in(page, "#/?label=for=comparing")
    page.get_by_role("checkbox").first.focus()
    for _ in jobs:
        page.keyboard.press("Space")
        page.wait_for_event("response", lambda response: "/workers" in response.url)
        for _ in ("the model", "its label", "the next box"):
            page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Compare 3 results")).to_be_focused()
    assert_accessible(page)
    page.keyboard.press("Enter")
    expect(page.locator(".compared")).to_be_visible()
    page.reload()

    printed = json.loads(run(f"compare {' '.join(job.id for job in jobs[::-1])} --json")[1])
    rows = page.locator(".compared tbody tr")
    for place, result in enumerate(printed["results"]):
        expect(rows.nth(place)).to_contain_text(f"format={result['title']}")
        kl = rows.nth(place).locator('[data-title="KL"] .unbroken').inner_text()
        assert float(kl) == pytest.approx(result["kl_mean"], rel=0.01)
        standing = {"best": "Best for its size", "beaten": "Beaten"}[result["standing"]]
        expect(rows.nth(place)).to_contain_text(standing)
    page.locator(".plot button").nth(1).focus()
    page.keyboard.press("Enter")
    expect(page.locator("#result-2")).to_be_focused()
    assert_accessible(page)


def test_twenty_results_stay_readable_in_one_file(page, run, tmp_path):
    chance = random.Random(0)
    reports = [
        report_of(size + chance.randrange(50), kl * chance.uniform(0.9, 1.1))
        for size, kl in [(5000, 0.3), (5200, 0.2), (9000, 0.02), (9000, 0.03)] * 5
    ]
    assert run(f"compare {' '.join(save(tmp_path, *reports))} --report all.html")[0] == 0
    page.goto((tmp_path / "all.html").as_uri())
    expect(page.locator(".compared tbody tr")).to_have_count(20)
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise((go) => requestAnimationFrame(() => setTimeout(go)))")
        boxes = [label.bounding_box() for label in page.locator(".plot button").all()]
        places = [complex(box["x"], box["y"]) for box in boxes]
        assert len(places) == 20
        assert min(abs(a - b) for a, b in itertools.combinations(places, 2)) >= boxes[0]["width"]
    assert_accessible(page)


def test_saved_comparisons_show_text_as_text(page, run, tmp_path):
    odd = report_of(9, None, source=f"/{MARKUP}")
    target = {"format": "fp8", "skip": [MARKUP]}
    paths = save(tmp_path, with_generations(report_of(5, 0.1, target=target)), odd)
    assert run(f"compare {' '.join(paths)} --report c.html --report c.md")[0] == 0
    page.goto((tmp_path / "c.html").as_uri())
    assert_markup_is_text(page, ".prompt", ".generated", ".compared")
    rendered = MarkdownIt().enable("table").render((tmp_path / "c.md").read_text())
    assert "<u " not in rendered and "<a " not in rendered and "Not comparable" in rendered
