"""The HTTP contract, against the installed command in embedded mode."""

import codecs
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests import servers
from tests.service.driving import UNREACHABLE_GATES, events, finish, fp8, problem, submit
from weighbridge_service.api.app import openapi_yaml

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home, models):
    with servers.service(home, {"WEIGHBRIDGE_ALLOW": f"{models}, {home}"}) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    return server[1]


@pytest.fixture(scope="module")
def published(api, models):
    job = finish(api, submit(api, fp8(models / "good")))
    assert job["status"] == "succeeded", job["error"]
    return job


def test_the_openapi_file_is_current():
    stored = (Path(__file__).parents[3] / "openapi.yaml").read_text(encoding="utf-8")
    assert stored == openapi_yaml(), "run `make openapi`"


def test_a_job_publishes_to_the_store_and_serves_its_files(api, home, published):
    job_id, output = published["id"], published["output"]
    assert published["progress"]["done_bytes"] == published["progress"]["total_bytes"] > 0
    assert output["uri"] == str(home / "weighbridge-data" / "results" / job_id)
    assert "config.json" in [file["name"] for file in output["files"]]
    for file in output["files"]:
        reply = api.get(f"/jobs/{job_id}/files/{file['name']}")
        assert hashlib.sha256(reply.content).hexdigest() == file["sha256"]
        assert int(reply.headers["content-length"]) == file["size"]
    report = api.get(f"/jobs/{job_id}/report").json()
    assert (report["verdict"], report["level"]) == (published["verdict"], "weights")
    assert problem(api.post(f"/jobs/{job_id}/cancel")) == (409, "job_ended")


def test_only_files_as_published_are_served(api, models, home, tmp_path):
    destination = home / "tampered"
    job_id = finish(api, submit(api, fp8(models / "good", destination="tampered")))["id"]
    (destination / "later.txt").write_text("not the job's")
    for name in ("later.txt", "%2E%2E/serve.log"):
        assert problem(api.get(f"/jobs/{job_id}/files/{name}")) == (404, "not_published")
    config = destination / "config.json"
    moved = config.rename(tmp_path / "config.json")
    assert problem(api.get(f"/jobs/{job_id}/files/config.json")) == (410, "file_gone")
    config.symlink_to(moved)
    assert problem(api.get(f"/jobs/{job_id}/files/config.json")) == (403, "not_allowed")


def test_a_rejected_job_has_a_report_and_no_files(api, models):
    job = finish(api, submit(api, fp8(models / "good", validation=UNREACHABLE_GATES)))
    assert (job["status"], job["verdict"], job["output"]) == ("rejected", "fail", None)
    assert api.get(f"/jobs/{job['id']}/report").json()["findings"][0]["severity"] == "fail"
    assert problem(api.get(f"/jobs/{job['id']}/files/config.json")) == (404, "not_published")


def test_bad_input_fails_at_the_first_attempt_and_frees_its_destination(api, models):
    job = finish(api, submit(api, fp8(models / "truncated", destination="reused")))
    assert job["status"] == "failed"
    assert "model.safetensors" in job["error"]["message"]
    assert len(events(api, job["id"], "unit_started", "plan")) == 1
    assert problem(api.get(f"/jobs/{job['id']}/report")) == (404, "no_report")
    again = finish(api, submit(api, fp8(models / "good", destination="reused")))
    assert again["status"] == "succeeded"


def test_a_plan_foretells_the_weight_files(api, models, published):
    plan = api.post("/plans", json=fp8(models / "good")).raise_for_status().json()
    written = [f for f in published["output"]["files"] if f["name"].endswith(".safetensors")]
    assert plan["files"] == [{"name": f["name"], "size": f["size"]} for f in written]
    assert problem(api.post("/plans", json=fp8(models / "truncated")))[0] == 422


def test_a_pattern_that_backtracks_for_ever_is_refused_and_holds_up_nobody(api, models):
    endless = r"re:(\w|\w|.|.)*\d\d\d"
    request = fp8(models / "good", target={"format": "fp8", "skip": ["re:.*o_proj", endless]})
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(api.post, "/plans", json=request)
        job = finish(api, submit(api, request))
    assert problem(planning.result()) == (422, "invalid_request")
    assert job["error"]["message"] == planning.result().json()["detail"]
    assert f"{endless!r} was still being matched" in job["error"]["message"]


