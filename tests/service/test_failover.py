"""The API and Celery workers as processes, through failovers, a full Redis and a scale-down."""

import signal
import subprocess
from contextlib import ExitStack

import pytest

from tests import servers
from tests.redis_pair import RedisPair
from tests.service.driving import (
    events,
    finish,
    fp8,
    freeze_unit_processes,
    problem,
    submit,
    wait_until_running,
)


class Cluster:
    def __init__(self, stack, folder, models):
        self.redis, self.source = RedisPair(stack, folder), models / "good"
        self.environment = {
            "WEIGHBRIDGE_REDIS_URL": f"{self.redis.url}?health_check_interval=30",
            "WEIGHBRIDGE_STORE": str(folder / "store"),
            "WEIGHBRIDGE_ALLOW": str(models),
            "WEIGHBRIDGE_DRAIN_SECONDS": "600",
        }
        _, self.api = stack.enter_context(servers.service(folder, self.environment))
        self.heartbeat = folder / "heartbeat"
        options = ["--queues", "cpu", "--heartbeat-file", self.heartbeat]
        self.worker = servers.Restartable(
            stack, lambda: servers.worker(folder, self.environment, *options)
        )

    def start_stuck_job(self):
        (frozen,) = freeze_unit_processes(self.worker.handle, 1)
        job_id = submit(self.api, fp8(self.source))
        wait_until_running(self.api, job_id)
        return job_id, frozen

    def wait_until_ready(self):
        servers.wait_until(lambda: self.api.get("/readyz").is_success, "the API")
        servers.wait_until(self.heartbeat.read_text, "the worker")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, models):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("failover"), models)


def test_the_api_and_a_busy_or_idle_worker_follow_a_failover(cluster):
    job_id, frozen = cluster.start_stuck_job()
    cluster.redis.fail_over()
    frozen.resume()
    assert finish(cluster.api, job_id)["status"] == "succeeded"
    assert len(events(cluster.api, job_id, "unit_started", "plan")) == 1
    cluster.redis.fail_over()
    cluster.wait_until_ready()
    assert finish(cluster.api, submit(cluster.api, fp8(cluster.source)))["status"] == "succeeded"


def test_a_job_that_a_failover_lost_is_listed_again_unasked(cluster):
    with cluster.redis.losing_writes():
        job = finish(cluster.api, submit(cluster.api, fp8(cluster.source)))
    servers.wait_until(lambda: job in cluster.api.get("/jobs").json().get("jobs", ()), "the job")


def test_nothing_is_ready_while_the_ledger_is_full(cluster):
    cluster.wait_until_ready()
    cluster.redis.primary.client.config_set("maxmemory", 1)
    try:
        assert problem(cluster.api.get("/readyz")) == (503, "not_ready")
        servers.wait_until(lambda: not cluster.heartbeat.read_text(), "the worker to say so")
    finally:
        cluster.redis.primary.client.config_set("maxmemory", 0)
    cluster.wait_until_ready()


def test_an_api_starts_on_a_full_ledger(cluster, tmp_path):
    cluster.redis.primary.client.config_set("maxmemory", 1)
    try:
        with servers.service(tmp_path, cluster.environment) as (_, api):
            assert api.get("/jobs").is_success
            assert problem(api.get("/readyz")) == (503, "not_ready")
    finally:
        cluster.redis.primary.client.config_set("maxmemory", 0)
    cluster.wait_until_ready()


def test_a_cancel_waits_for_no_other_job_and_a_terminated_worker_finishes_its_unit(cluster):
    api, worker = cluster.api, cluster.worker.handle
    cancelled, frozen = cluster.start_stuck_job()
    untaken = submit(api, fp8(cluster.source))
    worker.send_signal(signal.SIGTERM)
    servers.wait_until(lambda: api.get("/workers").json()["queues"][0]["slots"] == 0, "the drain")
    frozen.resume()
    assert worker.wait(60) == 0
    assert [event["type"] for event in events(api, cancelled)][1:] == [
        "unit_started",
        "unit_finished",
    ]
    assert api.post(f"/jobs/{untaken}/cancel").json()["started_at"] is None

    assert api.post(f"/jobs/{cancelled}/cancel").json()["status"] == "running"
    assert finish(api, cancelled)["status"] == "cancelled"  # No worker is left.


def test_a_unit_that_outlasts_the_drain_is_handed_back(cluster):
    cluster.environment["WEIGHBRIDGE_DRAIN_SECONDS"] = "0.5"
    cluster.worker.restart()
    job_id, _ = cluster.start_stuck_job()
    cluster.worker.handle.terminate()
    assert cluster.worker.handle.wait(60) == 0
    assert "handed back" in events(cluster.api, job_id)[-1]["message"]


def test_a_gpu_worker_without_a_gpu_says_so_and_is_never_ready(cluster, tmp_path):
    settings = [f"{name}={value}" for name, value in cluster.environment.items()]
    command = ["env", *settings, "CUDA_VISIBLE_DEVICES=", "TRITON_INTERPRET=0"]
    command += [servers.find_program("weighbridge"), "worker", "--queues", "gpu"]
    command += ["--heartbeat-file", tmp_path / "heartbeat"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "(no_gpu): this worker cannot serve the gpu queue" in done.stderr
