"""A stage whose units need each other, and whose first lane starts early."""

import json
import random

import pytest

from tests.workers.scripted_units import OUTCOME
from tests.workers.simulation import FAULT
from weighbridge_workers.records import JobRecord
from weighbridge_workers.transitions import LEASE_SECONDS

# Units 1, 3 and 5 are the early lane, 2, 4 and 6 the other one, and 0 ends the stage.
SCHEDULE = {
    "stages": [
        {"name": "convert", "unit_bytes": [10, 10]},
        {"name": "check", "unit_bytes": [10]},
        {"name": "generate", "unit_bytes": [10] * 7, "lanes": 2, "early_lanes": [0]},
        {"name": "publish", "unit_bytes": [0]},
    ]
}
NEEDS = {0: [5, 6], 1: [], 2: [], 3: [1], 4: [2], 5: [3], 6: [4]}


@pytest.fixture
def planned(simulation):
    simulation.ledger.commit(simulation.claim(), SCHEDULE)
    return simulation


def claim_all(simulation):
    claims = [simulation.claim() for _ in iter(lambda: bool(simulation.queues), False)]
    return {(claim.unit.stage, claim.unit.number): claim for claim in claims if claim}


def commit(simulation, claim):
    result = OUTCOME if claim.unit.stage == "publish" else {"of": claim.unit.number}
    return simulation.ledger.commit(claim, result)


def test_the_early_lane_runs_beside_the_conversion(planned):
    running = claim_all(planned)
    assert list(running) == [("convert", 0), ("convert", 1), ("generate", 1)]
    planned.ledger.renew(running["generate", 1], 4)
    assert (planned.job.progress.stage, planned.job.progress.done_bytes) == ("convert", 4)
    for number in (1, 3, 5):
        assert commit(planned, running.pop(("generate", number)))
        running |= claim_all(planned)
    assert list(running) == [("convert", 0), ("convert", 1)]


@pytest.mark.parametrize("seed", range(8))
def test_units_in_any_order_and_with_faults_get_what_they_need(planned, seed):
    choices, running, done, lost = random.Random(seed), {}, [], set()
    while not planned.job.finished_at:
        running |= claim_all(planned)
        name = choices.choice(sorted(running))
        claim = running.pop(name)
        if name not in lost and choices.random() < 0.3:
            lost.add(name)
            planned.now += LEASE_SECONDS + 1
            assert all(planned.ledger.renew(other, 0) for other in running.values())
            planned.reap_after(0)
            assert not commit(planned, claim)
            continue
        if name[0] == "generate":
            results = planned.ledger.earlier_results(claim.unit, claim.needs)
            given = {n: each["of"] for n, each in enumerate(results.get("generate", ())) if each}
            assert given == {number: number for number in NEEDS[name[1]]}
            assert name[1] % 2 or ("check", 0) in done
        assert commit(planned, claim)
        done.append(name)
    progress = planned.job.progress
    assert (planned.job.status, progress.done_bytes, progress.total_bytes) == (
        "succeeded",
        100,
        100,
    )
    assert len(done) == len(set(done)) == 11
    assert [(q.waiting, q.running) for q in planned.ledger.roster.queues()] == [(0, 0), (0, 0)]


def test_a_cancel_stops_the_early_lane(planned):
    running = claim_all(planned)
    planned.ledger.cancel(planned.id)
    for claim in running.values():
        assert not planned.ledger.renew(claim, 0)
        planned.ledger.hand_back(claim)
    planned.run_until()
    assert planned.job.status == "cancelled"
    assert [(q.waiting, q.running) for q in planned.ledger.roster.queues()] == [(0, 0), (0, 0)]


def test_an_early_unit_that_fails_for_good_fails_the_job(planned):
    running = claim_all(planned)
    planned.ledger.fail(running.pop(("generate", 1)), FAULT, "never")
    assert not planned.queues  # `abandon` waits for the shards.
    for claim in running.values():
        planned.ledger.hand_back(claim)
    planned.run_until()
    assert (planned.job.status, planned.job.error) == ("failed", FAULT)


def test_early_work_that_an_older_release_has_passed_over_is_dropped(planned):
    record = json.loads(planned.ledger.store.get(planned.id).model_dump_json())
    *_, generate, publish = record["later_stages"]
    record |= {"stage": generate, "later_stages": [publish]}
    record = JobRecord.model_validate(record)
    assert record.early_work and record.works == [record]
