"""A pipeline fetches files in parts, from a folder and from S3, and reports for people."""

import hashlib
import re

import pytest

from tests import servers
from tests.client.proxy import through_proxy
from tests.service.driving import finish, fp8, problem, submit
from tests.service.markup import TOKEN
from weighbridge import WeighbridgeError

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module", params=["folder", "s3"])
def api(request, tmp_path_factory, models):
    environment = {
        "WEIGHBRIDGE_ALLOW": str(models),
        "WEIGHBRIDGE_API_TOKENS": TOKEN,
        "WEIGHBRIDGE_API_READ_TOKENS": "reader",
    }
    if request.param == "s3":
        request.getfixturevalue("s3")
        environment["WEIGHBRIDGE_STORE"] = f"s3://{servers.BUCKET}/fetching"
    with servers.service(tmp_path_factory.mktemp("fetching"), environment) as (_, api):
        api.headers["Authorization"] = f"Bearer {TOKEN}"
        yield api


@pytest.fixture(scope="module")
def job(api, models):
    return finish(api, submit(api, fp8(models / "good")))


def test_files_answer_head_and_ranges(api, job):
    route = f"/jobs/{job['id']}/files/{WEIGHTS}"
    whole, head = api.get(route), api.head(route, headers={"Authorization": "Bearer reader"})
    content, tag, size = whole.content, whole.headers["etag"], len(whole.content)
    assert (head.status_code, head.content, head.headers["etag"]) == (200, b"", tag)
    assert (head.headers["content-length"], head.headers["accept-ranges"]) == (str(size), "bytes")
    parts = {"0-0": (0, 1), "7-": (7, size), "-9": (size - 9, size), f"5-{size * 2}": (5, size)}
    for asked, (start, stop) in (parts | {f"-{size * 2}": (0, size)}).items():
        reply = api.get(route, headers={"Range": f"bytes={asked}", "If-Range": tag})
        assert (reply.status_code, reply.content) == (206, content[start:stop])
        assert reply.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
    for asked in (f"{size}-", "-0"):
        reply = api.get(route, headers={"Range": f"bytes={asked}"})
        assert (problem(reply)[0], reply.headers["content-range"]) == (416, f"bytes */{size}")
    ignored = [{"Range": text} for text in ("bytes=9-2", "bytes=0-1,4-5", "lines=1-", "bytes=-")]
    for headers in [*ignored, {"Range": "bytes=1-", "If-Range": '"other"'}]:
        reply = api.get(route, headers=headers)
        assert (reply.status_code, reply.content) == (200, content)


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_download_that_was_cut_halfway_resumes(api, job, tmp_path, is_spoilt):
    files = {file["name"]: file for file in job["output"]["files"]}
    size, url, sizes = files[WEIGHTS]["size"], str(api.base_url), []

    def cut_the_weights(content):
        return content[: size // 2] if len(content) == size else content

    def note_size(content):
        sizes.append(len(content))
        return content

    with (
        through_proxy(url, always=cut_the_weights, retry_seconds=0) as client,
        pytest.raises(WeighbridgeError, match="cannot reach"),
    ):
        client.download(job["id"], tmp_path)
    [part] = tmp_path.glob(".*")
    assert part.stat().st_size == size // 2 and not (tmp_path / "config.json").exists()
    if is_spoilt:
        part.write_bytes(bytes(size // 2))
    with through_proxy(url, always=note_size) as client:
        client.download(job["id"], tmp_path)
    assert size - size // 2 in sizes and (size in sizes) == is_spoilt
    stored = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in tmp_path.iterdir()}
    assert stored == {name: file["sha256"] for name, file in files.items()}


def test_reports_come_as_markdown_and_html(api, job, page):
    markdown, html = (api.get(f"/jobs/{job['id']}/report.{suffix}") for suffix in ("md", "html"))
    assert markdown.headers["content-type"] == "text/markdown; charset=utf-8"
    assert markdown.text.startswith("## Weighbridge verdict: pass")
    page.set_extra_http_headers({"Authorization": api.headers["Authorization"]})
    page.goto(str(html.url))
    assert re.match("Passed", page.locator(".verdict").inner_text())
    assert page.evaluate("origin") == "null"
    assert problem(api.get("/jobs/unknown/report.md")) == (404, "job_not_found")


def test_a_plan_finds_a_taken_destination_and_names_the_field(api, job, models):
    for place in (job["output"]["uri"], job["output"]["uri"] + "/inner"):
        reply = api.post("/plans", json=fp8(models / "good", destination=place))
        assert problem(reply) == (422, "destination_not_empty")
        assert [error["field"] for error in reply.json()["errors"]] == ["destination"]
