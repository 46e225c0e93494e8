"""Keeps a service busy as a blind pipeline would, and audits what came of it."""

import queue
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime

import httpx

import weighbridge
from tests.faults.destinations import WatchedDestination, hashes_in
from tests.servers import wait_until
from weighbridge.storage.locations import join

TARGETS = [
    {"format": "fp8", "max_shard_size": 40_000},
    {"format": "torch", "dtype": "float32", "max_shard_size": 200_000},
    {"format": "torch", "container": "pt"},
]
# What the faults may do to a job. Any other failure is a defect.
FAIR_FAILURES = {"no_space", "ledger_lost", "unit_crashed", "worker_lost"}
JOBS_AT_ONCE = 3
PATIENCE_SECONDS = 400


class Pipeline:
    def __init__(self, url, source, roots, scratch, random):
        self._api = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self._source, self._roots, self._random = source, roots, random
        self._undisturbed = []
        for number, target in enumerate(TARGETS):
            weighbridge.convert(source, target, scratch / f"undisturbed-{number}")
            self._undisturbed.append(hashes_in(str(scratch / f"undisturbed-{number}")))
        self._destinations, self._accepted, self._ended = {}, {}, {}
        self._strangers = queue.SimpleQueue()

    def let_a_stranger_write(self):
        """May be called from another thread."""
        self._strangers.put(True)

    def _call(self, method, path, **options):
        def answered():
            with suppress(httpx.TransportError):
                reply = self._api.request(method, path, **options)
                # After lost writes, an ended job may run again for a moment, until it is restored.
                is_early = reply.status_code == 409 and reply.json()["code"] == "job_not_ended"
                return reply.status_code != 503 and not is_early and [reply]

        (reply,) = wait_until(answered, f"{method} {path}", PATIENCE_SECONDS)
        assert reply.is_success or (reply.status_code == 409 and "cancel" in path), reply.text
        return reply.json()

    def _post_twice(self, path, **options):
        headers = {"Idempotency-Key": str(len(self._accepted))}
        first, again = (self._call("POST", path, headers=headers, **options) for _ in range(2))
        assert first["id"] == again["id"]
        self._accepted[first["id"]] = self._destinations[first["request"]["destination"]]

    def _submit(self):
        kind = self._random.randrange(len(TARGETS))
        location = join(self._random.choice(self._roots), str(len(self._accepted)))
        self._destinations[location] = WatchedDestination(location, self._undisturbed[kind])
        request = {"source": self._source, "target": TARGETS[kind], "destination": location}
        self._post_twice("/jobs", json=request)

    def _unfinished(self):
        return [job_id for job_id in self._accepted if job_id not in self._ended]

    def run_until(self, calm):
        """Once `calm` is set, it submits nothing new and sees its jobs through."""
        deadline = float("inf")
        while not calm.is_set() or self._unfinished():
            if calm.is_set():
                deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
                assert time.monotonic() < deadline, f"never ended: {self._unfinished()}"
            elif len(self._unfinished()) < JOBS_AT_ONCE:
                self._submit()
            while self._unfinished() and not self._strangers.empty() and self._strangers.get():
                job_id = self._random.choice(self._unfinished())
                self._accepted[job_id].add_strangers_file(self._random)
            for job_id in self._unfinished():
                self._follow(self._call("GET", f"/jobs/{job_id}"))
            time.sleep(0.3)

    def _follow(self, job):
        destination = self._accepted[job["id"]]
        destination.check_unloadable_or_whole()
        destination.check_strangers_files()
        if job["finished_at"] is None:
            if self._random.random() < 0.01:
                self._call("POST", f"/jobs/{job['id']}/cancel")
            return
        self._ended[job["id"]] = job
        assert destination.holds("config.json") == (job["status"] == "succeeded"), job
        if job["status"] == "succeeded":
            return
        fair = FAIR_FAILURES | ({"destination_not_empty"} if destination.strangers else set())
        assert job["status"] == "cancelled" or job["error"]["code"] in fair, job
        destination.take_strangers_files_away()
        if self._random.random() < 0.5:
            self._post_twice(f"/jobs/{job['id']}/retry")
        else:  # Unlike a retry, a new job needs the destination to have been freed.
            self._post_twice("/jobs", json=job["request"])

    def audit(self):
        """Returns a tally of the run."""
        with suppress(TimeoutError):  # Lost writes may still be coming back.
            wait_until(lambda: self._listing() == self._ended, "the listing")
        listed = self._listing()
        differing = [(listed.get(i), self._ended.get(i)) for i in {*listed, *self._ended}]
        differing = [pair for pair in differing if pair[0] != pair[1]]
        assert not differing, f"lost, doubled, or changed after its end: {differing}"
        published = [job for job in listed.values() if job["status"] == "succeeded"]
        assert sorted(job["output"]["uri"] for job in published) == sorted(self._destinations)
        for job in published:
            self._accepted[job["id"]].check_published(job)
        queues = self._call("GET", "/workers")["queues"]
        assert [(queue["waiting"], queue["running"]) for queue in queues] == [(0, 0), (0, 0)]
        tally = Counter(
            " ".join(["jobs", job["status"], *([job["error"]["code"]] if job["error"] else [])])
            for job in listed.values()
        )
        for each in self._destinations.values():
            tally["results beside a stranger's file"] += bool(each.strangers)
            tally["results beside leftovers in .weighbridge"] += each.has_private_files()
        for job_id in listed:
            _audit_events(self._call("GET", f"/jobs/{job_id}/events")["events"], tally)
        self._api.close()
        return tally

    def _listing(self):
        listed, query = {}, {"limit": 200}
        while query.get("cursor", "") is not None:
            page = self._call("GET", "/jobs", params=query)
            listed |= {job["id"]: job for job in page["jobs"]}
            query["cursor"] = page["next_cursor"]
        return listed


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
