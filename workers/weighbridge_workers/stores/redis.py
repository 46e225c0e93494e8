"""The ledger's store in cluster mode.

weighbridge:job:ID      the record, as JSON
weighbridge:results:ID  a hash of its units' results
weighbridge:tag:TAG     a sorted set of ids, all with score 0, so that they sort as text
weighbridge:due         a sorted set of unfinished jobs, by when the reaper should look at them
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import redis

from weighbridge.errors import RequestError
from weighbridge.stages.protocol import UnitResult
from weighbridge_workers.records import Change, JobRecord, UnitName
from weighbridge_workers.stores.protocol import LedgerUnavailableError, T, UnknownJobError

PREFIX = "weighbridge:"
TIMEOUT_SECONDS = 5
_DUE = f"{PREFIX}due"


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

    def insert(self, record: JobRecord) -> None:
        with reporting_outages(), self._client.pipeline() as pipeline:
            _write(pipeline, record, old_tags=set())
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
            _write(pipeline, change.record, old_tags)
            for name, result in change.results.items():
                field = f"{name.stage}/{name.number}"
                pipeline.hset(_results_key(job_id), field, json.dumps(result))
            return answer

        # redis-py starts again when a rival wrote first, and also when the reply to EXEC was lost.
        # A step that thus runs twice is refused the second time, and the reaper makes up for it.
        with reporting_outages():
            answer: T = self._client.transaction(
                attempt, _job_key(job_id), value_from_callable=True
            )
        return answer

    def results(self, job_id: str) -> dict[UnitName, UnitResult]:
        with reporting_outages():
            fields = self._client.hgetall(_results_key(job_id))
        results = {}
        for field, text in fields.items():
            stage, _, number = field.rpartition("/")
            results[UnitName(job_id, stage, int(number))] = json.loads(text)
        return results

    def tagged(self, tag: str, before: str | None, limit: int) -> list[JobRecord]:
        with reporting_outages():
            newest = f"({before}" if before else "+"
            ids = self._client.zrevrangebylex(_tag_key(tag), newest, "-", start=0, num=limit)
            texts = self._client.mget(map(_job_key, ids)) if ids else []
        return [JobRecord.model_validate_json(text) for text in texts]

    def overdue(self) -> list[str]:
        with reporting_outages():
            return list(self._client.zrangebyscore(_DUE, "-inf", self.now()))

    def close(self) -> None:
        self._client.close()


def _job_key(job_id: str) -> str:
    return f"{PREFIX}job:{job_id}"


def _results_key(job_id: str) -> str:
    return f"{PREFIX}results:{job_id}"


def _tag_key(tag: str) -> str:
    return f"{PREFIX}tag:{tag}"


def _clock(client: Any) -> float:
    seconds, microseconds = client.time()
    return float(seconds + microseconds / 1e6)


def _read(client: Any, job_id: str) -> JobRecord:
    text = client.get(_job_key(job_id))
    if text is None:
        raise UnknownJobError(job_id)
    return JobRecord.model_validate_json(text)


def _write(pipeline: Any, record: JobRecord, old_tags: set[str]) -> None:
    job_id, tags, due = record.context.id, record.tags(), record.due
    pipeline.set(_job_key(job_id), record.model_dump_json())
    for tag in old_tags - tags:
        pipeline.zrem(_tag_key(tag), job_id)
    for tag in tags - old_tags:
        pipeline.zadd(_tag_key(tag), {job_id: 0})
    if due is None:
        pipeline.zrem(_DUE, job_id)
    else:
        pipeline.zadd(_DUE, {job_id: due})
