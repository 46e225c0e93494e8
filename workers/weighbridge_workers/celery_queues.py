"""Cluster mode's queues. Celery only delivers; leases and retries are the ledger's."""

import ssl
from collections.abc import Collection, Sequence

from celery import Celery
from kombu.exceptions import OperationalError

from weighbridge_workers.records import CPU_QUEUE, QUEUES, Message
from weighbridge_workers.stores.protocol import LedgerUnavailableError
from weighbridge_workers.stores.redis import PREFIX, TIMEOUT_SECONDS, connect, reporting_outages

TASK_NAME = "weighbridge.run_unit"
_KEY_PREFIX = f"{PREFIX}queue:"
_URGENT, _NORMAL = 0, 1


class CeleryQueues:
    def __init__(self, redis_url: str) -> None:
        self._client = connect(redis_url)
        self.app = Celery("weighbridge", set_as_current=False)
        self.app.conf.update(
            # Unlike `broker_url`, these do not yield to another program's CELERY_BROKER_URL.
            broker_read_url=redis_url,
            broker_write_url=redis_url,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_transport_options={
                "global_keyprefix": _KEY_PREFIX,
                "max_retries": 0,  # of a sender's connection: the reaper sends again
                "priority_steps": [_URGENT, _NORMAL],
                "sep": ":",
                "socket_timeout": 2 * TIMEOUT_SECONDS,
                "socket_connect_timeout": TIMEOUT_SECONDS,
            },
            # Late acknowledgement would start a second copy of any unit that outlasts a timeout.
            task_acks_late=False,
            task_default_queue=CPU_QUEUE,
            task_ignore_result=True,
            task_publish_retry=False,
            # A busy worker must not hold a message that a free one could take.
            worker_disable_prefetch=True,
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            worker_hijack_root_logger=False,
            worker_redirect_stdouts=False,
        )
        if redis_url.startswith("rediss://") and "ssl_" not in redis_url:
            # Left to itself, kombu would not check the server's certificate.
            self.app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED}

    def send(self, messages: Sequence[Message]) -> None:
        try:
            with reporting_outages():
                for unit, queue, urgent in messages:
                    priority = _URGENT if urgent else _NORMAL
                    self.app.send_task(
                        TASK_NAME, tuple(unit), queue=queue, priority=priority, ignore_result=True
                    )
        except OperationalError as error:
            raise LedgerUnavailableError(error) from error

    def empty_queues(self) -> Collection[str]:
        # kombu keeps a list for each priority, and gives that of priority 0 no suffix.
        with reporting_outages():
            return [
                queue
                for queue in QUEUES
                if not self._client.exists(_KEY_PREFIX + queue, f"{_KEY_PREFIX}{queue}:{_NORMAL}")
            ]
