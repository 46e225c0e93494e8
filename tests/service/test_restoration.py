"""What comes back from the store after Redis has lost writes. The test plays the worker."""

from contextlib import closing, contextmanager

import pytest
import redis

from tests.servers import wait_until
from tests.service.driving import fp8
from tests.workers.simulation import FAULT, MemoryQueues
from weighbridge.contract.errors import StorageError, TransientError, WeighbridgeError
from weighbridge.contract.job import Failure
from weighbridge.contract.parsing import parse_request
from weighbridge.stages import publish
from weighbridge.stages import units as library_units
from weighbridge.storage.local import LocalFolder
from weighbridge_service.admission import Admission
from weighbridge_service.follow_ups import FollowUpRunner
from weighbridge_service.restoration import Restorer
from weighbridge_workers import units
from weighbridge_workers.archive import Archive
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import Idempotency
from weighbridge_workers.stores.redis import RedisStore
from weighbridge_workers.transitions import LEASE_SECONDS

KEY = Idempotency(key="key", request="request")
STAGES = ["plan", "convert", "store", "check", "publish", None]


class Service:
    def __init__(self, store, client, source, folder, monkeypatch):
        self.client, self.queues, self.destination = client, MemoryQueues(), folder / "output"
        self._ahead, time_of = 0, redis.Redis.time

        def later_time(client):
            seconds, microseconds = time_of(client)
            return seconds + self._ahead, microseconds

        monkeypatch.setattr(redis.Redis, "time", later_time)
        self.ledger = Ledger(store, self.queues, archives=True)
        self._archive = Archive(str(folder / "jobs"))
        self.restart_api()
        self._admission = Admission(str(folder), None, webhook_allow=())
        self._request = parse_request(fp8(source, destination=str(self.destination)))

    def restart_api(self):
        self.restorer = Restorer(self.ledger, self._archive)
        self.restorer.catch_up()

    def skip(self, seconds):
        self._ahead += seconds

    def submit(self, key=None):
        return self.restorer.submit(self._admission.admit(self._request), key, 100).id

    def retry(self, job):
        context = self._admission.admit_retry(job, self.ledger.context(job.id))
        return self.restorer.submit(context, None, 100).id

    def run(self, job_id, until=None):
        """Returns the job once it has reached that stage, or has ended."""
        while not (job := self.ledger.job(job_id)).finished_at and job.progress.stage != until:
            if not self.queues:
                self.skip(LEASE_SECONDS)
                self.ledger.reap(expire_leases=True)
            elif claim := self.ledger.claim(self.queues.pop(0).unit):
                self._attempt(claim)
        return job

    def _attempt(self, claim):
        results = self.ledger.earlier_results(claim.unit)
        try:
            self.ledger.commit(claim, units.run_unit(claim.context, *claim.unit[1:], results, int))
        except WeighbridgeError as error:
            self.ledger.fail(claim, Failure(code=error.code, message=error.message), "never")

    @contextmanager
    def losing_writes(self):
        before = {key: self.client.dump(key) for key in self.client.keys()}  # noqa: SIM118
        yield
        self.client.flushdb()
        for key, value in before.items():
            self.client.restore(key, 0, value)

    @property
    def is_published(self):
        return (self.destination / "config.json").exists()

    def unfinished_work(self):
        return sum(queue.waiting + queue.running for queue in self.ledger.roster.queues())


@pytest.fixture
def service(redis_url, models, tmp_path, monkeypatch):
    url = redis_url.removesuffix("/0") + "/3"
    with redis.Redis.from_url(url) as client, closing(RedisStore(url)) as store:
        client.flushdb()
        yield Service(store, client, models / "good", tmp_path, monkeypatch)


def refuse(code, kind=StorageError):
    def method(*_, **__):
        raise kind(code, "the store refuses")

    return method


@pytest.mark.parametrize("stage", STAGES)
def test_a_lost_submission_comes_back_by_itself_and_is_published_once(service, stage):
    with service.losing_writes():
        job_id = service.submit(KEY)
        service.run(job_id, until=stage)
    service.restorer.catch_up()
    assert [job.id for job in service.ledger.jobs()] == [job_id]
    assert service.run(job_id).status == "succeeded"
    assert (service.submit(KEY), service.unfinished_work()) == (job_id, 0)


def test_a_key_finds_its_job_before_anyone_has_noticed_the_loss(service):
    job = service.run(service.submit(KEY))
    service.client.flushdb()
    assert service.submit(KEY) == job.id
    assert list(service.ledger.jobs()) == [job]


@pytest.mark.parametrize("was_lost_before", [False, True])
def test_a_key_makes_no_second_job_if_the_loss_comes_in_mid_call(
    service, monkeypatch, was_lost_before
):
    job_id, store = service.submit(KEY), service.ledger.store
    if was_lost_before:
        service.client.flushdb()

    def then_lose_all(method):
        return lambda *arguments: (method(*arguments), service.client.flushdb())[0]

    for name in ("tagged", "insert"):
        monkeypatch.setattr(store, name, then_lose_all(getattr(store, name)))
    assert service.submit(KEY) == job_id


