"""A running service in either mode, and what can be done to it. Only its own processes suffer."""

import os
import resource
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import psutil

from tests import servers
from tests.faults.s3_proxy import TROUBLES, s3_proxy
from tests.redis_pair import RedisPair
from tests.servers import Restartable
from weighbridge.contract.errors import TransientError
from weighbridge_workers.celery_queues import CeleryQueues
from weighbridge_workers.records import CPU_QUEUE, QueueMessage, UnitName
from weighbridge_workers.transitions import LEASE_SECONDS

LONG_OUTAGE_SECONDS = 120
CATCH_UP_SECONDS = 15


def family(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


def send(number, processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def unit_processes(pid):
    def runs_units(process):
        with suppress(psutil.Error):
            return "weighbridge_workers.unit_main" in process.cmdline()

    return list(filter(runs_units, family(pid)))


def fill_disk(processes, seconds):
    """The kernel refuses to let their files grow, as on a full disk. It needs no root."""

    def limit(size):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit(4096)
    time.sleep(seconds)
    limit(resource.RLIM_INFINITY)


class Embedded:
    def __init__(self, stack, folder, environment, random):
        self.random = random
        (port,) = servers.free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self.api = Restartable(stack, partial(servers.service, folder, environment, port))
        self.faults = {
            "kill the API": partial(self.stop_api, signal.SIGKILL),
            "terminate the API": partial(self.stop_api, signal.SIGTERM),
            "kill a unit": lambda: send(signal.SIGKILL, self.units()[:1]),
            "full disk": lambda: fill_disk(self.units(), 1.5),
            "full ledger": self.fill_ledger,
        }
        self.rare_faults = {}
        """These take long. Each has the number of faults among which it comes once."""

    @property
    def api_process(self):
        return self.api.handle[0]

    def units(self):
        return unit_processes(self.api_process.pid)

    def stop_api(self, number):
        self.api_process.send_signal(number)
        self.api_process.wait(60)
        self.api.restart()

    def fill_ledger(self):
        fill_disk(family(self.api_process.pid), 1)


class Cluster(Embedded):
    def __init__(self, stack, folder, environment, random, workers):
        endpoint, self.troubles = stack.enter_context(s3_proxy(os.environ["AWS_ENDPOINT_URL"]))
        self.redis = RedisPair(stack, folder)
        environment = environment | {
            "AWS_ENDPOINT_URL": endpoint,
            "WEIGHBRIDGE_REDIS_URL": self.redis.url,
        }
        super().__init__(stack, folder, environment, random)
        start_worker = partial(servers.worker, folder, environment, "--queues", CPU_QUEUE)
        self.workers = [Restartable(stack, start_worker) for _ in range(workers)]
        self._thaws, self._s3_back_at = {}, float("-inf")
        stack.callback(self.thaw_all)
        self._queues = CeleryQueues(self.redis.url)
        self.faults |= {
            "kill a worker": partial(self.stop_worker, signal.SIGKILL),
            "terminate a worker": partial(self.stop_worker, signal.SIGTERM),
            "freeze a worker": self.freeze_worker,
            "kill Redis": lambda: self.kill_redis(random.random()),
            "Redis fails over": self.redis.fail_over,
            "Redis loses its last writes": self.lose_writes,
            "duplicate messages": self.duplicate_messages,
            **{f"S3: {name}": partial(self.spoil_s3, name) for name in TROUBLES},
            "S3: throttle everything": partial(self.troubles.last, "throttle", 1.5),
        }
        self.rare_faults = {
            "S3: out for 20 s": (100, partial(self.take_s3_out, 20)),
            "S3: out for two minutes": (334, partial(self.take_s3_out, LONG_OUTAGE_SECONDS)),
            "Redis is out for two minutes": (500, partial(self.kill_redis, LONG_OUTAGE_SECONDS)),
            "Redis is emptied": (100, self.empty_redis),
        }

    def _awake(self):
        return [w for w in self.workers if not (w in self._thaws and self._thaws[w].is_alive())]

    def units(self):
        found = [unit for worker in self._awake() for unit in unit_processes(worker.handle.pid)]
        return self.random.sample(found, len(found))

    def stop_worker(self, number):
        worker = self.random.choice(self._awake())
        processes = family(worker.handle.pid)
        send(number, processes if number == signal.SIGKILL else processes[:1])
        worker.handle.wait(60)
        worker.restart()

    def freeze_worker(self):
        """For longer than its lease, so that it wakes up to find its unit taken."""
        while len(self._awake()) < 2:
            time.sleep(0.1)
        worker = self.random.choice(self._awake())
        processes = family(worker.handle.pid)
        send(signal.SIGSTOP, processes)
        self._thaws[worker] = threading.Timer(LEASE_SECONDS + 4, send, [signal.SIGCONT, processes])
        self._thaws[worker].start()

    def thaw_all(self):
        for thaw in self._thaws.values():
            thaw.cancel()
            thaw.function(*thaw.args)

    def kill_redis(self, seconds):
        send(signal.SIGKILL, family(self.redis.primary.client.info()["process_id"]))
        time.sleep(seconds)
        self.redis.primary.server.restart()

    def lose_writes(self):
        with self.redis.losing_writes():
            time.sleep(self.random.uniform(0.1, 1.5))

    def fill_ledger(self):
        self.redis.primary.client.config_set("maxmemory", 1)
        time.sleep(1)
        self.redis.primary.client.config_set("maxmemory", 0)

    def take_s3_out(self, seconds):
        """The next faults fall into the outage."""
        self.troubles.last(self.random.choice(["error", "throttle", "lose request"]), seconds)
        self._s3_back_at = max(self._s3_back_at, time.monotonic() + seconds)

    def empty_redis(self):
        """Waits for S3, since Redis has the only lasting copy of a job accepted without it."""
        time.sleep(max(0, self._s3_back_at + CATCH_UP_SECONDS - time.monotonic()))
        self.redis.primary.client.flushall()

    def duplicate_messages(self):
        jobs = self.api.handle[1].get("/jobs", params={"limit": 5}).json().get("jobs", ())
        stages = ("plan", "convert", "store", "check", "publish", "abandon")
        units = [UnitName(job["id"], stage, 0) for job in jobs for stage in stages]
        with suppress(TransientError):  # Redis may have been restarted.
            self._queues.send([QueueMessage(unit, CPU_QUEUE, urgent=True) for unit in units])

    def spoil_s3(self, trouble):
        self.troubles.extend([trouble] * self.random.randint(1, 8))
        with suppress(TimeoutError):
            servers.wait_until(lambda: not self.troubles, "requests", seconds=2)
