"""How the ledger waits out a server that keeps failing. One suite for both stores."""

import pytest

from tests.workers.scripted_units import OUTCOME, SCHEDULE, new_context
from tests.workers.yard import FAULT, Yard
from weighbridge.contract.job import Failure
from weighbridge_workers.outages import LONGEST_REST_SECONDS
from weighbridge_workers.transitions import MAX_ATTEMPTS

OUTAGE = Failure(code="storage_unavailable", message="S3 answered 503")
QUOTA = Failure(code="hub_unavailable", message="the Hub's quota is used up")
LARGE = {"stages": [{"name": "convert", "unit_bytes": [9] * 100}, SCHEDULE["stages"][-1]]}


def fail_for(yard, seconds, stage, step=10):
    """Fails every attempt at the stage, and returns the units that were tried."""
    tried, end = [], yard.now + seconds
    while yard.now < end and yard.job.progress.stage == stage and not yard.job.finished_at:
        claims = list(filter(None, (yard.claim() for _ in list(yard.line))))
        for claim in claims:
            yard.ledger.fail(claim, OUTAGE, "later")
        tried += [claim.unit.number for claim in claims]
        yard.reap_after(step)
    return tried


def test_a_job_says_what_it_waits_for_and_goes_on_after_a_long_outage(yard):
    assert len(fail_for(yard, 880, "plan")) < 40
    assert yard.job.waiting_for.code == "next_attempt"
    assert "S3 answered 503" in yard.job.waiting_for.message
    yard.reap_after(LONGEST_REST_SECONDS)
    yard.run_until()
    assert yard.job.status == "succeeded"


@pytest.mark.parametrize("seconds", [0, 100])
def test_the_setting_ends_the_wait(store, monkeypatch, seconds):
    monkeypatch.setenv("WEIGHBRIDGE_OUTAGE_SECONDS", str(seconds))
    yard = Yard(store, monkeypatch)
    started = yard.now
    fail_for(yard, 1000, "plan", step=2)
    assert seconds <= yard.now - started <= seconds + 4
    yard.run_until()
    assert yard.job.error.code == OUTAGE.code
    assert f"WEIGHBRIDGE_OUTAGE_SECONDS allows {seconds} s" in yard.job.error.message


@pytest.mark.parametrize("stage", ["generate", "publish"])
def test_neither_work_nor_waiting_for_a_worker_counts_as_an_outage(yard, stage):
    yard.run_until(stage)
    for _ in range(5):
        yard.reap_after(3600)
        claim = yard.claim()
        yard.line.clear()
        yard.now += 3600
        yard.ledger.renew(claim, 1)
        yard.ledger.fail(claim, OUTAGE, "later")
    assert (yard.job.progress.stage, yard.job.waiting_for.code) == (stage, "next_attempt")
    assert not yard.ledger.store.get(yard.id).abort


def test_an_outage_uses_up_no_attempt_that_is_meant_for_crashes(yard):
    fail_for(yard, 60, "plan")
    yard.reap_after(LONGEST_REST_SECONDS)
    for _ in range(MAX_ATTEMPTS):
        assert yard.waiting == ["plan"]
        yard.ledger.fail(yard.claim(), FAULT, "now")
    assert yard.waiting == ["abandon"]


def test_an_outage_does_not_draw_in_every_shard(yard):
    yard.ledger.commit(yard.claim(), LARGE)
    assert len(set(fail_for(yard, 200, "convert", step=2))) <= 10


def test_a_wait_that_a_server_asks_for_holds_all_of_the_jobs_units(yard):
    yard.ledger.commit(yard.claim(), LARGE)
    limited, running, crashing = yard.claim(), yard.claim(), yard.claim()
    yard.ledger.fail(limited, QUOTA, "later", retry_after=280)
    assert "waits until 08:04:40 UTC" in yard.job.waiting_for.message
    assert QUOTA.message in yard.job.waiting_for.message
    assert yard.ledger.commit(running, {})
    yard.ledger.fail(crashing, FAULT, "now")
    yard.reap_after(279)
    assert [yard.claim() for _ in list(yard.line)] == [None, None]

    other = yard.ledger.submit(new_context()).id
    assert yard.claim().unit.job_id == other
    yard.reap_after(1)
    yard.run_until()
    assert yard.job.status == "succeeded"


def test_a_job_that_gets_on_in_each_window_of_a_quota_outlasts_the_limit(yard):
    yard.ledger.commit(yard.claim(), LARGE)
    for _ in range(6):
        claims = []
        while len(claims) < 2 or 0 not in [claim.unit.number for claim in claims]:
            claims += filter(None, [yard.claim()])
        unlucky, *others = sorted(claims, key=lambda claim: claim.unit.number)
        yard.ledger.fail(unlucky, QUOTA, "later", retry_after=300)
        assert all(yard.ledger.commit(claim, {}) for claim in others)
        yard.reap_after(300)
    assert yard.job.progress.stage == "convert"


def test_a_wait_beyond_the_limit_is_refused_at_once(yard):
    yard.ledger.fail(yard.claim(), QUOTA, "later", retry_after=86_400)
    yard.run_until()
    assert "was asked to wait 86400 s" in yard.job.error.message


def test_a_cancel_does_not_wait_for_the_pause(yard):
    yard.ledger.fail(yard.claim(), QUOTA, "later", retry_after=280)
    yard.ledger.cancel(yard.id)
    yard.run_until()
    assert yard.job.status == "cancelled"


def test_a_job_that_may_have_published_ends_only_when_its_destination_can_be_read(yard):
    yard.run_until("publish")
    fail_for(yard, 1000, "publish")
    fail_for(yard, 1000, "abandon")
    assert yard.job.status == "running"
    yard.reap_after(LONGEST_REST_SECONDS)
    yard.ledger.commit(yard.claim(), OUTCOME)
    assert (yard.job.status, yard.job.error, yard.job.output.uri) == ("succeeded", None, "/out")
