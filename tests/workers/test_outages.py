"""How the ledger waits out a server that keeps failing. One suite for both stores."""

import pytest

from tests.workers.scripted_units import OUTCOME, SCHEDULE, new_context
from tests.workers.simulation import FAULT, Simulation
from weighbridge.contract.job import Failure
from weighbridge_workers.outages import LONGEST_REST_SECONDS
from weighbridge_workers.transitions import MAX_ATTEMPTS

OUTAGE = Failure(code="storage_unavailable", message="S3 answered 503")
QUOTA = Failure(code="hub_unavailable", message="the Hub's quota is used up")
LARGE = {"stages": [{"name": "convert", "unit_bytes": [9] * 100}, SCHEDULE["stages"][-1]]}


def fail_for(simulation, seconds, stage, step=10):
    """Fails every attempt at the stage, and returns the units that were tried."""
    tried, end = [], simulation.now + seconds
    while (
        simulation.now < end
        and simulation.job.progress.stage == stage
        and not simulation.job.finished_at
    ):
        claims = list(filter(None, (simulation.claim() for _ in list(simulation.queues))))
        for claim in claims:
            simulation.ledger.fail(claim, OUTAGE, "later")
        tried += [claim.unit.number for claim in claims]
        simulation.reap_after(step)
    return tried


def test_a_job_says_what_it_waits_for_and_goes_on_after_a_long_outage(simulation):
    assert len(fail_for(simulation, 880, "plan")) < 40
    assert simulation.job.waiting_for.code == "next_attempt"
    assert "S3 answered 503" in simulation.job.waiting_for.message
    simulation.reap_after(LONGEST_REST_SECONDS)
    simulation.run_until()
    assert simulation.job.status == "succeeded"


@pytest.mark.parametrize("seconds", [0, 100])
def test_the_setting_ends_the_wait(store, monkeypatch, seconds):
    monkeypatch.setenv("WEIGHBRIDGE_OUTAGE_SECONDS", str(seconds))
    simulation = Simulation(store, monkeypatch)
    started = simulation.now
    fail_for(simulation, 1000, "plan", step=2)
    assert seconds <= simulation.now - started <= seconds + 4
    simulation.run_until()
    assert simulation.job.error.code == OUTAGE.code
    assert f"WEIGHBRIDGE_OUTAGE_SECONDS allows {seconds} s" in simulation.job.error.message


@pytest.mark.parametrize("stage", ["generate", "publish"])
def test_neither_work_nor_waiting_for_a_worker_counts_as_an_outage(simulation, stage):
    simulation.run_until(stage)
    for _ in range(5):
        simulation.reap_after(3600)
        claim = simulation.claim()
        simulation.queues.clear()
        simulation.now += 3600
        simulation.ledger.renew(claim, 1)
        simulation.ledger.fail(claim, OUTAGE, "later")
    assert (simulation.job.progress.stage, simulation.job.waiting_for.code) == (
        stage,
        "next_attempt",
    )
    assert not simulation.ledger.store.get(simulation.id).abort


def test_an_outage_uses_up_no_attempt_that_is_meant_for_crashes(simulation):
    fail_for(simulation, 60, "plan")
    simulation.reap_after(LONGEST_REST_SECONDS)
    for _ in range(MAX_ATTEMPTS):
        assert simulation.waiting == ["plan"]
        simulation.ledger.fail(simulation.claim(), FAULT, "now")
    assert simulation.waiting == ["abandon"]


def test_an_outage_does_not_draw_in_every_shard(simulation):
    simulation.ledger.commit(simulation.claim(), LARGE)
    assert len(set(fail_for(simulation, 200, "convert", step=2))) <= 10


def test_a_wait_that_a_server_asks_for_holds_all_of_the_jobs_units(simulation):
    simulation.ledger.commit(simulation.claim(), LARGE)
    limited, running, crashing = simulation.claim(), simulation.claim(), simulation.claim()
    simulation.ledger.fail(limited, QUOTA, "later", retry_after=280)
    assert "waits until 08:04:40 UTC" in simulation.job.waiting_for.message
    assert QUOTA.message in simulation.job.waiting_for.message
    assert simulation.ledger.commit(running, {})
    simulation.ledger.fail(crashing, FAULT, "now")
    simulation.reap_after(279)
    assert [simulation.claim() for _ in list(simulation.queues)] == [None, None]

    other = simulation.ledger.submit(new_context()).id
    assert simulation.claim().unit.job_id == other
    simulation.reap_after(1)
    simulation.run_until()
    assert simulation.job.status == "succeeded"


def test_a_job_that_gets_on_in_each_window_of_a_quota_outlasts_the_limit(simulation):
    simulation.ledger.commit(simulation.claim(), LARGE)
    for _ in range(6):
        claims = []
        while len(claims) < 2 or 0 not in [claim.unit.number for claim in claims]:
            claims += filter(None, [simulation.claim()])
        unlucky, *others = sorted(claims, key=lambda claim: claim.unit.number)
        simulation.ledger.fail(unlucky, QUOTA, "later", retry_after=300)
        assert all(simulation.ledger.commit(claim, {}) for claim in others)
        simulation.reap_after(300)
    assert simulation.job.progress.stage == "convert"


def test_a_wait_beyond_the_limit_is_refused_at_once(simulation):
    simulation.ledger.fail(simulation.claim(), QUOTA, "later", retry_after=86_400)
    simulation.run_until()
    assert "was asked to wait 86400 s" in simulation.job.error.message


def test_a_cancel_does_not_wait_for_the_pause(simulation):
    simulation.ledger.fail(simulation.claim(), QUOTA, "later", retry_after=280)
    simulation.ledger.cancel(simulation.id)
    simulation.run_until()
    assert simulation.job.status == "cancelled"


def test_a_job_that_may_have_published_ends_only_when_its_destination_can_be_read(simulation):
    simulation.run_until("publish")
    fail_for(simulation, 1000, "publish")
    fail_for(simulation, 1000, "abandon")
    assert simulation.job.status == "running"
    simulation.reap_after(LONGEST_REST_SECONDS)
    simulation.ledger.commit(simulation.claim(), OUTCOME)
    assert (simulation.job.status, simulation.job.error, simulation.job.output.uri) == (
        "succeeded",
        None,
        "/out",
    )
