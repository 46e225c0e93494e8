"""In embedded mode, the ledger is stored in SQLite."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from weighbridge.contract.job import Event, Worker
from weighbridge.stages.protocol import UnitResult
from weighbridge_workers.records import Change, JobRecord, UnitName, read_record, readable_records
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
CREATE TABLE IF NOT EXISTS chores (id TEXT PRIMARY KEY, due REAL NOT NULL);
CREATE INDEX IF NOT EXISTS chores_by_due ON chores (due);
CREATE TABLE IF NOT EXISTS events (
    id TEXT, number INTEGER, event TEXT NOT NULL, PRIMARY KEY (id, number)
);
CREATE TABLE IF NOT EXISTS counts (name TEXT PRIMARY KEY, amount REAL NOT NULL);
"""
_COUNTED_JOBS_PER_TAG = 1000


class SqliteStore:
    """Threads share one connection. Without a path, the records last as long as the process."""

    def __init__(self, path: Path | None = None) -> None:
        self._lock = threading.Lock()
        self._workers: dict[str, tuple[Worker, float]] = {}  # They end with the process.
        try:
            self._database = sqlite3.connect(
                path or ":memory:", isolation_level=None, check_same_thread=False
            )
            self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise LedgerUnavailableError(error) from error

    def now(self) -> float:
        return time.time()

    def last_loss(self) -> float:
        return 0  # A commit is on the disk before it returns.

    def note_lost_job(self, job_id: str) -> None:
        """Does nothing, as a record cannot go without its entries in those lists."""

    def recount(self) -> None:
        """Does nothing, as a record and its counts are only ever written together."""

    def missing(self, job_ids: Sequence[str]) -> list[str]:
        return [i for i in job_ids if not self._select("SELECT id FROM jobs WHERE id = ?", i)]

    def insert(self, change: Change) -> JobRecord:
        record = change.record
        with self._transaction():
            existing = self._database.execute(
                "SELECT record FROM jobs WHERE id IN (?, (SELECT id FROM tags WHERE tag = ?))",
                (record.context.id, record.idempotency.tag if record.idempotency else None),
            ).fetchone()
            if existing:
                return read_record(existing[0])
            self._write(change, old_tags=set())
        return record

    def delete(self, record: JobRecord) -> None:
        job_id = record.context.id
        with self._transaction():
            for table in ("jobs", "results", "chores", "events"):
                self._database.execute(f"DELETE FROM {table} WHERE id = ?", (job_id,))
            self._untag(job_id, record.tags())

    def get(self, job_id: str) -> JobRecord:
        with self._transaction():
            text = self._read(job_id)
        return read_record(text)

    def update(self, job_id: str, step: Callable[[Change], T]) -> T:
        with self._transaction():
            change = Change(read_record(self._read(job_id)), self.now())
            old_tags = change.record.tags()
            answer = step(change)
            self._write(change, old_tags)
        return answer

    def results(self, job_id: str) -> dict[UnitName, UnitResult]:
        rows = self._select("SELECT stage, number, result FROM results WHERE id = ?", job_id)
        return {
            UnitName(job_id, stage, int(number)): json.loads(result)
            for stage, number, result in rows
        }

    def events(self, job_id: str, after: int, limit: int) -> list[Event]:
        query = "SELECT event FROM events WHERE id = ? AND number > ? ORDER BY number LIMIT ?"
        rows = self._select(query, job_id, after, limit)
        return [Event.model_validate_json(text) for (text,) in rows]

    def tagged(self, tag: str, before: str | None, limit: int) -> list[JobRecord]:
        rows = self._select(
            "SELECT record FROM tags JOIN jobs USING (id)"
            " WHERE tag = ? AND tags.id < ? ORDER BY tags.id DESC LIMIT ?",
            tag,
            before or "~",  # A tilde sorts after every id.
            limit,
        )
        return readable_records(text for (text,) in rows)

    def rarest(self, tags: Sequence[str]) -> str:
        # Counting takes time in proportion, so it stops early: the tag whose newest jobs reach
        # furthest back is the rarest where a listing looks.
        query = "SELECT id FROM tags WHERE tag = ? ORDER BY id DESC LIMIT ?"
        query = f"SELECT count(*), min(id) FROM ({query})"
        return min(tags, key=lambda tag: self._select(query, tag, _COUNTED_JOBS_PER_TAG)[0])

    def overdue(self, limit: int, ended: bool = False) -> list[str]:
        table = "chores" if ended else "jobs"
        query = f"SELECT id FROM {table} WHERE due <= ? ORDER BY due LIMIT ?"
        return [job_id for (job_id,) in self._select(query, self.now(), limit)]

    def unfinished(self) -> list[str]:
        return [job_id for (job_id,) in self._select("SELECT id FROM jobs WHERE due IS NOT NULL")]

    def counts(self) -> dict[str, float]:
        return {name: float(amount) for name, amount in self._select("SELECT * FROM counts")}

    def add_counts(self, counts: Mapping[str, float]) -> None:
        with self._transaction():
            self._add_counts(counts)

    def put_worker(self, worker: Worker, until: float) -> None:
        self._workers[worker.id] = worker, until

    def workers(self) -> list[Worker]:
        return [worker for worker, until in list(self._workers.values()) if until >= self.now()]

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

    def _add_counts(self, counts: Mapping[str, float]) -> None:
        self._database.executemany(
            "INSERT INTO counts VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET amount = amount + excluded.amount",
            [(name, amount) for name, amount in counts.items() if amount],
        )

    def _untag(self, job_id: str, tags: set[str]) -> None:
        self._database.executemany(
            "DELETE FROM tags WHERE tag = ? AND id = ?", [(tag, job_id) for tag in tags]
        )

    def _write(self, change: Change, old_tags: set[str]) -> None:
        record, database = change.record, self._database
        job_id, tags, ended = record.context.id, record.tags(), record.finished_at is not None
        row = job_id, None if ended else record.due, record.model_dump_json()
        database.execute("REPLACE INTO jobs VALUES (?, ?, ?)", row)
        if change.is_restored:
            database.execute("DELETE FROM events WHERE id = ?", (job_id,))
        self._untag(job_id, old_tags - tags)
        database.executemany(
            "INSERT INTO tags VALUES (?, ?)", [(tag, job_id) for tag in tags - old_tags]
        )
        database.executemany(
            "INSERT INTO results VALUES (?, ?, ?, ?)",
            [(*name, json.dumps(result)) for name, result in change.results.items()],
        )
        database.executemany(
            "INSERT INTO events VALUES (?, ?, ?)",
            [(job_id, event.number, event.model_dump_json()) for event in change.events],
        )
        self._add_counts(change.counts)
        if ended:
            database.execute("DELETE FROM results WHERE id = ?", (job_id,))
            database.execute("DELETE FROM chores WHERE id = ?", (job_id,))
            if record.due is not None:
                database.execute("INSERT INTO chores VALUES (?, ?)", (job_id, record.due))
