"""`weighbridge.Client`, against a real service and through a proxy that misbehaves."""

import json
from functools import partial
from pathlib import Path

import pytest

import weighbridge.client
from tests.client.proxy import through_proxy
from weighbridge import WeighbridgeError


def cut_short(content):
    return content[:10]


def code_of(call, *arguments):
    with pytest.raises(WeighbridgeError) as caught:
        call(*arguments)
    return caught.value.code


def test_a_newer_services_request_fields_are_left_out_but_never_sent(url, client, passed):
    def from_a_newer_version(content):
        job = json.loads(content)
        for section in (job, job["request"], job["request"]["target"]):
            section["new"] = {"a": 1}
        return json.dumps(job).encode()

    with through_proxy(url, from_a_newer_version) as older:
        assert older.job(passed.id) == passed
    assert code_of(client.submit, "tiny", {"format": "fp8", "new": 1}) == "invalid_request"


def test_a_submission_whose_replies_are_lost_makes_one_job(url, client):
    labels = {"case": "lost"}
    with through_proxy(url, cut_short, 502) as unlucky:
        job = unlucky.submit(Path("tiny"), {"format": "nvfp4"}, labels=labels)
    assert [found.id for found in client.jobs(labels=labels)] == [job.id]
    assert client.wait(job.id).status == "succeeded"


def test_waiting_goes_on_while_the_api_restarts(url, passed):
    def still_running(content):
        return json.dumps(json.loads(content) | {"status": "running", "finished_at": None}).encode()

    # A stopping server answers early, or with a bare 500, or not at all; then its proxy answers.
    with through_proxy(url, still_running, 500, cut_short, 503) as waiting:
        assert waiting.wait(passed.id) == passed


def test_a_job_is_read_in_typed_pages(client, passed, rejected, monkeypatch):
    jobs, events = [job.id for job in client.jobs()], list(client.events(passed.id))
    monkeypatch.setattr(weighbridge.client, "JOBS_PER_PAGE", 1)
    monkeypatch.setattr(weighbridge.client, "EVENTS_PER_PAGE", 3)
    assert [job.id for job in client.jobs()] == jobs
    assert {passed.id, rejected.id} <= set(jobs)
    assert list(client.events(passed.id)) == events
    assert (events[0].type, events[-1].type) == ("submitted", "ended")
    assert client.plan("tiny", "fp8").output_bytes == client.report(passed.id).output_bytes


def test_waiting_can_time_out_and_the_job_goes_on(held):
    client, release = held
    job = client.submit("tiny", "fp8")
    with pytest.raises(TimeoutError, match=job.id):
        client.wait(job.id, timeout=0.3)
    release()
    assert client.wait(job.id).verdict == "pass"


def test_a_broken_download_is_made_again_and_the_config_comes_last(url, passed, tmp_path):
    with through_proxy(url, None, cut_short) as unlucky:
        paths = unlucky.download(passed.id, tmp_path)
    published = {path.name: path.read_bytes() for path in Path(passed.output.uri).iterdir()}
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == published
    assert paths[-1].name == "config.json"


def test_a_download_keeps_no_damaged_file(url, passed, tmp_path):
    with through_proxy(url, None, lambda content: content[::-1]) as unlucky:
        assert code_of(unlucky.download, passed.id, tmp_path) == "damaged_in_storage"
    assert list(tmp_path.iterdir()) == []


def test_a_download_stays_in_its_folder_and_overwrites_nothing(url, client, passed, tmp_path):
    with through_proxy(url, lambda job: job.replace(b'"config.json"', b'"../fig.json"')) as lied_to:
        assert code_of(lied_to.download, passed.id, tmp_path / "out") == "unexpected_reply"
    (tmp_path / "config.json").write_text("mine")
    assert code_of(client.download, passed.id, tmp_path) == "destination_not_empty"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_download_spares_a_file_that_appears_meanwhile(client, passed, tmp_path):
    def add_config(done, total):
        (tmp_path / "config.json").write_text("mine")

    download = partial(client.download, on_progress=add_config)
    assert code_of(download, passed.id, tmp_path) == "destination_not_empty"
    assert (tmp_path / "config.json").read_text() == "mine"


def test_errors_carry_the_services_code(url, client, passed, rejected, tmp_path):
    assert code_of(client.job, "abc") == code_of(client.job, "../workers") == "job_not_found"
    assert code_of(client.plan, "nowhere", "fp8") == "not_found"
    assert code_of(client.retry, passed.id) == "job_succeeded"
    assert code_of(client.download, rejected.id, tmp_path) == "not_published"
    with through_proxy(url, 404, lambda content: b" " * len(content)) as misdirected:
        assert {code_of(misdirected.job, passed.id) for _ in range(2)} == {"unexpected_reply"}
