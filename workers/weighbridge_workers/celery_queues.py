"""In cluster mode, Celery delivers the messages. Leases and retries are the ledger's."""

import ssl
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import quote

import redis
from celery import Celery
from kombu.exceptions import OperationalError
from tenacity import Retrying, retry_if_exception_cause_type, stop_after_attempt

from weighbridge_workers.records import CPU_QUEUE, QUEUES, QueueMessage
from weighbridge_workers.stores.protocol import LedgerUnavailableError
from weighbridge_workers.stores.redis_connection import (
    PREFIX,
    TIMEOUT_SECONDS,
    connect,
    reporting_outages,
)

TASK_NAME = "weighbridge.run_unit"
_KEY_PREFIX = f"{PREFIX}queue:"
_URGENT, _NORMAL = 0, 1
_SHARED_OPTIONS = ("client_name", "health_check_interval", "retry_on_timeout", "socket_keepalive")
"""kombu has these options of a redis-py URL too."""


class CeleryQueues:
    def __init__(self, redis_url: str) -> None:
        self._client = connect(redis_url)
        # kombu reads a URL's options in its own way, so it gets them as redis-py has read them.
        pool = self._client.connection_pool
        options = pool.connection_kwargs
        self.app = Celery("weighbridge", set_as_current=False)
        self.app.conf.update(
            # Unlike `broker_url`, these do not yield to another program's CELERY_BROKER_URL.
            broker_read_url=_bare_url(options),
            broker_write_url=_bare_url(options),
            # A demoted primary, or a full one, answers with errors that kombu calls the channel's.
            broker_channel_error_retry=True,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_transport_options={
                "global_keyprefix": _KEY_PREFIX,
                "max_retries": 0,  # A sender need not retry, as the reaper sends again.
                "priority_steps": [_URGENT, _NORMAL],
                "sep": ":",
                "socket_timeout": 2 * TIMEOUT_SECONDS,
                "socket_connect_timeout": options["socket_connect_timeout"],
                **{name: options[name] for name in _SHARED_OPTIONS if name in options},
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
        if issubclass(pool.connection_class, redis.SSLConnection):
            tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
            # Left to itself, kombu would not check the server's certificate.
            self.app.conf.broker_use_ssl = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | tls

    def send(self, messages: Sequence[QueueMessage]) -> None:
        retrying = Retrying(
            retry=retry_if_exception_cause_type(redis.ReadOnlyError),
            stop=stop_after_attempt(2),
            reraise=True,
        )
        try:
            with reporting_outages(self._client):
                for message in messages:
                    retrying(self._send_one, message)
        except OperationalError as error:
            raise LedgerUnavailableError(error) from error

    def _send_one(self, message: QueueMessage) -> None:
        unit, queue, urgent = message
        with self.app.producer_or_acquire() as producer:
            try:
                self.app.send_task(
                    TASK_NAME,
                    tuple(unit),
                    queue=queue,
                    priority=_URGENT if urgent else _NORMAL,
                    ignore_result=True,
                    producer=producer,
                )
            except Exception:
                producer.connection.collect()  # It may lead to a demoted primary.
                raise

    def empty_queues(self) -> Collection[str]:
        # kombu keeps a list for each priority, and gives that of priority 0 no suffix.
        with reporting_outages(self._client):
            return [
                queue
                for queue in QUEUES
                if not self._client.exists(_KEY_PREFIX + queue, f"{_KEY_PREFIX}{queue}:{_NORMAL}")
            ]


def _bare_url(options: dict[str, Any]) -> str:
    user, password = (quote(options.get(name, ""), safe="") for name in ("username", "password"))
    host = options.get("host", "localhost")
    if ":" in host:
        host = f"[{host}]"
    return f"redis://{user}:{password}@{host}:{options.get('port', 6379)}/{options.get('db', 0)}"
