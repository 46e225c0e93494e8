"""What a proxy, a load balancer, the kubelet and Prometheus need of the API."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

import weighbridge
from tests import servers
from tests.service.driving import finish, fp8, freeze_unit_processes, problem, submit
from weighbridge.contract.errors import StorageError, TransientError
from weighbridge_service import readiness
from weighbridge_service.api.interruptions import ShutdownReplies
from weighbridge_service.api.server import listen

PREFIX = "/team/weighbridge"


@pytest.fixture(scope="module")
def api(models, tmp_path_factory):
    environment = {
        "WEIGHBRIDGE_ALLOW": str(models),
        "WEIGHBRIDGE_PUBLIC_URL": f"https://ml.example{PREFIX}/",
    }
    with servers.service(tmp_path_factory.mktemp("proxied"), environment) as (_, api):
        yield api


def series(api):
    lines = api.get("/metrics").text.splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))


def test_counters_are_there_before_they_first_count(api, models):
    before = series(api)
    assert before['weighbridge_unit_failures_total{code="worker_lost"}'] == "0.0"
    for source in ("good", "absent"):
        finish(api, submit(api, fp8(models / source)))
    after = series(api)
    assert after.keys() == before.keys()
    assert after['weighbridge_jobs_total{status="failed",verdict="none"}'] == "1.0"


@pytest.mark.parametrize("kept", ["", PREFIX], ids=["stripped", "passed on"])
def test_every_link_keeps_the_path_prefix(api, models, kept):
    accepted = api.post(f"{kept}/jobs", json=fp8(models / "good"))
    location = accepted.headers["location"]
    assert location == f"{PREFIX}/jobs/{finish(api, accepted.json()['id'])['id']}"
    link = api.get(f"{location}/downloads").json()["files"][0]["url"]
    assert link.startswith(f"{location}/files/")
    assert api.get(kept + link).is_success
    assert api.get(f"{kept}/jobs/?limit=1").headers["location"] == f"{PREFIX}/jobs?limit=1"
    assert api.get(f"{kept}/openapi.json").json()["servers"] == [{"url": PREFIX}]
    for path in ("/", "/docs", "/static/main.js", "/readyz"):
        assert api.get(kept + path).status_code == 200, path
    assert api.get(PREFIX).headers["location"] == f"{PREFIX}/"


def test_callers_carry_on_through_a_restart_of_the_api(models, tmp_path):
    environment, (port,) = {"WEIGHBRIDGE_ALLOW": str(models)}, servers.free_ports(1)
    with ThreadPoolExecutor(2) as pool, weighbridge.Client(f"http://127.0.0.1:{port}") as client:
        with servers.service(tmp_path, environment, port) as (process, api):
            freeze_unit_processes(process, 2)
            job_id = client.submit(models / "good", "fp8").id
            waiting = pool.submit(client.wait, job_id)
            with socket.create_connection(("127.0.0.1", port)) as plain:
                plain.sendall(f"GET /jobs/{job_id}?wait=300 HTTP/1.0\r\n\r\n".encode())
                api.get(f"/jobs/{job_id}", params={"wait": 0.2})
                process.terminate()
                reply = plain.makefile().read()
        assert reply.startswith("HTTP/1.1 200") and '"finished_at":null' in reply
        with servers.service(tmp_path, environment, port):
            assert waiting.result().status == "succeeded"


def test_a_call_that_is_cut_off_at_shutdown_gets_a_problem_document():
    async def cut_off(*_):
        asyncio.current_task().cancel()
        await asyncio.sleep(600)

    async def call():
        transport = httpx.ASGITransport(ShutdownReplies(cut_off))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.post("/plans")

    assert problem(asyncio.run(call())) == (503, "not_ready")


def test_a_store_that_refuses_makes_the_api_unready_and_one_that_is_slow_does_not(monkeypatch):
    def probe_with(behaviour):
        monkeypatch.setattr(readiness, "open_folder", lambda _: SimpleNamespace(probe=behaviour))
        probe.check()

    def refuse():
        raise StorageError("access_denied", "no writes")

    def throttle():
        raise TransientError("storage_unavailable", "slow down")

    probe, answers = readiness.ResultStoreProbe("s3://store"), threading.Event()
    probe_with(throttle)
    with pytest.raises(StorageError, match="no writes"):
        probe_with(refuse)
    probe_with(lambda: None)
    probe = readiness.ResultStoreProbe("s3://store", wait_seconds=0.01)
    probe_with(answers.wait)
    answers.set()


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_every_address_means_both_families_where_there_are_two(monkeypatch, has_ipv6):
    asked = {}
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    monkeypatch.setattr(socket, "create_server", lambda _, **o: asked.update(o) or socket.socket())
    listen("", 8000).close()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    assert asked == {"family": family, "dualstack_ipv6": has_ipv6}
