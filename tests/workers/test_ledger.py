"""One suite for both stores."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.workers.scripted_units import SCHEDULE, new_context
from tests.workers.simulation import FAULT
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


def test_a_job_goes_through_its_stages_and_queues(simulation, store):
    assert (simulation.job.status, simulation.job.started_at) == ("queued", None)
    simulation.run_until("generate")
    assert [message.queue for message in simulation.queues] == ["gpu"]
    progress = simulation.job.progress
    assert (progress.stage, progress.done_bytes, progress.total_bytes) == ("generate", 300, 350)
    simulation.run_until()
    job = simulation.job
    assert (job.status, job.verdict, job.output.uri) == ("succeeded", "pass", "/out")
    simulation.now += 1000
    assert store.overdue(10) == []


def test_results_come_in_unit_order_and_only_from_earlier_stages(simulation):
    schedule = {"stages": [{"name": "convert", "unit_bytes": [1] * 12}, *SCHEDULE["stages"][1:]]}
    simulation.ledger.commit(simulation.claim(), schedule)
    first, *others = [simulation.claim() for _ in range(12)]
    for claim in reversed(others):
        simulation.ledger.commit(claim, {"n": claim.unit.number})
    assert simulation.ledger.earlier_results(first.unit) == {"plan": [schedule]}
    simulation.ledger.commit(first, {"n": 0})
    assert simulation.ledger.earlier_results(simulation.claim().unit)["convert"] == [
        {"n": n} for n in range(12)
    ]


def test_one_of_many_rivals_claims_and_commits(simulation):
    unit = simulation.queues.pop().unit
    with ThreadPoolExecutor(8) as pool:
        (claim,) = filter(None, pool.map(simulation.ledger.claim, [unit] * 32))
        assert sum(pool.map(lambda _: simulation.ledger.commit(claim, SCHEDULE), range(32))) == 1
    assert simulation.waiting == ["convert", "convert"]
    assert simulation.ledger.claim(unit) is None


def test_a_step_that_raises_stores_nothing(simulation):
    claim = simulation.claim()
    with pytest.raises(ValueError, match="stages"):
        simulation.ledger.commit(claim, {"stages": "none"})
    assert simulation.ledger.earlier_results(UnitName(simulation.id, "convert", 0)) == {}
    assert simulation.ledger.commit(claim, SCHEDULE)


def test_renewal_keeps_the_lease_and_reports_progress(simulation):
    simulation.run_until("convert")
    first, second = simulation.claim(), simulation.claim()
    for _ in range(3):
        simulation.reap_after(LEASE_SECONDS - 1)
        assert simulation.ledger.renew(first, 30)
        assert simulation.ledger.renew(second, 9999)
    assert simulation.job.progress.done_bytes == 30 + 200


def test_a_worker_that_lost_its_lease_is_fenced_off(simulation):
    frozen = simulation.claim()
    simulation.reap_after(LEASE_SECONDS + 1)
    assert simulation.queues[0].urgent
    successor = simulation.claim()
    assert successor.attempt == 2
    assert not simulation.ledger.renew(frozen, 0)
    assert not simulation.ledger.commit(frozen, SCHEDULE)
    simulation.ledger.fail(frozen, FAULT, "never")
    simulation.ledger.hand_back(frozen)
    assert simulation.ledger.commit(successor, SCHEDULE)


def test_units_whose_workers_keep_vanishing_fail_the_job(simulation):
    simulation.run_until("convert")
    for attempt in range(1, MAX_ATTEMPTS + 1):
        assert [simulation.claim().attempt, simulation.claim().attempt] == [attempt, attempt]
        simulation.reap_after(LEASE_SECONDS + 1)
    assert simulation.waiting == ["abandon"]
    simulation.run_until()
    assert (simulation.job.status, simulation.job.error.code) == ("failed", "worker_lost")


def test_the_reaper_gives_workers_a_lease_to_return_after_an_outage(simulation):
    reaper = Reaper(simulation.ledger)
    reaper.sweep(simulation.now)
    simulation.claim()
    simulation.now += 10 * LEASE_SECONDS
    for _ in range(int(LEASE_SECONDS)):
        reaper.sweep(simulation.now)
        simulation.now += 1
    assert simulation.waiting == []
    reaper.sweep(simulation.now)
    assert simulation.waiting == ["plan"]


def test_handing_back_costs_no_attempt(simulation):
    simulation.ledger.hand_back(simulation.claim())
    assert simulation.claim().attempt == 1


def test_a_passing_fault_is_retried_after_a_rest(simulation):
    claim = simulation.claim()
    simulation.ledger.fail(claim, FAULT, "later")
    assert simulation.ledger.claim(claim.unit) is None
    simulation.reap_after(0.1)
    assert simulation.waiting == []
    simulation.reap_after(60)
    assert simulation.claim().attempt == 2


def test_a_lost_message_is_sent_again_but_a_backlog_does_not_multiply(simulation):
    simulation.reap_after(60)
    assert simulation.waiting == ["plan"]
    simulation.queues.is_down = True
    assert simulation.ledger.commit(simulation.claim(), SCHEDULE)
    simulation.queues.is_down = False
    simulation.reap_after(60)
    assert simulation.waiting == ["convert", "convert"]


def test_a_lost_record_does_not_stop_the_reaper(simulation, store, monkeypatch):
    simulation.claim()
    monkeypatch.setattr(store, "overdue", lambda _: ["lost", simulation.id])
    simulation.reap_after(LEASE_SECONDS + 1)
    assert simulation.waiting == ["plan"]


def test_a_failure_shows_only_after_other_units_have_stopped_and_abandon_has_run(simulation):
    simulation.run_until("convert")
    failing, other = simulation.claim(), simulation.claim()
    simulation.ledger.fail(failing, FAULT, "never")
    assert simulation.waiting == []
    assert not simulation.ledger.renew(other, 0)
    simulation.ledger.hand_back(other)
    abandon = simulation.claim()
    assert abandon.unit.stage == "abandon"
    assert simulation.ledger.renew(abandon, 0)
    assert (simulation.job.status, simulation.job.error) == ("running", None)
    simulation.ledger.commit(abandon, {})
    assert (simulation.job.status, simulation.job.error) == ("failed", FAULT)
    assert simulation.job.progress.stage == "convert"


def test_the_first_cause_stands_when_abandon_fails_too(simulation):
    simulation.ledger.fail(simulation.claim(), FAULT, "never")
    for _ in range(MAX_CLOSING_ATTEMPTS):
        simulation.ledger.fail(simulation.claim(), Failure(code="other", message=""), "now")
    assert (simulation.job.status, simulation.job.error) == ("failed", FAULT)


def test_a_queued_job_is_cancelled_without_a_worker(simulation):
    assert simulation.ledger.cancel(simulation.id).status == "cancelled"
    assert simulation.claim() is None
    assert simulation.ledger.cancel(simulation.id).status == "cancelled"


def test_work_that_ends_after_a_cancel_leads_to_abandon_not_publish(simulation):
    simulation.run_until("generate")
    claim = simulation.claim()
    assert simulation.ledger.cancel(simulation.id).status == "running"
    simulation.ledger.commit(claim, {})
    assert simulation.waiting == ["abandon"]
    simulation.run_until()
    assert (simulation.job.status, simulation.job.output) == ("cancelled", None)


@pytest.mark.parametrize(("stage", "code"), [("publish", "job_publishing"), (None, "job_ended")])
def test_cancel_is_refused_from_publish_on(simulation, stage, code):
    simulation.run_until(stage)
    with pytest.raises(JobStateError) as refusal:
        simulation.ledger.cancel(simulation.id)
    assert refusal.value.code == code


def test_listings_filter_and_page(simulation):
    ledger = simulation.ledger
    ids = [ledger.submit(new_context(team="ab"[n % 2], n=n)).id for n in range(50)]
    ledger.cancel(ids[0])
    ledger.cancel(ids[1])

    def listed(limit=100, **filters):
        return [job.id for job in ledger.jobs(**filters)][:limit]

    assert listed() == [*reversed(ids), simulation.id]
    assert listed(2, before=ids[10]) == [ids[9], ids[8]]
    assert listed(status="cancelled") == [ids[1], ids[0]]
    assert listed(1, status="cancelled", labels=["team=a"]) == [ids[0]]
    assert listed(status="queued", labels=["team=b"]) == ids[:1:-2]
    assert listed(labels=["team=a", "n=3"]) == []


def test_an_unknown_job_is_named(simulation):
    for call in (simulation.ledger.job, simulation.ledger.cancel):
        with pytest.raises(UnknownJobError, match="nobody"):
            call("nobody")
