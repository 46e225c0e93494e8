"""The embedded service as a process: its start, its faults and its end."""

import resource
import subprocess

from tests import servers
from tests.service.driving import (
    finish,
    fp8,
    freeze_unit_processes,
    problem,
    submit,
    wait_until_running,
)


def test_a_running_job_can_be_cancelled(models, tmp_path):
    with servers.service(tmp_path, {"WEIGHBRIDGE_ALLOW": str(models)}) as (process, api):
        frozen = freeze_unit_processes(process, 2)
        job_id = submit(api, fp8(models / "good"))
        wait_until_running(api, job_id)
        assert api.get(f"/jobs/{job_id}", params={"wait": 0.1}).json()["status"] == "running"
        assert problem(api.get(f"/jobs/{job_id}/report")) == (409, "job_not_ended")
        api.post(f"/jobs/{job_id}/cancel").raise_for_status()
        servers.wait_until(lambda: not all(p.is_running() for p in frozen), "the unit's end")
        for survivor in filter(lambda p: p.is_running(), frozen):
            survivor.resume()
        job = finish(api, job_id)
    assert (job["status"], job["output"]) == ("cancelled", None)


def test_a_job_outlives_a_restart(models, tmp_path):
    environment = {"WEIGHBRIDGE_ALLOW": str(models)}
    with servers.service(tmp_path, environment) as (process, api):
        frozen = freeze_unit_processes(process, 2)
        job_id = submit(api, fp8(models / "good"))
        wait_until_running(api, job_id)
    assert process.returncode == 0
    assert not any(p.is_running() for p in frozen)
    with servers.service(tmp_path, environment) as (_, api):
        assert finish(api, job_id)["status"] == "succeeded"


def test_the_defaults_allow_the_working_folder_and_one_server_in_it(models, tmp_path):
    with servers.service(tmp_path) as (_, api):
        assert problem(api.post("/jobs", json=fp8(models / "good"))) == (403, "not_allowed")
        assert api.post("/jobs", json=fp8("some-model")).status_code == 202
        command = [servers.find_program("weighbridge"), "serve", "--port", "0"]
        second = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert second.returncode == 2
    assert "data_folder_locked" in second.stderr


def test_readiness_follows_the_ledger_and_the_store(tmp_path):
    with servers.service(tmp_path, {"WEIGHBRIDGE_STORE": "store"}) as (process, api):
        limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))  # as on a full disk
        assert "the ledger cannot be used" in api.get("/readyz").json()["detail"]
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
        assert api.get("/readyz").json() == {"status": "ok"}
        (tmp_path / "store").rename(tmp_path / "moved")
        (tmp_path / "store").write_text("a file in the folder's place")
        assert problem(api.get("/readyz")) == (503, "not_ready")
        assert api.get("/healthz").is_success