@pytest.mark.parametrize("is_noticed", [True, False])
@pytest.mark.parametrize("stage", STAGES[:-1])
@pytest.mark.parametrize("cancels", [False, True])
def test_a_job_whose_end_was_lost_ends_as_it_did(service, stage, cancels, is_noticed):
    job_id = service.submit()
    service.run(job_id, until=stage)
    with service.losing_writes():
        if cancels and stage != "publish":
            service.restorer.cancel(job_id)
        ended = service.run(job_id)
        story = service.ledger.store.events(job_id, 0, 100)
    if is_noticed:
        service.restorer.catch_up()
        assert service.ledger.job(job_id) == ended
    assert service.run(job_id) == ended
    assert service.ledger.store.events(job_id, 0, 100) == story
    assert (service.is_published, service.unfinished_work()) == (ended.status == "succeeded", 0)


@pytest.mark.parametrize(
    ("kept", "lost"), [(a, b) for n, a in enumerate(STAGES) for b in STAGES[n + 1 : -1]]
)
def test_a_job_whose_last_stages_were_lost_is_published_or_can_be_retried(service, kept, lost):
    job_id = service.submit()
    service.run(job_id, until=kept)
    with service.losing_writes():
        service.run(job_id, until=lost)
    job = service.run(job_id)
    if job.status != "succeeded":
        assert (job.error.code, service.is_published) == ("ledger_lost", False)
        job = service.run(service.retry(job))
    assert (job.status, service.is_published) == ("succeeded", True)


@pytest.mark.parametrize("loses_submission", [False, True])
def test_a_lost_cancel_still_cancels(service, loses_submission):
    job_id = None if loses_submission else service.submit()
    with service.losing_writes():
        job_id = job_id or service.submit()
        service.run(job_id, until="check")
        service.restorer.cancel(job_id)
    service.restorer.catch_up()
    assert service.run(job_id).status == "cancelled"
    assert list(service.destination.rglob("*")) == []


def test_a_job_that_published_as_the_ledger_was_emptied_succeeds(service):
    job_id = service.submit()
    service.run(job_id, until="publish")
    claim = service.ledger.claim(service.queues.pop().unit)
    results = service.ledger.earlier_results(claim.unit)
    outcome = units.run_unit(claim.context, "publish", 0, results, int)
    service.client.flushdb()
    service.restorer.catch_up()
    service.ledger.reap(expire_leases=False)
    assert [message.unit.stage for message in service.queues] == ["abandon"]
    job = service.run(job_id)
    assert (job.status, job.output.model_dump()) == ("succeeded", outcome["output"])


def test_a_job_that_was_lost_with_the_ledger_frees_its_destination_before_it_fails(service):
    job_id = service.submit()
    service.run(job_id, until="check")
    service.client.flushdb()
    service.queues.clear()
    service.restorer.catch_up()
    service.ledger.reap(expire_leases=True)
    assert service.queues == []  # Its old units may still be writing.
    assert service.run(job_id).error.code == "ledger_lost"
    assert service.run(service.submit()).status == "succeeded"


def test_an_evicted_record_comes_back_and_is_not_counted_twice(service):
    job_id = service.submit(KEY)
    service.run(job_id, until="check")
    service.client.delete(f"weighbridge:job:{job_id}")
    service.skip(60)
    service.ledger.reap(expire_leases=True)
    service.restorer.catch_up()
    assert service.run(job_id).status == "succeeded"
    assert service.ledger.store.counts()["unfinished_jobs"] == service.unfinished_work() == 0


def test_a_job_that_was_accepted_while_the_store_was_out_survives_lost_writes(service):
    with pytest.MonkeyPatch.context() as outage:
        for method in ("put", "file", "list"):
            outage.setattr(LocalFolder, method, refuse("storage_unavailable", TransientError))
        with service.losing_writes():
            job_id = service.submit(KEY)
        with pytest.raises(TransientError, match="Idempotency-Key"):
            service.submit(KEY)
    service.restorer.catch_up()
    assert service.submit(KEY) == job_id


def test_the_next_api_process_saves_a_job_that_the_last_one_could_not(service):
    with pytest.MonkeyPatch.context() as outage:
        outage.setattr(LocalFolder, "put", refuse("storage_unavailable", TransientError))
        job_id = service.submit()
    service.restart_api()
    service.client.flushdb()
    service.restorer.catch_up()
    assert service.run(job_id).error.code == "ledger_lost"


def run_follow_ups(service, job_id):
    runner = FollowUpRunner(service.ledger, None)
    service.skip(60)
    wait_until(
        lambda: runner.start_due() or not service.ledger.store.get(job_id).due, "the follow-ups"
    )


def test_a_destination_that_abandon_could_not_free_is_freed_later(service):
    job_id = service.submit()
    service.run(job_id, until="check")
    with pytest.MonkeyPatch.context() as read_only:
        for method in ("put", "delete"):
            read_only.setattr(LocalFolder, method, refuse("access_denied"))
        service.ledger.fail(service.ledger.claim(service.queues.pop().unit), FAULT, "never")
        assert service.run(job_id).status == "failed"
    run_follow_ups(service, job_id)
    assert service.run(service.submit()).status == "succeeded"


@pytest.mark.parametrize("can_read", [True, False])
def test_a_job_that_fails_after_its_last_file_succeeds(service, can_read):
    job_id = service.submit()
    with pytest.MonkeyPatch.context() as revoked:
        revoked.setattr(publish, "success", refuse("access_denied"))
        if not can_read:
            revoked.setattr(library_units, "settle_published", refuse("access_denied"))
        assert service.run(job_id).status == ("succeeded" if can_read else "failed")
    run_follow_ups(service, job_id)
    job = service.ledger.job(job_id)
    assert job.status == "succeeded"
    files = sorted(path.name for path in service.destination.rglob("*"))
    assert files == [file.name for file in job.output.files]
