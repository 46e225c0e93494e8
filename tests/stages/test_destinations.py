"""A job touches only what jobs wrote, stays inside its destination, and frees it when it ends."""

import json
import os
import resource
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import weighbridge
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import StorageError, WeighbridgeError
from weighbridge.stages.destination import Destination
from weighbridge.stages.protocol import ENDED_NAME
from weighbridge.storage import local
from weighbridge.storage.locations import open_folder

UNCHECKED = {"level": "none"}
PT = {"format": "torch", "container": "pt"}


@pytest.fixture
def start(llama, tmp_path):
    """Makes a job that can be retried, of a source with a model card and a side folder."""
    (llama / "README.md").write_text("the source's card")
    (llama / "1_Pooling").mkdir()
    (llama / "1_Pooling/config.json").write_text("{}")

    def make(destination, target=None, validation=UNCHECKED):
        job = SteppedJob(tmp_path, llama, destination, target, validation=validation)
        job.context = job.context.model_copy(update={"receipts": str(job.workspace / "shards")})
        return job

    return make


def contents(location, subfolder=""):
    folder = open_folder(str(location))
    listing = folder.list(subfolder)
    found = {entry.name: folder.open(entry).read_all() for entry in listing.files}
    for name in listing.folders:
        found |= contents(location, name)
    return found


def assert_publishes_alone(job):
    output = job.finish().output
    assert sorted(contents(output.uri)) == [file.name for file in output.files]


def refusal(action, *arguments):
    with pytest.raises(WeighbridgeError) as raised:
        action(*arguments)
    return raised.value


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("README.md", None),
        ("1_Pooling/config.json", None),
        ("model.safetensors", None),
        ("config.json", None),
        ("weighbridge-manifest.json", None),
        ("model.pt", PT),
    ],
)
def test_a_file_that_someone_adds_is_neither_replaced_nor_deleted(start, location, name, target):
    job = start(location, target).run_until("store")
    open_folder(location).put(name, b"mine")
    error = refusal(job.finish)
    assert (error.code, name in error.message) == ("destination_not_empty", True)
    job.unit("abandon")
    assert contents(location) == {name: b"mine"}


def test_a_file_that_someone_replaces_is_theirs(start, location):
    job = start(location).run_until("publish")
    folder = open_folder(location)
    theirs = bytes(folder.file("model.safetensors").size)
    folder.put("model.safetensors", theirs)
    job.unit("abandon")
    assert contents(location) == {"model.safetensors": theirs}


def test_a_retry_goes_on_once_the_file_has_been_moved(start, tmp_path):
    failed = start(tmp_path / "out").run_until("publish")
    (tmp_path / "out/README.md").write_text("mine")
    refusal(failed.finish)
    refused = failed.fail().retry()
    assert "README.md" in refusal(refused.finish).message
    (tmp_path / "out/README.md").unlink()
    retry = refused.fail().retry()
    assert_publishes_alone(retry)
    assert retry.results["convert"][0]["reused"]


def test_a_copy_of_what_the_job_would_write_is_no_obstacle(start, llama, tmp_path):
    job = start(tmp_path / "out").run_until("publish")
    shutil.copy(llama / "README.md", tmp_path / "out/README.source.md")
    assert_publishes_alone(job)


def test_a_file_with_a_planned_name_outlasts_a_rejected_job(start, tmp_path):
    output = tmp_path / "out"
    rejected = start(output, validation={"level": "weights", "gates": {"min_sqnr_db": 99}})
    assert rejected.finish().status == "rejected"
    (output / "README.md").write_text("mine")
    assert "README.md" in refusal(start(output).finish).message
    Destination(rejected.context).expire()
    assert contents(output) == {"README.md": b"mine"}


@pytest.mark.parametrize("inner", ["1_Pooling", "a/b"])
def test_nested_destinations_are_refused(start, location, inner):
    outer = start(location).run_until("convert")
    for code in ("destination_busy", "destination_not_empty"):
        before, job = contents(location), start(f"{location}/{inner}")
        error = refusal(job.finish)
        job.unit("abandon")
        assert (error.code, "lies inside" in error.message) == (code, True)
        assert contents(location) == before
        outer.finish()


def test_a_destination_around_another_or_behind_a_link_is_refused_too(start, tmp_path):
    start(tmp_path / "out/inner").run_until("convert")
    assert refusal(start(tmp_path / "out").finish).code == "destination_not_empty"
    (tmp_path / "link").symlink_to(tmp_path / "out/inner/.weighbridge")
    assert refusal(start(tmp_path / "link/deeper").finish).code == "destination_busy"


