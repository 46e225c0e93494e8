"""Keeps a service busy as a blind pipeline would, and audits what came of it."""

import hashlib
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime

import httpx

import weighbridge
from tests.servers import wait_until
from weighbridge.errors import StorageError
from weighbridge.storage.locations import join, open_folder

TARGETS = [
    {"format": "fp8", "max_shard_size": 40_000},
    {"format": "torch", "dtype": "float32", "max_shard_size": 200_000},
    {"format": "torch", "container": "pt"},
]
# What the faults may do to a job. Any other failure is a defect.
FAIR_FAILURES = {"no_space", "storage_unavailable", "unit_crashed", "worker_lost"}
JOBS_AT_ONCE = 3


def weight_hashes(destination):
    folder = open_folder(destination)
    return {
        entry.name: hashlib.sha256(folder.open(entry).read_all()).hexdigest()
        for entry in folder.list().files
        if entry.name.endswith((".safetensors", ".pt"))
    }


class Pipeline:
    def __init__(self, url, source, roots, scratch, random):
        self._api = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self._source, self._roots, self._random = source, roots, random
        self._undisturbed = []
        for number, target in enumerate(TARGETS):
            weighbridge.convert(source, target, scratch / f"undisturbed-{number}")
            self._undisturbed.append(weight_hashes(str(scratch / f"undisturbed-{number}")))
        self._expected = {}
        """The weight files' hashes, by destination."""
        self._accepted, self._ended = [], {}

    def _call(self, method, path, **options):
        def answered():
            with suppress(httpx.TransportError):
                reply = self._api.request(method, path, **options)
                return reply.status_code != 503 and [reply]

        (reply,) = wait_until(answered, f"{method} {path}", seconds=120)
        assert reply.is_success or (reply.status_code, method) == (409, "POST"), reply.text
        return reply.json()

    def _post_twice(self, path, **options):
        headers = {"Idempotency-Key": str(len(self._accepted))}
        first, again = (self._call("POST", path, headers=headers, **options) for _ in range(2))
        assert first["id"] == again["id"]
        self._accepted.append(first["id"])

    def _submit(self):
        kind = self._random.randrange(len(TARGETS))
        destination = join(self._random.choice(self._roots), str(len(self._accepted)))
        self._expected[destination] = self._undisturbed[kind]
        request = {"source": self._source, "target": TARGETS[kind], "destination": destination}
        self._post_twice("/jobs", json=request)

    def _unfinished(self):
        return [job_id for job_id in self._accepted if job_id not in self._ended]

    def run_until(self, calm):
        """Once `calm` is set, it submits nothing new and sees its jobs through."""
        deadline = float("inf")
        while not calm.is_set() or self._unfinished():
            if calm.is_set():
                deadline = min(deadline, time.monotonic() + 240)
                assert time.monotonic() < deadline, f"never ended: {self._unfinished()}"
            elif len(self._unfinished()) < JOBS_AT_ONCE:
                self._submit()
            for job_id in self._unfinished():
                self._follow(self._call("GET", f"/jobs/{job_id}"))
            time.sleep(0.3)

    def _follow(self, job):
        destination = job["request"]["destination"]
        with suppress(StorageError):  # A failed job may be clearing it.
            folder = open_folder(destination)
            if folder.file("config.json") or folder.file("model.pt"):
                found = weight_hashes(destination)
                assert found == self._expected[destination], f"half-written: {destination}"
        if job["finished_at"] is None:
            if self._random.random() < 0.01:
                self._call("POST", f"/jobs/{job['id']}/cancel")
            return
        self._ended[job["id"]] = job
        is_loadable = open_folder(destination).file("config.json") is not None
        assert is_loadable == (job["status"] == "succeeded"), job
        if job["status"] != "succeeded":
            assert job["status"] == "cancelled" or job["error"]["code"] in FAIR_FAILURES, job
            self._post_twice(f"/jobs/{job['id']}/retry")

    def audit(self):
        """Returns a tally of the run."""
        listed, query = {}, {"limit": 200}
        while query.get("cursor", "") is not None:
            page = self._call("GET", "/jobs", params=query)
            listed |= {job["id"]: job for job in page["jobs"]}
            query["cursor"] = page["next_cursor"]
        assert listed == self._ended, "a job was lost, doubled, or changed after its end"
        for destination, hashes in self._expected.items():
            assert weight_hashes(destination) == hashes, destination
        queues = self._call("GET", "/workers")["queues"]
        assert [(queue["waiting"], queue["running"]) for queue in queues] == [(0, 0), (0, 0)]
        tally = Counter(f"jobs {job['status']}" for job in listed.values())
        for job_id in listed:
            _audit_events(self._call("GET", f"/jobs/{job_id}/events")["events"], tally)
        self._api.close()
        return tally


def _audit_events(events, tally):
    assert [event["type"] for event in events].count("ended") == 1, events
    finished, started, lost = set(), {}, set()
    for event in events:
        unit, at = (event["stage"], event["unit"]), datetime.fromisoformat(event["at"])
        if event["type"] == "unit_started":
            assert unit not in finished, f"a finished unit was redone: {events}"
            if unit in lost:
                lost.remove(unit)
                # From the lost attempt's start, so no shorter than from its worker's death.
                name, seconds = "slowest restart, in s", (at - started[unit]).total_seconds()
                tally[name] = max(tally[name], round(seconds))
            started[unit] = at
        elif event["type"] in ("unit_finished", "unit_reused"):
            assert unit not in finished, f"a unit was committed twice: {events}"
            finished.add(unit)
        elif event["code"] == "worker_lost":
            lost.add(unit)
        if event["type"].startswith("unit_"):
            tally[" ".join(filter(None, [event["type"], event["code"]]))] += 1