def test_the_api_process_loads_neither_torch_nor_transformers(server, models, published):
    process, api = server
    api.post("/plans", json=fp8(models / "good")).raise_for_status()
    api.get(f"/jobs/{published['id']}/report").raise_for_status()
    libraries = " ".join(region.path for region in psutil.Process(process.pid).memory_maps())
    assert "pydantic_core" in libraries
    assert "/torch/" not in libraries
    assert "/tokenizers/" not in libraries


def test_listing_pages_through_a_label(api, models):
    request = fp8(models / "truncated", labels={"batch": "a=b"})
    ids = [finish(api, submit(api, request))["id"] for _ in range(3)]
    query = {"label": "batch=a=b", "status": "failed", "limit": 2}
    first = api.get("/jobs", params=query).json()
    last = api.get("/jobs", params=query | {"cursor": first["next_cursor"]}).json()
    assert [job["id"] for job in first["jobs"] + last["jobs"]] == ids[::-1]
    assert last["next_cursor"] is None
    assert api.get("/jobs", params=query | {"status": "running"}).json()["jobs"] == []


def test_a_body_may_have_a_byte_order_mark_and_crlf(api, models):
    text = json.dumps(fp8(models / "good"), indent=1).replace("\n", "\r\n")
    reply = api.post("/jobs", content=codecs.BOM_UTF8 + text.encode(), headers=JSON)
    assert reply.status_code == 202
    assert api.get(reply.headers["location"], params={"wait": 60}).json()["status"] == "succeeded"


def test_a_misspelt_field_gets_a_suggestion(api):
    reply = api.post("/jobs", json=fp8("model", destinaton="out"))
    assert problem(reply) == (422, "invalid_request")
    assert "did you mean 'destination'" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (b"{", JSON, (400, "invalid_json")),
        (b'"\xff"', JSON, (400, "invalid_json")),
        (b"[" * 500_000, JSON, (400, "invalid_json")),
        (b"", JSON, (422, "invalid_request")),
        (b"[]", JSON, (422, "invalid_request")),
        (rb'{"source": "\ud800", "target": {"format": "fp8"}}', JSON, (422, "invalid_request")),
        (b"{}", {"Content-Type": "text/plain"}, (415, "unsupported_media_type")),
        (b" " * (2**20 + 1), JSON, (413, "body_too_large")),
        ([b" " * 2**19] * 3, JSON, (413, "body_too_large")),
    ],
    ids=["cut", "bytes", "deep", "empty", "list", "surrogate", "text", "large", "chunked"],
)
def test_a_bad_body_is_a_problem(api, body, headers, expected):
    assert problem(api.post("/jobs", content=body, headers=headers)) == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("GET /jobs/unknown", (404, "job_not_found")),
        ("GET /jobs/unknown/report", (404, "job_not_found")),
        ("POST /jobs/unknown/cancel", (404, "job_not_found")),
        ("GET /jobs/unknown?wait=nan", (422, "invalid_request")),
        ("GET /jobs?status=done", (422, "invalid_request")),
        ("GET /jobs?label=team", (422, "invalid_request")),
        ("GET /nowhere", (404, "not_found")),
        ("DELETE /jobs", (405, "method_not_allowed")),
    ],
)
def test_a_bad_call_is_a_problem(api, call, expected):
    assert problem(api.request(*call.split())) == expected


@pytest.mark.parametrize("route", ["/jobs", "/plans"])
@pytest.mark.parametrize(
    "fields",
    [
        {"source": "../elsewhere"},
        {"source": "hf://org/model"},
        {"reference": "s3://models/other"},
        {"validation": {"text_uri": "weighbridge-data/ledger/ledger.sqlite"}},
        {"destination": "weighbridge-data"},
        {"destination": "weighbridge-data/results"},
        {"destination": "weighbridge-data/results/../jobs/new"},
        {"destination": "weighbridge-data/ledger/ledger.sqlite-journal"},
    ],
    ids=str,
)
def test_requests_keep_to_allowed_places(api, models, route, fields):
    assert problem(api.post(route, json=fp8(models / "good") | fields)) == (403, "not_allowed")
