"""What a retry takes over from a failed job. The test plays the worker, on real units."""

import hashlib
from contextlib import closing
from urllib.parse import urlsplit

import pytest

import weighbridge
from tests.models import ABOUT_THE_JOB, llama_config, llama_tensors, write_checkpoint, write_llama
from tests.workers.simulation import FAULT, MemoryQueues
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import Failure
from weighbridge.contract.parsing import parse_request
from weighbridge.stages import workspace
from weighbridge.stages.destination import Destination
from weighbridge.stages.units import run_unit
from weighbridge.storage.locations import join, open_folder
from weighbridge_service.admission import Admission
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.stores.sqlite import SqliteStore

SHARDED = {"format": "fp8", "max_shard_size": 40_000}


class Works:
    def __init__(self, store, root, folder):
        self.queues, self.source = MemoryQueues(), write_llama(folder / "source")
        self.ledger = Ledger(store, self.queues)
        self.admission = Admission(join(root, "store"), None, webhook_allow=())
        self.destination = join(root, "output")
        self.calibration = None

    def submit(self, target=SHARDED):
        fields = {"source": str(self.source), "target": target, "destination": self.destination}
        # With no checks, only the rules of reuse stand between a stale shard and its publication.
        request = parse_request(fields | {"validation": {"level": "none"}})
        return self.ledger.submit(self.admission.admit(request)).id

    def retry(self, job_id):
        context = self.admission.admit_retry(self.ledger.job(job_id), self.ledger.context(job_id))
        return self.ledger.submit(context).id

    def run(self, job_id, fail_at=None, before=lambda unit: None):
        while self.queues:
            unit = self.queues.pop(0).unit
            before(unit)
            if (claim := self.ledger.claim(unit)) is None:
                continue
            results = dict(self.ledger.earlier_results(unit))
            if self.calibration and unit.stage == "convert":
                results["calibrate"] = [workspace.save(claim.context, self.calibration)]
            try:
                if unit[1:] == fail_at:
                    raise WeighbridgeError(FAULT.code, FAULT.message)
                result = run_unit(claim.context, *unit[1:], results, lambda done: None)
                self.ledger.commit(claim, result)
            except WeighbridgeError as error:
                self.ledger.fail(claim, Failure(code=error.code, message=error.message), "never")
        return self.ledger.job(job_id)

    def reused(self, job_id):
        events = self.ledger.store.events(job_id, 0, 1000)
        return [event.unit for event in events if event.type == "unit_reused"]

    def check_against_a_fresh_run(self, job, scratch):
        assert job.status == "succeeded", job.error
        target = job.request.target.model_dump()
        fresh = weighbridge.convert(self.source, target, scratch / "fresh").output.files
        folder = open_folder(self.destination)
        assert [entry.name for entry in folder.list().files] == [file.name for file in fresh]
        for file in (file for file in fresh if not file.name.startswith(ABOUT_THE_JOB)):
            assert hashlib.sha256(folder.file(file.name).read_all()).hexdigest() == file.sha256


@pytest.fixture(params=["folder", "s3"])
def works(request, tmp_path):
    root = request.getfixturevalue("s3_prefix") if request.param == "s3" else str(tmp_path)
    with closing(SqliteStore()) as store:
        yield Works(store, root, tmp_path)


@pytest.fixture
def leftovers(works, request):
    def find():
        folder = open_folder(works.destination)
        found = [entry.name for part in ("", ".weighbridge") for entry in folder.list(part).files]
        if works.destination.startswith("s3://"):
            _, bucket, prefix, *_ = urlsplit(works.destination)
            s3 = request.getfixturevalue("s3")
            found += s3.list_multipart_uploads(Bucket=bucket, Prefix=prefix[1:]).get("Uploads", [])
        return found

    return find


def test_each_retry_goes_on_where_the_last_one_failed(works, leftovers, tmp_path):
    first = works.run(works.submit(), fail_at=("convert", 2))
    assert (first.status, open_folder(works.destination).list().files) == ("failed", [])
    second = works.run(works.retry(first.id), fail_at=("plan", 0))
    third = works.run(works.retry(second.id), fail_at=("convert", 3))
    last = works.run(works.retry(third.id))
    assert (works.reused(third.id), works.reused(last.id)) == ([0, 1], [0, 1, 2])
    assert last.retry_of == third.id
    works.check_against_a_fresh_run(last, tmp_path)
    assert leftovers() == [file.name for file in last.output.files]


def test_a_staged_file_is_taken_over_too(works, tmp_path):
    failed = works.run(works.submit({"format": "torch", "container": "pt"}), ("publish", 0))
    retry = works.run(works.retry(failed.id))
    assert works.reused(retry.id) == [0]
    works.check_against_a_fresh_run(retry, tmp_path)


@pytest.mark.parametrize("change", ["source", "calibration", "another job", "expiry"])
def test_stale_shards_are_written_anew(works, tmp_path, change):
    works.calibration = {"peaks": {"layer": 1}}
    failed = works.run(works.submit(), fail_at=("publish", 0))
    if change == "source":
        write_checkpoint(works.source, llama_tensors(seed=1), llama_config())
    elif change == "calibration":
        works.calibration = {"peaks": {"layer": 2}}
    elif change == "another job":
        works.run(works.submit(SHARDED | {"weight_backoff": 0.3}), fail_at=("publish", 0))
    else:
        Destination(works.ledger.context(failed.id)).expire()
    retry = works.run(works.retry(failed.id))
    assert works.reused(retry.id) == []
    works.check_against_a_fresh_run(retry, tmp_path)


def test_cancelling_leaves_no_upload_behind(works, leftovers):
    job_id, seen = works.submit(), []

    def cancel(unit):
        if unit[1:] == ("convert", 2):
            seen.extend(leftovers())
            works.ledger.cancel(job_id)

    assert works.run(job_id, before=cancel).status == "cancelled"
    assert (len(seen), leftovers()) == (4, [])


def test_a_source_that_changes_fails_the_job(works, leftovers):
    def rewrite(unit):
        if unit[1:] == ("convert", 2):
            write_checkpoint(works.source, llama_tensors(seed=1), llama_config())

    assert works.run(works.submit(), before=rewrite).error.code == "file_changed"
    assert leftovers() == []


def test_two_retries_cannot_share_the_destination(works, tmp_path):
    failed = works.run(works.submit(), fail_at=("convert", 2))
    winner, loser = works.retry(failed.id), works.retry(failed.id)
    assert works.run(loser).error.code == "destination_busy"
    works.check_against_a_fresh_run(works.ledger.job(winner), tmp_path)