def test_a_store_may_lie_in_a_folder_with_our_private_name(start, tmp_path):
    assert_publishes_alone(start(tmp_path / ".weighbridge/results/out"))


@pytest.mark.parametrize("target", [None, PT], ids=["safetensors", "staged"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_nothing_is_published_whose_weights_are_gone_or_a_stranger_s(
    start, location, target, is_replaced
):
    job = start(location, target).run_until("publish")
    folder = open_folder(location)
    [(stored, content)] = [
        (name, content)
        for name, content in contents(location).items()
        if name.endswith((".safetensors", ".staged"))
    ]
    name = "model.pt" if target else stored
    folder.delete(stored)
    if is_replaced:
        folder.put(name, bytes(len(content)))
    error = refusal(job.finish)
    assert (error.code, name in error.message) == ("file_changed", True)
    job.unit("abandon")
    assert contents(location) == ({name: bytes(len(content))} if is_replaced else {})


def test_weights_without_a_mark_are_published_if_they_are_the_job_s_bytes(start, location):
    job = start(location).run_until("publish")
    open_folder(location).put("model.safetensors", contents(location)["model.safetensors"])
    assert_publishes_alone(job)


@pytest.mark.parametrize("place", ["s3://b/a//c", "s3://b/a/./c", "s3://b//a"])
def test_a_destination_that_stores_read_differently_is_refused(llama, place):
    error = refusal(weighbridge.convert, llama, "fp8", place)
    assert (error.code, "destination" in error.message) == ("invalid_request", True)


@pytest.mark.parametrize(("name", "stage"), [(".weighbridge", None), ("1_Pooling", "publish")])
def test_a_link_leads_no_write_out_of_the_destination(start, tmp_path, name, stage):
    output, outside = tmp_path / "out", tmp_path / "outside"
    job = start(output).run_until(stage) if stage else start(output)
    output.mkdir(exist_ok=True)
    outside.mkdir()
    (output / name).symlink_to(outside)
    changed = outside.stat().st_mtime_ns
    assert refusal(job.finish).code == "not_allowed"
    job.unit("abandon")
    assert outside.stat().st_mtime_ns == changed


def test_a_destination_that_becomes_a_link_is_checked_again(start, llama, tmp_path):
    job = start(tmp_path / "allowed/out")
    job.context = job.context.model_copy(update={"allow": (str(llama), str(tmp_path / "allowed"))})
    job.run_until("convert")
    (tmp_path / "allowed/out").rename(tmp_path / "outside")
    (tmp_path / "allowed/out").symlink_to(tmp_path / "outside")
    assert refusal(job.finish).code == "not_allowed"


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_leaves_no_draft_among_the_files(start, tmp_path, monkeypatch):
    def killed_at(number, job):
        """Returns whether the job had that many small files to write."""
        syncs = iter(range(number))

        def sync(descriptor):
            if next(syncs, None) is None:
                patch.setattr(Path, "unlink", lambda *_, **__: None)  # The dead do not tidy up.
                raise Killed

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            try:
                job.finish()
            except Killed:
                return True
        return False

    for number in range(100):
        job = start(output := tmp_path / f"out-{number}")
        if not killed_at(number, job):
            break
        assert not [*output.glob(".*.part"), *output.glob("1_Pooling/.*")]
        assert_publishes_alone(job)
    assert 8 < number < 99


def test_of_racing_jobs_one_wins_and_the_others_find_the_destination_busy(start, tmp_path):
    def plan(job):
        try:
            job.run_until("convert")
        except WeighbridgeError as error:
            job.unit("abandon")
            return error.code
        return "won"

    for number in range(10):
        jobs = [start(tmp_path / f"out-{number}") for _ in range(3)]
        with ThreadPoolExecutor(3) as pool:
            ends = list(pool.map(plan, jobs))
        assert Counter(ends) == {"won": 1, "destination_busy": 2}
        assert_publishes_alone(jobs[ends.index("won")])


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("is_retried", [False, True])
def test_a_job_that_fails_on_a_full_disk_frees_its_destination(start, tmp_path, is_retried):
    failed = start(tmp_path / "out").run_until("publish")
    with full_disk():
        code = refusal(failed.finish).code
        failed.fail()
    assert code == "no_space"
    after = failed.retry() if is_retried else start(tmp_path / "out")
    assert_publishes_alone(after)
    assert after.results["convert"][0].get("reused", False) == is_retried


def as_the_first_release_wrote_it(output):
    path = output / ".weighbridge/claim-1.json"
    claim = json.loads(path.read_text())
    for other in (output / ".weighbridge").iterdir():
        other.unlink()
    known = ("job_id", "owner", "files", "seal", "ended", "receipts")
    path.write_text(json.dumps({name: claim[name] for name in known}))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_job_that_could_not_free_its_destination_holds_it_no_longer_than_its_end(
    start, tmp_path, is_old
):
    ended = start(output := tmp_path / "out").run_until("publish")
    if is_old:
        as_the_first_release_wrote_it(output)
    assert refusal(start(output).finish).code == "destination_busy"
    (ended.workspace / ENDED_NAME).write_text("{}")
    assert_publishes_alone(start(output, PT))


def test_nor_does_a_call_of_the_library(llama, tmp_path, monkeypatch):
    def refuse(*_):
        raise StorageError("access_denied", "the folder is read-only")

    with monkeypatch.context() as patch:
        patch.setattr(local.LocalFolder, "commit", refuse)
        patch.setattr(Destination, "abandon", refuse)
        refusal(weighbridge.convert, llama, "fp8", tmp_path / "out")
    output = weighbridge.convert(llama, "fp8", tmp_path / "out", validation=UNCHECKED).output
    assert sorted(contents(output.uri)) == [file.name for file in output.files]


def test_a_failure_after_the_last_write_leaves_the_job_succeeded(llama, tmp_path, monkeypatch):
    def fail_once(_):
        monkeypatch.undo()
        raise RuntimeError("after the config")

    monkeypatch.setattr(Destination, "release", fail_once)
    output = weighbridge.convert(llama, "fp8", tmp_path / "out", validation=UNCHECKED).output
    assert sorted(contents(output.uri)) == [file.name for file in output.files]


@pytest.mark.parametrize("stage", ["convert", "store", "publish"])
def test_a_destination_that_is_deleted_is_named_so_and_left_empty(start, location, request, stage):
    job = start(location).run_until(stage)
    open_folder(location).remove_all()
    error = refusal(job.finish)
    assert (error.code, "was deleted" in error.message) == ("file_changed", True)
    job.unit("abandon")
    assert contents(location) == {}
    if location.startswith("s3://"):
        bucket, prefix = location.removeprefix("s3://").split("/")
        uploads = request.getfixturevalue("s3").list_multipart_uploads(Bucket=bucket, Prefix=prefix)
        assert "Uploads" not in uploads


def test_a_destination_that_is_deleted_under_a_write_is_named_so_too(start, tmp_path, monkeypatch):
    job = start(tmp_path / "out").run_until("publish")
    monkeypatch.setattr(os, "fsync", lambda _: shutil.rmtree(tmp_path / "out"))
    assert "was deleted" in refusal(job.finish).message


@pytest.mark.parametrize("name", [b"caf\xe9.txt", b"caf\xe9/notes.txt", b"caf\xe9.onnx"])
def test_a_name_that_is_not_utf8_is_refused_at_planning(llama, tmp_path, name):
    (path := llama / os.fsdecode(name)).parent.mkdir(exist_ok=True)
    path.write_text("x")
    for error in (
        refusal(weighbridge.plan, llama, "fp8"),
        refusal(SteppedJob(tmp_path, llama, tmp_path / "out").unit, "plan"),
    ):
        assert (error.code, r"caf\xe9" in error.message) == ("invalid_request", True)
    assert weighbridge.validate(llama, validation={"level": "weights"}).verdict == "pass"


def test_a_plan_finds_what_would_stop_the_job_at_its_start(llama, tmp_path):
    (tmp_path / "file").write_text("mine")
    weighbridge.plan(llama, "fp8", destination=tmp_path / "new/out")
    assert not (tmp_path / "new").exists()
    for place in (llama, tmp_path / "file", tmp_path / "file/inner"):
        with pytest.raises(weighbridge.WeighbridgeError) as planned:
            weighbridge.plan(llama, "fp8", destination=place)
        with pytest.raises(weighbridge.WeighbridgeError) as converted:
            weighbridge.convert(llama, "fp8", place)
        assert planned.value.message == converted.value.message
        assert [fault.field for fault in planned.value.faults] == ["destination"]
