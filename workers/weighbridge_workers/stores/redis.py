"""In cluster mode, the ledger is stored in Redis under these keys.

weighbridge:job:ID      the record, as JSON
weighbridge:results:ID  a hash of its units' results
weighbridge:events:ID   a list of its events
weighbridge:tag:TAG     a sorted set of ids, all with score 0, so that they sort as text
weighbridge:due         a sorted set of unfinished jobs, by when the reaper should look at them
weighbridge:chores      the same for ended jobs and their follow-ups
weighbridge:counts      a hash of the queues' depths and of the metrics' totals
weighbridge:workers     a sorted set of worker ids, by when each counts as dead
weighbridge:worker:ID   a worker, as JSON
weighbridge:writer:ID   how many writes one process has made, by which it notices lost ones
weighbridge:lost_at     when a loss was last noticed
"""

import json
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weighbridge.contract.job import Event, Worker
from weighbridge.stages.protocol import UnitResult
from weighbridge_workers.records import (
    UNFINISHED_JOBS,
    Change,
    JobRecord,
    UnitName,
    read_record,
    readable_records,
)
from weighbridge_workers.stores.protocol import T, UnknownJobError
from weighbridge_workers.stores.redis_connection import (
    PREFIX,
    check_setup,
    connect,
    reporting_outages,
)

_DUE = f"{PREFIX}due"
_FOLLOW_UPS = f"{PREFIX}chores"
_COUNTS = f"{PREFIX}counts"
_WORKERS = f"{PREFIX}workers"
_LOST_AT = f"{PREFIX}lost_at"
_WORKER_KEY_SECONDS = 3600
_WRITER_KEY_SECONDS = 86_400
_KEYS_PER_CALL = 1000

_log = logging.getLogger(__name__)


class RedisStore:
    def __init__(self, url: str) -> None:
        self._client = connect(url)
        self._writer = secrets.token_hex(8)
        self._writes, self._wrote_at = 0, float("-inf")

    def check_setup(self) -> None:
        check_setup(self._client)

    def last_loss(self) -> float:
        self._transact(lambda pipeline: None)
        with reporting_outages(self._client):
            return float(self._client.get(_LOST_AT) or 0)

    def note_lost_job(self, job_id: str) -> None:
        with reporting_outages(self._client):
            self._client.set(_LOST_AT, _clock(self._client))
            for index in (_DUE, _FOLLOW_UPS):
                self._client.zrem(index, job_id)

    def recount(self) -> None:
        def attempt(pipeline: Any) -> None:
            counts = pipeline.hgetall(_COUNTS)
            job_ids = pipeline.zrange(_DUE, 0, -1)
            if float(counts.get(UNFINISHED_JOBS, 0)) == len(job_ids):
                pipeline.unwatch()
                return
            load: Counter[str] = Counter()
            for text in filter(None, (pipeline.get(_job_key(job_id)) for job_id in job_ids)):
                for record in readable_records([text]):
                    load.update(record.work_counts())
            stale = [name for name in counts if name.startswith(("waiting/", "running/"))]
            pipeline.multi()
            pipeline.hdel(_COUNTS, UNFINISHED_JOBS, *stale)
            _add_counts(pipeline, load)

        self._transact(attempt, _COUNTS)

    def missing(self, job_ids: Sequence[str]) -> list[str]:
        found: list[int] = []
        with reporting_outages(self._client), self._client.pipeline(transaction=False) as pipeline:
            for start in range(0, len(job_ids), _KEYS_PER_CALL):
                for job_id in job_ids[start : start + _KEYS_PER_CALL]:
                    pipeline.exists(_job_key(job_id))
                found += pipeline.execute()
        return [job_id for job_id, exists in zip(job_ids, found, strict=True) if not exists]

    def now(self) -> float:
        with reporting_outages(self._client):
            return _clock(self._client)

    def insert(self, change: Change) -> JobRecord:
        record = change.record
        key_tags = [_tag_key(record.idempotency.tag)] if record.idempotency else []

        def attempt(pipeline: Any) -> JobRecord:
            if pipeline.exists(_job_key(record.context.id)):
                return _read(pipeline, record.context.id)
            for tag in key_tags:
                for job_id in pipeline.zrange(tag, 0, -1):
                    if pipeline.exists(_job_key(job_id)):  # Eviction leaves a job's tags behind.
                        return _read(pipeline, job_id)
            pipeline.multi()
            _write(pipeline, change, old_tags=set())
            return record

        return self._transact(attempt, _job_key(record.context.id), *key_tags)

    def delete(self, record: JobRecord) -> None:
        job_id = record.context.id
        # A full Redis refuses every transaction, and these deletions are what makes room in it.
        with reporting_outages(self._client), self._client.pipeline(transaction=False) as pipeline:
            pipeline.delete(_job_key(job_id), _results_key(job_id), _events_key(job_id))
            for index in (_DUE, _FOLLOW_UPS, *map(_tag_key, record.tags())):
                pipeline.zrem(index, job_id)
            pipeline.execute()

    def get(self, job_id: str) -> JobRecord:
        with reporting_outages(self._client):
            return _read(self._client, job_id)

    def update(self, job_id: str, step: Callable[[Change], T]) -> T:
        def attempt(pipeline: Any) -> T:
            change = Change(_read(pipeline, job_id), _clock(pipeline))
            old_tags = change.record.tags()
            answer = step(change)
            pipeline.multi()
            _write(pipeline, change, old_tags)
            return answer

        return self._transact(attempt, _job_key(job_id))

    def _transact(self, attempt: Callable[[Any], T], *keys: str) -> T:
        """Runs a transaction that also counts this process's writes, to notice lost ones."""
        writer_key = f"{PREFIX}writer:{self._writer}-{os.getpid()}"
        is_recent = time.time() - self._wrote_at < _WRITER_KEY_SECONDS / 2
        acknowledged = self._writes if is_recent else 0
        answers: list[T] = []

        def counted(pipeline: Any) -> None:
            answers.append(attempt(pipeline))
            if not pipeline.explicit_transaction:
                pipeline.multi()
            pipeline.incr(writer_key).expire(writer_key, _WRITER_KEY_SECONDS)

        # redis-py starts again when another wrote first, and when the reply to EXEC was lost.
        # A step that thus runs twice is refused the second time, and the reaper makes up for it.
        with reporting_outages(self._client):
            *_, writes, _ = self._client.transaction(counted, *keys)
            if writes <= acknowledged:
                _log.error("Redis has lost writes that it had acknowledged")
                self._client.set(_LOST_AT, _clock(self._client))
        self._writes, self._wrote_at = writes, time.time()
        return answers[-1]

    def results(self, job_id: str) -> dict[UnitName, UnitResult]:
        with reporting_outages(self._client):
            fields = self._client.hgetall(_results_key(job_id))
        results = {}
        for field, text in fields.items():
            stage, _, number = field.rpartition("/")
            results[UnitName(job_id, stage, int(number))] = json.loads(text)
        return results

    def events(self, job_id: str, after: int, limit: int) -> list[Event]:
        with reporting_outages(self._client):
            texts = self._client.lrange(_events_key(job_id), after, after + limit - 1)
        return [Event.model_validate_json(text) for text in texts]

    def tagged(self, tag: str, before: str | None, limit: int) -> list[JobRecord]:
        with reporting_outages(self._client):
            newest = f"({before}" if before else "+"
            ids = self._client.zrevrangebylex(_tag_key(tag), newest, "-", start=0, num=limit)
            texts = self._client.mget(map(_job_key, ids)) if ids else []
        return readable_records(filter(None, texts))

    def rarest(self, tags: Sequence[str]) -> str:
        with reporting_outages(self._client):
            return min(tags, key=lambda tag: int(self._client.zcard(_tag_key(tag))))

    def overdue(self, limit: int, ended: bool = False) -> list[str]:
        with reporting_outages(self._client):
            index = _FOLLOW_UPS if ended else _DUE
            return list(self._client.zrangebyscore(index, "-inf", self.now(), 0, limit))

    def unfinished(self) -> list[str]:
        with reporting_outages(self._client):
            return list(self._client.zrange(_DUE, 0, -1))

    def counts(self) -> dict[str, float]:
        with reporting_outages(self._client):
            return {name: float(text) for name, text in self._client.hgetall(_COUNTS).items()}

    def add_counts(self, counts: Mapping[str, float]) -> None:
        with reporting_outages(self._client):
            _add_counts(self._client, counts)

    def put_worker(self, worker: Worker, until: float) -> None:
        def attempt(pipeline: Any) -> None:
            pipeline.multi()
            pipeline.set(_worker_key(worker.id), worker.model_dump_json(), ex=_WORKER_KEY_SECONDS)
            pipeline.zadd(_WORKERS, {worker.id: until})
            pipeline.zremrangebyscore(_WORKERS, "-inf", until - _WORKER_KEY_SECONDS)

        self._transact(attempt)

    def workers(self) -> list[Worker]:
        with reporting_outages(self._client):
            ids = self._client.zrangebyscore(_WORKERS, self.now(), "+inf")
            texts = self._client.mget(map(_worker_key, ids)) if ids else []
        return [Worker.model_validate_json(text) for text in texts if text]

    def close(self) -> None:
        self._client.close()


