"""A worker meets a job that a later release has accepted."""

import pytest

from tests.models import write_llama
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import TransientError
from weighbridge.stages.protocol import JobContext

WEIGHTS = {"level": "weights"}


@pytest.fixture
def llama(tmp_path):
    return write_llama(tmp_path / "llama")


def stored_with(job, **target):
    stored = job.context.model_dump(mode="json")
    stored["request"]["target"] |= target
    job.context = JobContext.model_validate(stored | {"added_later": 1})
    return job


def test_a_request_is_stored_with_only_the_fields_that_were_set(llama, tmp_path):
    job = SteppedJob(tmp_path, llama, tmp_path / "out", validation=WEIGHTS)
    assert job.context.model_dump(mode="json")["request"] == {
        "source": str(llama),
        "target": {"format": "fp8"},
        "validation": WEIGHTS,
    }


def test_a_new_option_that_is_null_stops_no_worker(llama, tmp_path):
    job = stored_with(SteppedJob(tmp_path, llama, tmp_path / "out", validation=WEIGHTS), new=None)
    assert job.finish().status == "succeeded"


def test_a_new_option_that_is_set_is_kept_and_left_to_a_newer_worker(llama, tmp_path):
    job = stored_with(SteppedJob(tmp_path, llama, tmp_path / "out"), new="best")
    assert job.context.model_dump(mode="json")["request"]["target"]["new"] == "best"
    with pytest.raises(TransientError, match=r"target\.new") as raised:
        job.unit("plan")
    assert raised.value.code == "version_mismatch"
    assert not (tmp_path / "out").exists()
