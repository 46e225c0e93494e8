"""A ledger whose queues, clock and workers a test plays."""

import redis

from tests.workers.scripted_units import OUTCOME, SCHEDULE, new_context
from weighbridge.contract.errors import TransientError
from weighbridge.contract.job import Failure
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import QUEUES
from weighbridge_workers.stores.sqlite import SqliteStore

FAULT = Failure(code="truncated", message="a shard is cut short")


class MemoryQueues(list):
    is_down = False

    def send(self, messages):
        if self.is_down:
            raise TransientError("down", "the broker is down")
        self.extend(messages)

    def empty_queues(self):
        return set(QUEUES) - {message.queue for message in self}


class Simulation:
    """A simulation starts with one job."""

    def __init__(self, store, monkeypatch):
        self.now = 1_800_000_000.0
        monkeypatch.setattr(SqliteStore, "now", lambda _: self.now)
        monkeypatch.setattr(redis.Redis, "time", lambda _: (self.now, 0))
        self.queues = MemoryQueues()
        self.ledger = Ledger(store, self.queues)
        self.id = self.ledger.submit(new_context()).id

    @property
    def job(self):
        return self.ledger.job(self.id)

    @property
    def waiting(self):
        return [message.unit.stage for message in self.queues]

    def claim(self):
        return self.ledger.claim(self.queues.pop(0).unit)

    def run_one(self):
        claim = self.claim()
        result = {"plan": SCHEDULE, "publish": OUTCOME}.get(claim.unit.stage, {})
        assert self.ledger.commit(claim, result)

    def run_until(self, stage=None):
        while self.queues and self.waiting[0] != stage:
            self.run_one()

    def reap_after(self, seconds):
        self.now += seconds
        self.ledger.reap(expire_leases=True)
