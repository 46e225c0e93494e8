"""What each release stored opens whole, and that release still reads what is stored today."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

import weighbridge
from tests import servers
from tests.models import ABOUT_THE_JOB
from tests.release.restore import RELEASES, restore_files, restore_redis, restore_sqlite
from tests.service.driving import finish, fp8, submit

HALF_DONE = ("converting", "checking", "publishing")
RELEASED_PROGRAM = """
import json, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in str(finder)]
readers, url, source, folder, store = sys.argv[1:]
sys.path.insert(0, readers)
import weighbridge
from weighbridge.request import JobRequest
from weighbridge_workers.records import JobRecord
assert weighbridge.__file__.startswith(readers)

with weighbridge.Client(url) as client:
    assert client.plan(source, "fp8").quantized_share > 0
    job = client.wait(client.submit(source, "fp8", validation={"tokens": 64}).id)
    assert job.status == "succeeded" and client.report(job.id).generation.kl_mean > 0
    assert list(client.events(job.id))[-1].type == "ended"
    assert all(client.report(each.id).verdict for each in client.jobs("succeeded"))
    client.download(job.id, folder)
JobRequest.model_validate(json.load(open(f"{folder}/weighbridge-manifest.json"))["request"])
for name in ("submitted", "ended"):
    JobRecord.model_validate(json.load(open(f"{store}/jobs/{job.id}/{name}.json"))["record"])
"""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def upgraded(request, release, tmp_path_factory):
    """Yields the store that the release left, and today's service on it."""
    root = tmp_path_factory.mktemp("golden")
    restore_files(release, root)
    store = root / request.param
    environment = {
        "WEIGHBRIDGE_STORE": str(store),
        "WEIGHBRIDGE_ALLOW": str(root),
        "WEIGHBRIDGE_RETENTION_DAYS": "100000",
    }
    with ExitStack() as stack:
        if request.param == "redis":
            url = stack.enter_context(servers.redis_server(root))
            restore_redis(store, url)
            environment["WEIGHBRIDGE_REDIS_URL"] = url
            stack.enter_context(servers.worker(root, environment))
        else:
            restore_sqlite(store)
            (root / "weighbridge-data").symlink_to(store)
        yield store, stack.enter_context(servers.service(root, environment))[1]


def shown_by_release(store):
    return json.loads((store / "shown.json").read_text())


def holds(whole, part):
    """Whether `whole` has all of `part`, at any depth."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_ended_jobs_open_whole(upgraded):
    store, api = upgraded
    shown = shown_by_release(store)
    for name in shown.keys() - HALF_DONE:
        job = shown[name]["job"]
        route = f"/jobs/{job['id']}"
        assert holds(api.get(route).json(), job), name
        assert holds(api.get(f"{route}/events").json()["events"], shown[name]["events"]), name
        assert holds(api.get("/jobs", params={"label": f"name={name}"}).json()["jobs"], [job])
        if job["verdict"]:
            stored = (store / "jobs" / job["id"] / "weighbridge-report.json").read_text()
            assert holds(api.get(f"{route}/report").json(), json.loads(stored)), name


@pytest.mark.parametrize("name", HALF_DONE)
def test_a_half_done_job_is_finished_with_the_same_weights(upgraded, name):
    store, api = upgraded
    shown = shown_by_release(store)
    job = finish(api, shown[name]["job"]["id"])
    assert job["status"] == "succeeded", job["error"]

    def hashes(job):
        files = job["output"]["files"]
        return {f["name"]: f["sha256"] for f in files if not f["name"].startswith(ABOUT_THE_JOB)}

    assert hashes(job) == hashes(shown["succeeded"]["job"])
    assert api.get(f"/jobs/{job['id']}/report").json()["generation"]["kl_mean"] > 0


def test_the_released_client_and_readers_take_what_is_served_and_stored(
    release, upgraded, tmp_path
):
    store, api = upgraded
    model = store.parent / "model"
    finish(api, submit(api, fp8(model, validation={"level": "weights"})))
    arguments = [release / "readers.zip", str(api.base_url), model, tmp_path / "copy", store]
    command = [sys.executable, "-P", "-c", RELEASED_PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def published(release, tmp_path):
    restore_files(release, tmp_path)
    return (
        tmp_path
        / "sqlite/results"
        / shown_by_release(tmp_path / "sqlite")["succeeded"]["job"]["id"]
    )


def save_report(folder, path):
    command = [servers.find_program("weighbridge"), "report", folder, path]
    return subprocess.run(command, capture_output=True, text=True)


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def test_a_published_result_opens_whole(published, tmp_path):
    assert save_report(published, tmp_path / "saved.json").returncode == 0
    saved, stored = tmp_path / "saved.json", published / "weighbridge-report.json"
    assert holds(json.loads(saved.read_text()), json.loads(stored.read_text()))
    report = weighbridge.validate(published, tmp_path / "model", validation={"level": "weights"})
    assert report.verdict == "pass"


def test_fields_of_a_later_release_are_passed_over(published, tmp_path):
    edit(published / "weighbridge-manifest.json", lambda m: m["request"]["target"].update(new=1))
    edit(published / "weighbridge-report.json", lambda report: report.update(new=1))
    assert save_report(published, tmp_path / "saved.md").returncode == 0


@pytest.mark.parametrize("name", ["weighbridge-manifest.json", "weighbridge-report.json"])
def test_a_newer_format_is_refused_by_name(published, tmp_path, name):
    edit(published / name, lambda document: document.update(schema_version=2, verdict=["new"]))
    done = save_report(published, tmp_path / "saved.md")
    assert done.returncode == 1
    assert "(newer_format)" in done.stderr
    assert "format version 2" in done.stderr
