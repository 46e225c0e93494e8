"""One suite for both stores."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.workers.scripted_units import SCHEDULE, new_context
from tests.workers.yard import FAULT
from weighbridge.contract.job import Failure
from weighbridge_workers.reaper import Reaper
from weighbridge_workers.records import UnitName
from weighbridge_workers.stores.protocol import UnknownJobError
from weighbridge_workers.transitions import (
    LEASE_SECONDS,
    MAX_ATTEMPTS,
    MAX_CLOSING_ATTEMPTS,
    JobStateError,
)


def test_a_job_goes_through_its_stages_and_queues(yard, store):
    assert (yard.job.status, yard.job.started_at) == ("queued", None)
    yard.run_until("generate")
    assert [message.queue for message in yard.line] == ["gpu"]
    progress = yard.job.progress
    assert (progress.stage, progress.done_bytes, progress.total_bytes) == ("generate", 300, 350)
    yard.run_until()
    job = yard.job
    assert (job.status, job.verdict, job.output.uri) == ("succeeded", "pass", "/out")
    yard.now += 1000
    assert store.overdue(10) == []


def test_results_come_in_unit_order_and_only_from_earlier_stages(yard):
    schedule = {"stages": [{"name": "convert", "unit_bytes": [1] * 12}, *SCHEDULE["stages"][1:]]}
    yard.ledger.commit(yard.claim(), schedule)
    first, *others = [yard.claim() for _ in range(12)]
    for claim in reversed(others):
        yard.ledger.commit(claim, {"n": claim.unit.number})
    assert yard.ledger.earlier_results(first.unit) == {"plan": [schedule]}
    yard.ledger.commit(first, {"n": 0})
    assert yard.ledger.earlier_results(yard.claim().unit)["convert"] == [
        {"n": n} for n in range(12)
    ]


def test_one_of_many_rivals_claims_and_commits(yard):
    unit = yard.line.pop().unit
    with ThreadPoolExecutor(8) as pool:
        (claim,) = filter(None, pool.map(yard.ledger.claim, [unit] * 32))
        assert sum(pool.map(lambda _: yard.ledger.commit(claim, SCHEDULE), range(32))) == 1
    assert yard.waiting == ["convert", "convert"]
    assert yard.ledger.claim(unit) is None


def test_a_step_that_raises_stores_nothing(yard):
    claim = yard.claim()
    with pytest.raises(ValueError, match="stages"):
        yard.ledger.commit(claim, {"stages": "none"})
    assert yard.ledger.earlier_results(UnitName(yard.id, "convert", 0)) == {}
    assert yard.ledger.commit(claim, SCHEDULE)


def test_renewal_keeps_the_lease_and_reports_progress(yard):
    yard.run_until("convert")
    first, second = yard.claim(), yard.claim()
    for _ in range(3):
        yard.reap_after(LEASE_SECONDS - 1)
        assert yard.ledger.renew(first, 30)
        assert yard.ledger.renew(second, 9999)
    assert yard.job.progress.done_bytes == 30 + 200


def test_a_worker_that_lost_its_lease_is_fenced_off(yard):
    frozen = yard.claim()
    yard.reap_after(LEASE_SECONDS + 1)
    assert yard.line[0].urgent
    successor = yard.claim()
    assert successor.attempt == 2
    assert not yard.ledger.renew(frozen, 0)
    assert not yard.ledger.commit(frozen, SCHEDULE)
    yard.ledger.fail(frozen, FAULT, "never")
    yard.ledger.hand_back(frozen)
    assert yard.ledger.commit(successor, SCHEDULE)


def test_units_whose_workers_keep_vanishing_fail_the_job(yard):
    yard.run_until("convert")
    for attempt in range(1, MAX_ATTEMPTS + 1):
        assert [yard.claim().attempt, yard.claim().attempt] == [attempt, attempt]
        yard.reap_after(LEASE_SECONDS + 1)
    assert yard.waiting == ["abandon"]
    yard.run_until()
    assert (yard.job.status, yard.job.error.code) == ("failed", "worker_lost")


def test_the_reaper_gives_workers_a_lease_to_return_after_an_outage(yard):
    reaper = Reaper(yard.ledger)
    reaper.sweep(yard.now)
    yard.claim()
    yard.now += 10 * LEASE_SECONDS
    for _ in range(int(LEASE_SECONDS)):
        reaper.sweep(yard.now)
        yard.now += 1
    assert yard.waiting == []
    reaper.sweep(yard.now)
    assert yard.waiting == ["plan"]


def test_handing_back_costs_no_attempt(yard):
    yard.ledger.hand_back(yard.claim())
    assert yard.claim().attempt == 1


def test_a_passing_fault_is_retried_after_a_rest(yard):
    claim = yard.claim()
    yard.ledger.fail(claim, FAULT, "later")
    assert yard.ledger.claim(claim.unit) is None
    yard.reap_after(0.1)
    assert yard.waiting == []
    yard.reap_after(60)
    assert yard.claim().attempt == 2


def test_a_lost_message_is_sent_again_but_a_backlog_does_not_multiply(yard):
    yard.reap_after(60)
    assert yard.waiting == ["plan"]
    yard.line.is_down = True
    assert yard.ledger.commit(yard.claim(), SCHEDULE)
    yard.line.is_down = False
    yard.reap_after(60)
    assert yard.waiting == ["convert", "convert"]


def test_a_lost_record_does_not_stop_the_reaper(yard, store, monkeypatch):
    yard.claim()
    monkeypatch.setattr(store, "overdue", lambda _: ["lost", yard.id])
    yard.reap_after(LEASE_SECONDS + 1)
    assert yard.waiting == ["plan"]


def test_a_failure_shows_only_after_other_units_have_stopped_and_abandon_has_run(yard):
    yard.run_until("convert")
    failing, other = yard.claim(), yard.claim()
    yard.ledger.fail(failing, FAULT, "never")
    assert yard.waiting == []
    assert not yard.ledger.renew(other, 0)
    yard.ledger.hand_back(other)
    abandon = yard.claim()
    assert abandon.unit.stage == "abandon"
    assert yard.ledger.renew(abandon, 0)
    assert (yard.job.status, yard.job.error) == ("running", None)
    yard.ledger.commit(abandon, {})
    assert (yard.job.status, yard.job.error) == ("failed", FAULT)
    assert yard.job.progress.stage == "convert"


def test_the_first_cause_stands_when_abandon_fails_too(yard):
    yard.ledger.fail(yard.claim(), FAULT, "never")
    for _ in range(MAX_CLOSING_ATTEMPTS):
        yard.ledger.fail(yard.claim(), Failure(code="other", message=""), "now")
    assert (yard.job.status, yard.job.error) == ("failed", FAULT)


def test_a_queued_job_is_cancelled_without_a_worker(yard):
    assert yard.ledger.cancel(yard.id).status == "cancelled"
    assert yard.claim() is None
    assert yard.ledger.cancel(yard.id).status == "cancelled"


def test_work_that_ends_after_a_cancel_leads_to_abandon_not_publish(yard):
    yard.run_until("generate")
    claim = yard.claim()
    assert yard.ledger.cancel(yard.id).status == "running"
    yard.ledger.commit(claim, {})
    assert yard.waiting == ["abandon"]
    yard.run_until()
    assert (yard.job.status, yard.job.output) == ("cancelled", None)


@pytest.mark.parametrize(("stage", "code"), [("publish", "job_publishing"), (None, "job_ended")])
def test_cancel_is_refused_from_publish_on(yard, stage, code):
    yard.run_until(stage)
    with pytest.raises(JobStateError) as refusal:
        yard.ledger.cancel(yard.id)
    assert refusal.value.code == code


def test_listings_filter_and_page(yard):
    ledger = yard.ledger
    ids = [ledger.submit(new_context(team="ab"[n % 2], n=n)).id for n in range(50)]
    ledger.cancel(ids[0])
    ledger.cancel(ids[1])

    def listed(limit=100, **filters):
        return [job.id for job in ledger.jobs(**filters)][:limit]

    assert listed() == [*reversed(ids), yard.id]
    assert listed(2, before=ids[10]) == [ids[9], ids[8]]
    assert listed(status="cancelled") == [ids[1], ids[0]]
    assert listed(1, status="cancelled", labels=["team=a"]) == [ids[0]]
    assert listed(status="queued", labels=["team=b"]) == ids[:1:-2]
    assert listed(labels=["team=a", "n=3"]) == []


def test_an_unknown_job_is_named(yard):
    for call in (yard.ledger.job, yard.ledger.cancel):
        with pytest.raises(UnknownJobError, match="nobody"):
            call("nobody")