def _job_key(job_id: str) -> str:
    return f"{PREFIX}job:{job_id}"


def _results_key(job_id: str) -> str:
    return f"{PREFIX}results:{job_id}"


def _events_key(job_id: str) -> str:
    return f"{PREFIX}events:{job_id}"


def _worker_key(worker_id: str) -> str:
    return f"{PREFIX}worker:{worker_id}"


def _tag_key(tag: str) -> str:
    return f"{PREFIX}tag:{tag}"


def _clock(client: Any) -> float:
    seconds, microseconds = client.time()
    return float(seconds + microseconds / 1e6)


def _read(client: Any, job_id: str) -> JobRecord:
    text = client.get(_job_key(job_id))
    if text is None:
        raise UnknownJobError(job_id)
    return read_record(text)


def _add_counts(client: Any, counts: Mapping[str, float]) -> None:
    for name, amount in counts.items():
        if amount:
            client.hincrbyfloat(_COUNTS, name, amount)


def _write(pipeline: Any, change: Change, old_tags: set[str]) -> None:
    record = change.record
    job_id, tags, due = record.context.id, record.tags(), record.due
    pipeline.set(_job_key(job_id), record.model_dump_json())
    if change.is_restored:
        pipeline.delete(_results_key(job_id), _events_key(job_id))
    for tag in old_tags - tags:
        pipeline.zrem(_tag_key(tag), job_id)
    for tag in tags - old_tags:
        pipeline.zadd(_tag_key(tag), {job_id: 0})
    for name, result in change.results.items():
        pipeline.hset(_results_key(job_id), f"{name.stage}/{name.number}", json.dumps(result))
    for event in change.events:
        pipeline.rpush(_events_key(job_id), event.model_dump_json())
    _add_counts(pipeline, change.counts)
    index = _DUE
    if record.finished_at is not None:
        index = _FOLLOW_UPS
        pipeline.zrem(_DUE, job_id)
        pipeline.delete(_results_key(job_id))
    if due is None:
        pipeline.zrem(index, job_id)
    else:
        pipeline.zadd(index, {job_id: due})
