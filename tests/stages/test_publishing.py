"""Nothing loadable appears before the verdict, and nothing published is overwritten."""

import json
import socket
import subprocess

import pytest

import weighbridge
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import StorageError
from weighbridge.stages.published import published_outcome
from weighbridge.storage.locations import open_folder

WEIGHT = "model.layers.1.mlp.up_proj.weight"
SHARD = "model.safetensors"


def names_in(location):
    folder = open_folder(location)
    return [entry.name for sub in ("", ".weighbridge") for entry in folder.list(sub).files]


def rewrite(location, change):
    folder = open_folder(location)
    content = bytearray(folder.file(SHARD).read_all())
    change(content)
    folder.put(SHARD, bytes(content))


def flip_lowest_bit_of(name):
    def flip(content):
        length = int.from_bytes(content[:8], "little")
        content[8 + length + json.loads(content[8 : 8 + length])[name]["data_offsets"][0]] ^= 1

    return flip


@pytest.mark.parametrize("tensor", [WEIGHT, f"{WEIGHT}_scale", "model.norm.weight"])
def test_one_damaged_bit_rejects_the_job_and_names_the_tensor(llama, location, tmp_path, tensor):
    job = SteppedJob(tmp_path, llama, location).run_until("check")
    rewrite(location, flip_lowest_bit_of(tensor))
    outcome = job.finish()
    assert (outcome.status, outcome.verdict, outcome.output) == ("rejected", "fail", None)
    assert tensor in outcome.error.message
    assert job.report().findings[0].tensor == tensor
    assert "config.json" not in names_in(location)


@pytest.mark.parametrize("stage", ["check", "publish"])
@pytest.mark.parametrize("damage", [bytearray.pop, bytearray.reverse, None])
def test_a_ruined_shard_is_not_published_even_unenforced(llama, tmp_path, stage, damage):
    output = tmp_path / "out"
    job = SteppedJob(tmp_path, llama, output, validation={"enforce": False}).run_until(stage)
    rewrite(str(output), damage) if damage else (output / SHARD).unlink()
    assert job.finish().status == "rejected"
    assert not (output / "config.json").exists()


def test_a_failed_gate_rejects_unless_it_is_waived(llama, location):
    gates = {"gates": {"min_sqnr_db": 40}}
    with pytest.raises(weighbridge.RejectedError, match="min_sqnr_db is 40"):
        weighbridge.convert(
            llama, {"format": "fp8", "max_shard_size": 1}, location, validation=gates
        )
    assert "config.json" not in names_in(location)

    # The next job clears the rejected one's files.
    result = weighbridge.convert(llama, "fp8", location, validation=gates | {"enforce": False})
    assert result.report.verdict == "fail"
    assert names_in(location) == [file.name for file in result.output.files]


def test_repeated_and_rival_attempts_publish_once(llama, location, tmp_path):
    job = SteppedJob(tmp_path, llama, location).run_until("convert")
    job.unit("plan")
    job.unit("convert")
    job.run_until("store")
    assert SHARD not in names_in(location)
    job.unit("store")
    job.run_until("publish")
    assert job.unit("publish") == job.unit("publish")
    assert names_in(location) == [file.name for file in job.finish().output.files]


def test_abandoning_leaves_no_file_and_no_upload(llama, s3, s3_prefix, tmp_path):
    bucket, prefix = s3_prefix.removeprefix("s3://").split("/")

    def uploads():
        return s3.list_multipart_uploads(Bucket=bucket, Prefix=prefix).get("Uploads", [])

    job = SteppedJob(tmp_path, llama, s3_prefix).run_until("store")
    assert uploads()
    job.unit("abandon")
    assert not uploads()
    assert not names_in(s3_prefix)


def test_a_destination_in_use_is_left_alone(llama, location, tmp_path):
    def refused():
        before = names_in(location)
        with pytest.raises(StorageError) as raised:
            weighbridge.convert(llama, "fp8", location)
        assert names_in(location) == before
        return raised.value.code

    running = SteppedJob(tmp_path, llama, location).run_until("check")
    assert refused() == "destination_busy"
    assert running.finish().status == "succeeded"
    assert refused() == "destination_not_empty"


def test_a_users_file_among_a_rejected_jobs_is_never_cleared(llama, tmp_path):
    output = tmp_path / "out"
    SteppedJob(tmp_path, llama, output, validation={"gates": {"min_sqnr_db": 99}}).finish()
    (output / "notes.txt").write_text("mine")
    with pytest.raises(StorageError, match=r"already holds notes\.txt"):
        weighbridge.convert(llama, "fp8", output)
    assert (output / "notes.txt").read_text() == "mine"


def test_the_claim_of_a_killed_process_lapses(llama, tmp_path):
    with subprocess.Popen(["true"]) as process:
        owner = f"{socket.gethostname()} {process.pid} 0"
    SteppedJob(tmp_path, llama, tmp_path / "out", owner=owner).run_until("store")
    result = weighbridge.convert(llama, "fp8", tmp_path / "out")
    assert names_in(str(tmp_path / "out")) == [file.name for file in result.output.files]


def test_a_source_that_changes_fails_the_job(llama, location, tmp_path):
    source = open_folder(location)
    for path in llama.iterdir():
        source.put(path.name, path.read_bytes())
    job = SteppedJob(tmp_path, location, tmp_path / "result").run_until("convert")
    shard = llama / "model-00001-of-00002.safetensors"
    source.put(shard.name, shard.read_bytes()[:-2] + b"\1\1")
    with pytest.raises(StorageError, match=f"{shard.name} changed"):
        job.finish()


def test_a_destination_tells_which_job_has_published_there(llama, tmp_path):
    job, other = (SteppedJob(tmp_path, llama, tmp_path / "out") for _ in range(2))
    assert published_outcome(job.run_until("publish").context) is None
    assert job.finish() == published_outcome(job.context)
    assert published_outcome(other.context) is None
    (tmp_path / "out" / "config.json").unlink()
    assert published_outcome(job.context) is None
