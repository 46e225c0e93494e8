"""The ledger's store in cluster mode.

weighbridge:job:ID      the record, as JSON
weighbridge:results:ID  a hash of its units' results
weighbridge:events:ID   a list of its events
weighbridge:tag:TAG     a sorted set of ids, all with score 0, so that they sort as text
weighbridge:due         a sorted set of unfinished jobs, by when the reaper should look at them
weighbridge:chores      the same for ended jobs and their chores
weighbridge:counts      a hash of the queues' depths and of the metrics' totals
weighbridge:workers     a sorted set of worker ids, by when each counts as dead
weighbridge:worker:ID   a worker, as JSON
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import redis

from weighbridge.errors import RequestError
from weighbridge.job import Event, Worker
from weighbridge.stages.protocol import UnitResult
from weighbridge_workers.records import Change, JobRecord, UnitName, read_record, readable_records
from weighbridge_workers.stores.protocol import LedgerUnavailableError, T, UnknownJobError

PREFIX = "weighbridge:"
TIMEOUT_SECONDS = 5
_DUE = f"{PREFIX}due"
_CHORES = f"{PREFIX}chores"
_COUNTS = f"{PREFIX}counts"
_WORKERS = f"{PREFIX}workers"
_WORKER_KEY_SECONDS = 3600


def connect(url: str) -> Any:
    """Typed as `Any` because redis-py declares each reply as a value or an awaitable."""
    try:
        return redis.Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
        )
    except ValueError:
        # The URL may hold a password, and the parser's message may quote it.
        message = "the Redis URL must look like redis://[:password@]host:port/0"
        raise RequestError("invalid_setting", message) from None


@contextmanager
def reporting_outages() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise LedgerUnavailableError(error) from error


class RedisStore:
    def __init__(self, url: str) -> None:
        self._client = connect(url)

    def now(self) -> float:
        with reporting_outages():
            return _clock(self._client)

    def insert(self, change: Change) -> JobRecord:
        record = change.record
        key_tags = [_tag_key(record.idempotency.tag)] if record.idempotency else []

        def attempt(pipeline: Any) -> JobRecord:
            if pipeline.exists(_job_key(record.context.id)):
                return _read(pipeline, record.context.id)
            if rivals := [job_id for tag in key_tags for job_id in pipeline.zrange(tag, 0, 0)]:
                return _read(pipeline, rivals[0])
            pipeline.multi()
            _write(pipeline, change, old_tags=set())
            return record

        return self._transact(attempt, _job_key(record.context.id), *key_tags)

    def delete(self, record: JobRecord) -> None:
        job_id = record.context.id
        with reporting_outages(), self._client.pipeline() as pipeline:
            pipeline.delete(_job_key(job_id), _results_key(job_id), _events_key(job_id))
            for index in (_DUE, _CHORES, *map(_tag_key, record.tags())):
                pipeline.zrem(index, job_id)
            pipeline.execute()

    def get(self, job_id: str) -> JobRecord:
        with reporting_outages():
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
        # redis-py starts again when a rival wrote first, and also when the reply to EXEC was lost.
        # A step that thus runs twice is refused the second time, and the reaper makes up for it.
        with reporting_outages():
            answer: T = self._client.transaction(attempt, *keys, value_from_callable=True)
        return answer

    def results(self, job_id: str) -> dict[UnitName, UnitResult]:
        with reporting_outages():
            fields = self._client.hgetall(_results_key(job_id))
        results = {}
        for field, text in fields.items():
            stage, _, number = field.rpartition("/")
            results[UnitName(job_id, stage, int(number))] = json.loads(text)
        return results

    def events(self, job_id: str, after: int, limit: int) -> list[Event]:
        with reporting_outages():
            texts = self._client.lrange(_events_key(job_id), after, after + limit - 1)
        return [Event.model_validate_json(text) for text in texts]

    def tagged(self, tag: str, before: str | None, limit: int) -> list[JobRecord]:
        with reporting_outages():
            newest = f"({before}" if before else "+"
            ids = self._client.zrevrangebylex(_tag_key(tag), newest, "-", start=0, num=limit)
            texts = self._client.mget(map(_job_key, ids)) if ids else []
        return readable_records(filter(None, texts))

    def rarest(self, tags: Sequence[str]) -> str:
        with reporting_outages():
            return min(tags, key=lambda tag: int(self._client.zcard(_tag_key(tag))))

    def overdue(self, limit: int, ended: bool = False) -> list[str]:
        with reporting_outages():
            index = _CHORES if ended else _DUE
            return list(self._client.zrangebyscore(index, "-inf", self.now(), 0, limit))

    def unfinished(self) -> list[str]:
        with reporting_outages():
            return list(self._client.zrange(_DUE, 0, -1))

    def counts(self) -> dict[str, float]:
        with reporting_outages():
            return {name: float(text) for name, text in self._client.hgetall(_COUNTS).items()}

    def add_counts(self, counts: Mapping[str, float]) -> None:
        with reporting_outages():
            _add_counts(self._client, counts)

    def put_worker(self, worker: Worker, until: float) -> None:
        with reporting_outages(), self._client.pipeline() as pipeline:
            pipeline.set(_worker_key(worker.id), worker.model_dump_json(), ex=_WORKER_KEY_SECONDS)
            pipeline.zadd(_WORKERS, {worker.id: until})
            pipeline.zremrangebyscore(_WORKERS, "-inf", until - _WORKER_KEY_SECONDS)
            pipeline.execute()

    def workers(self) -> list[Worker]:
        with reporting_outages():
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
        index = _CHORES
        pipeline.zrem(_DUE, job_id)
        pipeline.delete(_results_key(job_id))
    if due is None:
        pipeline.zrem(index, job_id)
    else:
        pipeline.zadd(index, {job_id: due})
