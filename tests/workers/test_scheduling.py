"""Whose unit goes to which worker, and when. One suite for both stores."""

from concurrent.futures import ThreadPoolExecutor

from tests.workers.scripted_units import SCHEDULE, new_context
from weighbridge_workers.line import LONGEST_REMINDER_SECONDS
from weighbridge_workers.records import Idempotency
from weighbridge_workers.roster import new_worker
from weighbridge_workers.transitions import LEASE_SECONDS

LARGE = {"stages": [{"name": "convert", "unit_bytes": [1] * 500}, SCHEDULE["stages"][-1]]}
AUTO = {"stages": [{"name": "generate", "unit_bytes": [1], "prefers_gpu": True}]}


def depths(yard):
    return [(queue.waiting, queue.running) for queue in yard.ledger.roster.queues()]


def test_one_job_fills_every_free_worker(yard):
    yard.ledger.commit(yard.claim(), LARGE)
    assert [yard.claim().unit.number for _ in range(64)] == list(range(64))
    assert depths(yard) == [(436, 64), (0, 0)]
    yard.ledger.cancel(yard.id)
    assert depths(yard) == [(0, 64), (0, 0)]


def test_a_small_job_passes_a_large_one(yard):
    yard.ledger.commit(yard.claim(), LARGE)
    small = yard.ledger.submit(new_context()).id
    while not yard.ledger.job(small).finished_at:
        yard.run_one()
    assert 0 < yard.job.progress.done_bytes <= 10


def test_auto_goes_to_a_live_gpu_worker_and_falls_back_when_it_dies(yard):
    yard.ledger.roster.announce(new_worker(["gpu"], 1))
    yard.ledger.commit(yard.claim(), AUTO)
    yard.reap_after(LEASE_SECONDS - 1)
    assert [message.queue for message in yard.line] == ["gpu"]
    yard.reap_after(6)
    assert [message.queue for message in yard.line] == ["gpu", "cpu"]
    assert depths(yard) == [(1, 0), (0, 0)]


def test_auto_does_not_wait_for_a_gpu_worker_that_has_left(yard):
    worker = new_worker(["gpu"], 1)
    yard.ledger.roster.announce(worker)
    yard.ledger.roster.retire(worker)
    yard.ledger.commit(yard.claim(), AUTO)
    assert [message.queue for message in yard.line] == ["cpu"]


def test_a_job_that_needs_a_gpu_says_what_it_waits_for(yard):
    yard.run_until("generate")
    yard.reap_after(60)
    assert (yard.job.waiting_for.code, yard.job.waiting_for.queue) == ("no_worker", "gpu")
    yard.ledger.roster.announce(worker := new_worker(["gpu"], 1))
    assert yard.job.waiting_for.code == "free_worker"
    yard.ledger.claim(yard.line.pop().unit, worker.id)
    assert yard.job.waiting_for is None
    (running,) = yard.ledger.roster.fleet().workers[0].running
    assert (running.job_id, running.stage) == (yard.id, "generate")


def test_a_loss_is_made_good_in_a_queue_that_never_empties(yard, monkeypatch):
    yard.line.clear()
    monkeypatch.setattr(yard.line, "empty_queues", lambda: ())
    for _ in range(int(2 * LONGEST_REMINDER_SECONDS / 10)):
        yard.reap_after(10)
    assert yard.waiting == ["plan"]


def test_rivals_under_one_key_get_one_job(yard):
    key = Idempotency(key="k", request="r")
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda _: yard.ledger.submit(new_context(), key), range(32)))
    assert len({job.id for job in jobs}) == 1
    assert (yard.waiting, depths(yard)[0]) == (["plan", "plan"], (2, 0))
