"""uvicorn, Redis, Celery workers and SeaweedFS together."""

import hashlib
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import httpx
import pytest
import redis

from tests import servers
from tests.service.driving import (
    events,
    finish,
    fp8,
    freeze_unit_processes,
    problem,
    submit,
    wait_until_running,
)
from weighbridge_workers.stores.redis import RedisStore
from weighbridge_workers.transitions import LEASE_SECONDS

STORE = "cluster-store"


@pytest.fixture(scope="module")
def environment(redis_url, s3, models):
    return {
        "WEIGHBRIDGE_REDIS_URL": redis_url,
        "WEIGHBRIDGE_STORE": f"s3://{servers.BUCKET}/{STORE}",
        "WEIGHBRIDGE_ALLOW": f"hf://,{models}",
    }


@pytest.fixture(scope="module")
def api(environment, tmp_path_factory):
    with servers.service(tmp_path_factory.mktemp("api"), environment) as (_, api):
        yield api


@pytest.fixture
def worker(environment, tmp_path):
    with servers.worker(tmp_path, environment) as process:
        yield process


def start_stuck_job(api, worker, models):
    (frozen,) = freeze_unit_processes(worker, 1)
    job_id = submit(api, fp8(models / "good"))
    wait_until_running(api, job_id)
    return job_id, frozen


def worker_logs(folder):
    return "".join(log.read_text() for log in folder.glob("worker-*.log"))


@pytest.mark.timeout(900)
def test_a_real_model_goes_from_the_hub_to_s3(api, worker, s3):
    # Short generations save time and do not change the figures, which come from the scored text.
    request = fp8("hf://HuggingFaceTB/SmolLM2-135M-Instruct", validation={"max_new_tokens": 4})
    job = finish(api, submit(api, request), seconds=840)
    assert (job["status"], job["verdict"]) == ("succeeded", "pass"), job["error"]

    generation = api.get(f"/jobs/{job['id']}/report").json()["generation"]
    assert 0.01 < generation["kl_mean"] < 0.04
    assert generation["top1_agreement"] > 0.85
    assert "Hi, who" in [sample["prompt"] for sample in generation["samples"]]

    prefix = f"{STORE}/results/{job['id']}"
    assert job["output"]["uri"] == f"s3://{servers.BUCKET}/{prefix}"
    weights = max(job["output"]["files"], key=lambda file: file["size"])
    assert 160e6 < weights["size"] < 170e6
    stored = s3.get_object(Bucket=servers.BUCKET, Key=f"{prefix}/{weights['name']}")["Body"].read()
    assert hashlib.sha256(stored).hexdigest() == weights["sha256"]
    assert api.get(f"/jobs/{job['id']}/files/{weights['name']}").content == stored


def wait_for_heartbeat(redis_url, job_id):
    """A job runs before its process has the order. To kill an idle process costs no attempt."""
    with closing(RedisStore(redis_url)) as store:

        def is_renewed():
            unit = store.get(job_id).units[0]
            return unit.due > unit.since + LEASE_SECONDS + 0.1

        servers.wait_until(is_renewed, "the unit's first heartbeat")


def test_a_killed_unit_is_retried_and_bad_input_is_not(api, worker, models, redis_url):
    killed, frozen = start_stuck_job(api, worker, models)
    wait_for_heartbeat(redis_url, killed)
    frozen.kill()
    assert finish(api, killed)["status"] == "succeeded"
    bad = submit(api, fp8(models / "truncated"))
    assert finish(api, bad)["status"] == "failed"
    assert [len(events(api, job, "unit_started", "plan")) for job in (killed, bad)] == [2, 1]


def test_a_mix_that_is_killed_as_it_rounds_ends_with_the_same_bytes(api, worker, models):
    request = {
        "source": str(models / "runnable"),
        "target": {"format": "mixed", "low": "int4", "rounding": "compensated", "max_kl": 1e-4},
        "calibration": {"tokens": 1024},
        "validation": {"tokens": 256, "prompts": []},
    }
    killed = submit(api, request)
    servers.wait_until(
        lambda: events(api, killed, "unit_finished", "round"), "a unit of rounding", 120
    )
    (process,) = freeze_unit_processes(worker, 1)
    servers.wait_until(lambda: api.get("/workers").json()["workers"][0]["running"], "the next unit")
    process.kill()
    jobs = [finish(api, job_id) for job_id in (killed, submit(api, request))]
    assert [job["status"] for job in jobs] == ["succeeded"] * 2, [job["error"] for job in jobs]
    first, second = ([f for f in job["output"]["files"] if "model" in f["name"]] for job in jobs)
    assert first == second
    assert api.get(f"/jobs/{killed}/report").json()["mix"]["trials"]


def test_losing_redis_loses_no_finished_job(api, worker, models, redis_url):
    key = {"Idempotency-Key": "before the loss"}
    finished = finish(api, api.post("/jobs", json=fp8(models / "good"), headers=key).json()["id"])
    story = events(api, finished["id"])
    unfinished, _ = start_stuck_job(api, worker, models)
    with redis.Redis.from_url(redis_url) as client:
        client.flushdb()
    servers.wait_until(lambda: finished in api.get("/jobs").json()["jobs"], "the listing to return")
    assert events(api, finished["id"]) == story
    assert api.post("/jobs", json=fp8(models / "good"), headers=key).json() == finished
    assert finish(api, unfinished)["error"]["code"] == "ledger_lost"
    retry = api.post(f"/jobs/{unfinished}/retry").json()
    assert finish(api, retry["id"])["status"] == "succeeded"

    for file in api.get(f"/jobs/{finished['id']}/downloads").json()["files"]:
        assert "X-Amz-Signature" in file["url"]
        content = httpx.get(file["url"], trust_env=False).content
        assert hashlib.sha256(content).hexdigest() == file["sha256"]


def test_cancel_reaches_the_worker(api, worker, models):
    job_id, frozen = start_stuck_job(api, worker, models)
    api.post(f"/jobs/{job_id}/cancel").raise_for_status()
    assert finish(api, job_id)["status"] == "cancelled"
    assert not frozen.is_running()


def test_a_terminated_worker_hands_its_unit_over(api, worker, models, environment, tmp_path):
    job_id, frozen = start_stuck_job(api, worker, models)
    worker.terminate()
    assert worker.wait(60) == 0
    assert not frozen.is_running()
    with servers.worker(tmp_path, environment, "--queues", "cpu", "--concurrency", "2"):
        assert finish(api, job_id)["status"] == "succeeded"
    assert "attempt 2" not in worker_logs(tmp_path)


def test_the_api_and_a_worker_ride_out_a_redis_restart(environment, models, tmp_path):
    with ExitStack() as services:
        with servers.redis_server(tmp_path) as url:
            environment = environment | {"WEIGHBRIDGE_REDIS_URL": url}
            _, api = services.enter_context(servers.service(tmp_path, environment))
            worker = services.enter_context(servers.worker(tmp_path, environment))
            job_id, frozen = start_stuck_job(api, worker, models)
        assert problem(api.get("/readyz")) == (503, "not_ready")
        assert problem(api.get(f"/jobs/{job_id}")) == (503, "ledger_unavailable")
        frozen.resume()
        with servers.redis_server(tmp_path, urlsplit(url).port):
            assert finish(api, job_id)["status"] == "succeeded"
            services.close()
    assert "attempt 2" not in worker_logs(tmp_path)
