"""Whose unit goes to which worker, and when. One suite for both stores."""

from concurrent.futures import ThreadPoolExecutor

from tests.workers.scripted_units import SCHEDULE, new_context
from weighbridge_workers.queueing import LONGEST_REMINDER_SECONDS
from weighbridge_workers.records import Idempotency
from weighbridge_workers.roster import new_worker
from weighbridge_workers.transitions import LEASE_SECONDS

LARGE = {"stages": [{"name": "convert", "unit_bytes": [1] * 500}, SCHEDULE["stages"][-1]]}
AUTO = {"stages": [{"name": "generate", "unit_bytes": [1], "prefers_gpu": True}]}


def depths(simulation):
    return [(queue.waiting, queue.running) for queue in simulation.ledger.roster.queues()]


def test_one_job_fills_every_free_worker(simulation):
    simulation.ledger.commit(simulation.claim(), LARGE)
    assert [simulation.claim().unit.number for _ in range(64)] == list(range(64))
    assert depths(simulation) == [(436, 64), (0, 0)]
    simulation.ledger.cancel(simulation.id)
    assert depths(simulation) == [(0, 64), (0, 0)]


def test_a_small_job_passes_a_large_one(simulation):
    simulation.ledger.commit(simulation.claim(), LARGE)
    small = simulation.ledger.submit(new_context()).id
    while not simulation.ledger.job(small).finished_at:
        simulation.run_one()
    assert 0 < simulation.job.progress.done_bytes <= 10


def test_auto_goes_to_a_live_gpu_worker_and_falls_back_when_it_dies(simulation):
    simulation.ledger.roster.announce(new_worker(["gpu"], 1))
    simulation.ledger.commit(simulation.claim(), AUTO)
    simulation.reap_after(LEASE_SECONDS - 1)
    assert [message.queue for message in simulation.queues] == ["gpu"]
    simulation.reap_after(6)
    assert [message.queue for message in simulation.queues] == ["gpu", "cpu"]
    assert depths(simulation) == [(1, 0), (0, 0)]


def test_auto_does_not_wait_for_a_gpu_worker_that_has_left(simulation):
    worker = new_worker(["gpu"], 1)
    simulation.ledger.roster.announce(worker)
    simulation.ledger.roster.retire(worker)
    simulation.ledger.commit(simulation.claim(), AUTO)
    assert [message.queue for message in simulation.queues] == ["cpu"]


def test_a_job_that_needs_a_gpu_says_what_it_waits_for(simulation):
    simulation.run_until("generate")
    simulation.reap_after(60)
    assert (simulation.job.waiting_for.code, simulation.job.waiting_for.queue) == (
        "no_worker",
        "gpu",
    )
    simulation.ledger.roster.announce(worker := new_worker(["gpu"], 1))
    assert simulation.job.waiting_for.code == "free_worker"
    simulation.ledger.claim(simulation.queues.pop().unit, worker.id)
    assert simulation.job.waiting_for is None
    (running,) = simulation.ledger.roster.fleet().workers[0].running
    assert (running.job_id, running.stage) == (simulation.id, "generate")


def test_a_loss_is_made_good_in_a_queue_that_never_empties(simulation, monkeypatch):
    simulation.queues.clear()
    monkeypatch.setattr(simulation.queues, "empty_queues", lambda: ())
    for _ in range(int(2 * LONGEST_REMINDER_SECONDS / 10)):
        simulation.reap_after(10)
    assert simulation.waiting == ["plan"]


def test_rivals_under_one_key_get_one_job(simulation):
    key = Idempotency(key="k", request="r")
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda _: simulation.ledger.submit(new_context(), key), range(32)))
    assert len({job.id for job in jobs}) == 1
    assert (simulation.waiting, depths(simulation)[0]) == (["plan", "plan"], (2, 0))
