"""What a pipeline leans on: keys, webhooks, events, metrics, limits and expiry."""

import base64
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from tests import servers
from tests.service.driving import (
    UNREACHABLE_GATES,
    events,
    finish,
    fp8,
    freeze_unit_processes,
    problem,
    submit,
)

SECRETS = [f"whsec_{base64.b64encode(bytes([n]) * 32).decode()}" for n in (1, 2)]
CALLS = defaultdict(list)


class Receiver(servers.QuietHandler):
    """`/hooks/500/204` answers 500 at first and then 204."""

    def do_POST(self):
        calls = CALLS[self.path]
        calls.append((self.body(), dict(self.headers)))
        status = self.path.partition("?")[0].split("/")[1 + len(calls)]
        self.answer(int(status), headers={"Location": "/hooks/200"})


@pytest.fixture(scope="module")
def receiver():
    with servers.http_server(Receiver) as url:
        yield url


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="module")
def api(home, models, receiver):
    environment = {
        "WEIGHBRIDGE_ALLOW": f"{models},{receiver}/hooks",
        "WEIGHBRIDGE_WEBHOOK_SECRETS": ",".join(SECRETS),
        "NO_PROXY": "127.0.0.1",
    }
    with servers.service(home, environment) as (_, api):
        yield api


def test_a_key_makes_one_job_however_often_it_is_sent(api, models):
    request, key = fp8(models / "good", labels={"a": "1", "b": "2"}), {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: api.post("/jobs", json=request, headers=key), range(8)))
    (job_id,) = {reply.json()["id"] for reply in replies}
    finish(api, job_id)
    respelt = request | {"labels": {"b": "2", "a": "1"}, "device": "auto"}
    again = api.post("/jobs", json=respelt, headers=key).json()
    assert (again["id"], again["status"]) == (job_id, "succeeded")
    changed = api.post("/jobs", json=request | {"device": "cpu"}, headers=key)
    assert problem(changed) == (422, "idempotency_key_reused")
    assert problem(api.post(f"/jobs/{job_id}/retry")) == (409, "job_succeeded")


def test_a_webhook_is_signed_and_tried_again(api, home, models, receiver):
    path = "/hooks/500/204?key=hunter2"
    job = finish(api, submit(api, fp8(models / "good", webhook={"url": receiver + path})))
    servers.wait_until(lambda: events(api, job["id"], "webhook_delivered"), "the second attempt")
    assert len(CALLS[path]) == 2
    assert len({headers["webhook-id"] for _, headers in CALLS[path]}) == 1
    for secret in SECRETS:
        event = Webhook(secret).verify(*CALLS[path][1])
    assert (event["type"], event["data"]["id"]) == ("job.succeeded", job["id"])
    assert api.get(event["data"]["report_url"]).json()["verdict"] == event["data"]["verdict"]
    manifest = Path(job["output"]["uri"], "weighbridge-manifest.json")
    written = manifest.read_text() + (home / "serve.log").read_text()
    assert "hunter2" not in written + json.dumps(events(api, job["id"]))


@pytest.mark.parametrize(("status", "sequel"), [(307, "trying again"), (410, "giving up")])
def test_a_redirect_is_not_followed_and_gone_is_final(api, models, receiver, status, sequel):
    webhook = {"url": f"{receiver}/hooks/{status}/204"}
    job_id = submit(api, fp8(models / "truncated", webhook=webhook))
    (failure,) = servers.wait_until(lambda: events(api, job_id, "webhook_failed"), "the call")
    assert f"answered {status}; {sequel}" in failure["message"]
    assert "/hooks/200" not in CALLS


def test_a_webhook_keeps_to_allowed_addresses(api, receiver):
    def refusal(url):
        return problem(api.post("/plans", json=fp8("weighbridge-data/x", webhook={"url": url})))

    for path in ("/hooksmith", "/hooks/../other", "/hooks/%2e%2e/other", ""):
        assert refusal(receiver + path) == (403, "not_allowed"), path
    with servers.http_server(Receiver) as other:
        assert refusal(f"{other}/hooks") == (403, "not_allowed")
    assert refusal(f"{receiver.replace('//', '//me:pw@')}/hooks") == (422, "invalid_request")


def test_events_logs_and_metrics_tell_the_same_story(api, home, models):
    def metrics():
        families = text_string_to_metric_families(api.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return defaultdict(float, {(s.name, *s.labels.values()): s.value for s in samples})

    before = metrics()
    job = finish(api, submit(api, fp8(models / "good", validation=UNREACHABLE_GATES)))
    after = metrics()
    for series in [
        ("weighbridge_jobs_total", "rejected", "fail"),
        ("weighbridge_stage_seconds_count", "convert"),
    ]:
        assert after[series] - before[series] == 1
    processed = [name for name in after if name[0] == "weighbridge_processed_bytes_total"]
    assert sum(after[name] - before[name] for name in processed) == job["progress"]["total_bytes"]
    assert after["weighbridge_worker_slots", "cpu"] == 2

    story = events(api, job["id"])
    assert [event["number"] for event in story] == list(range(1, len(story) + 1))
    assert (story[0]["type"], story[-1]["type"]) == ("submitted", "ended")
    page = api.get(f"/jobs/{job['id']}/events", params={"after": 2, "limit": 3}).json()
    assert page["events"] == story[2:5]
    lines = map(json.loads, (home / "serve.log").read_text().splitlines())
    logged = {line.get("stage") for line in lines if line.get("job_id") == job["id"]}
    assert logged == {event["stage"] for event in story}


def test_a_full_service_says_so_and_then_forgets_all_but_what_it_published(models, tmp_path):
    environment = {
        "WEIGHBRIDGE_ALLOW": str(models),
        "WEIGHBRIDGE_MAX_JOBS": "3",
        "WEIGHBRIDGE_RETENTION_DAYS": str(2 / 86_400),
    }
    good, key = fp8(models / "good"), {"Idempotency-Key": "first"}
    with servers.service(tmp_path, environment) as (process, api):
        frozen = freeze_unit_processes(process, 2)
        kept = api.post("/jobs", json=good, headers=key).json()["id"]
        submit(api, good | {"validation": UNREACHABLE_GATES})
        last = submit(api, fp8(models / "truncated"))
        refusal = api.post("/jobs", json=good)
        assert (problem(refusal), refusal.headers["retry-after"]) == ((429, "too_many_jobs"), "10")
        assert api.post("/jobs", json=good, headers=key).json()["id"] == kept
        assert api.get(f"/jobs/{last}").json()["waiting_for"]["code"] == "free_worker"
        fleet = api.get("/workers").json()
        assert fleet["queues"][0] == {"name": "cpu", "waiting": 1, "running": 2, "slots": 2}
        assert kept in [unit["job_id"] for unit in fleet["workers"][0]["running"]]
        for unit in frozen:
            unit.resume()
        servers.wait_until(lambda: api.get("/jobs").json()["jobs"] == [], "all to expire")
        assert problem(api.get(f"/jobs/{kept}")) == (404, "job_not_found")
    store = tmp_path / "weighbridge-data"
    assert list((store / "jobs").iterdir()) == []
    left = [path for path in (store / "results").rglob("*") if path.is_file()]
    assert {path.parent.name for path in left} == {kept}
    assert {"config.json", "model.safetensors"} <= {path.name for path in left}
