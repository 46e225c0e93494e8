"""The ledger's store in embedded mode."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from weighbridge.stages.protocol import UnitResult
from weighbridge_workers.records import Change, JobRecord, UnitName
from weighbridge_workers.stores.protocol import LedgerUnavailableError, T, UnknownJobError

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, due REAL, record TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS jobs_by_due ON jobs (due) WHERE due IS NOT NULL;
CREATE TABLE IF NOT EXISTS tags (tag TEXT, id TEXT, PRIMARY KEY (tag, id)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS results (
    id TEXT, stage TEXT, number INTEGER, result TEXT NOT NULL, PRIMARY KEY (id, stage, number)
);
"""


class SqliteStore:
    """Threads share one connection. Without a path, the records last as long as the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(
                path or ":memory:", isolation_level=None, check_same_thread=False
            )
            self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise LedgerUnavailableError(error) from error

    def now(self) -> float:
        return time.time()

    def insert(self, record: JobRecord) -> None:
        with self._transaction():
            self._write(record, old_tags=set())

    def get(self, job_id: str) -> JobRecord:
        with self._transaction():
            text = self._read(job_id)
        return JobRecord.model_validate_json(text)

    def update(self, job_id: str, step: Callable[[Change], T]) -> T:
        with self._transaction():
            change = Change(JobRecord.model_validate_json(self._read(job_id)), self.now())
            old_tags = change.record.tags()
            answer = step(change)
            self._write(change.record, old_tags)
            self._database.executemany(
                "INSERT INTO results VALUES (?, ?, ?, ?)",
                [(*name, json.dumps(result)) for name, result in change.results.items()],
            )
        return answer

    def results(self, job_id: str) -> dict[UnitName, UnitResult]:
        rows = self._select("SELECT stage, number, result FROM results WHERE id = ?", job_id)
        return {
            UnitName(job_id, stage, int(number)): json.loads(result)
            for stage, number, result in rows
        }

    def tagged(self, tag: str, before: str | None, limit: int) -> list[JobRecord]:
        rows = self._select(
            "SELECT record FROM tags JOIN jobs USING (id)"
            " WHERE tag = ? AND tags.id < ? ORDER BY tags.id DESC LIMIT ?",
            tag,
            before or "~",  # sorts after every id
            limit,
        )
        return [JobRecord.model_validate_json(text) for (text,) in rows]

    def overdue(self) -> list[str]:
        rows = self._select("SELECT id FROM jobs WHERE due <= ? ORDER BY due", self.now())
        return [job_id for (job_id,) in rows]

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._lock, self._database:
                self._database.execute("BEGIN")
                yield
        except sqlite3.Error as error:
            raise LedgerUnavailableError(error) from error

    def _select(self, query: str, *values: str | float) -> list[tuple[str, ...]]:
        with self._transaction():
            return self._database.execute(query, values).fetchall()

    def _read(self, job_id: str) -> str:
        row = self._database.execute("SELECT record FROM jobs WHERE id = ?", (job_id,)).fetchone()
        if row is None:
            raise UnknownJobError(job_id)
        return str(row[0])

    def _write(self, record: JobRecord, old_tags: set[str]) -> None:
        job_id, tags = record.context.id, record.tags()
        self._database.execute(
            "REPLACE INTO jobs VALUES (?, ?, ?)", (job_id, record.due, record.model_dump_json())
        )
        self._database.executemany(
            "DELETE FROM tags WHERE tag = ? AND id = ?", [(tag, job_id) for tag in old_tags - tags]
        )
        self._database.executemany(
            "INSERT INTO tags VALUES (?, ?)", [(tag, job_id) for tag in tags - old_tags]
        )
