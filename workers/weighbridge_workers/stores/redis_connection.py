"""Connects to Redis, follows its failovers, and checks that it is set up for a ledger."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, urlsplit

import redis
from redis.exceptions import ClusterCrossSlotError, ClusterDownError

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge_workers.stores.protocol import LedgerUnavailableError

PREFIX = "weighbridge:"
TIMEOUT_SECONDS = 5

_log = logging.getLogger(__name__)


def connect(url: str) -> Any:
    """Returns a client, as `Any` because redis-py declares each reply as a value or awaitable."""
    # The URL may hold a password, and redis-py's messages may quote it.
    base, _, query = url.partition("?")
    if not _is_usable(base) or urlsplit(base).scheme == "unix":
        message = "WEIGHBRIDGE_REDIS_URL must look like redis://[:password@]host:port/0"
        raise RequestError(ErrorCode.INVALID_SETTING, message)
    if not _is_usable(url):
        wrong = [option for option in query.split("&") if not _is_usable(f"{base}?{option}")]
        raise RequestError(
            ErrorCode.INVALID_SETTING,
            f"WEIGHBRIDGE_REDIS_URL: redis-py does not take {', '.join(parse_qs('&'.join(wrong)))} "
            "as given; check the option's name and value, and use rediss:// with ssl_ options",
        )
    return _client(url)


def _client(url: str) -> redis.Redis:
    return redis.Redis.from_url(
        url,
        decode_responses=True,
        socket_timeout=TIMEOUT_SECONDS,
        socket_connect_timeout=TIMEOUT_SECONDS,
    )


def _is_usable(url: str) -> bool:
    try:
        _client(url).connection_pool.make_connection()  # This opens no socket.
    except (ValueError, TypeError, redis.RedisError):
        return False
    return True


@contextmanager
def reporting_outages(client: Any) -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        # A demoted primary keeps its clients. Only a new connection reaches its successor.
        client.connection_pool.disconnect(inuse_connections=False)
        raise LedgerUnavailableError(error) from error


def check_setup(client: Any) -> None:
    """Refuses cluster mode, and warns of a policy that evicts keys."""
    with reporting_outages(client):
        if _is_cluster(client):
            raise RequestError(
                ErrorCode.INVALID_SETTING,
                "WEIGHBRIDGE_REDIS_URL names a Redis in cluster mode, where the ledger's "
                "transactions cannot run; use one with cluster mode disabled",
            )
        try:
            policy = client.info("memory").get("maxmemory_policy", "unknown")
        except redis.ResponseError:
            policy = "unknown"  # INFO is among the commands that an ACL calls dangerous.
    if policy != "noeviction":
        _log.warning(
            "Redis's maxmemory-policy is %s; set it to noeviction, or a full Redis may drop jobs",
            policy,
        )


def _is_cluster(client: Any) -> bool:
    try:
        client.mget(f"{PREFIX}a", f"{PREFIX}b")  # A cluster keeps these in different slots.
    except redis.ResponseError as error:
        # A database other than 0 is refused sooner: "SELECT is not allowed in cluster mode".
        if isinstance(error, ClusterCrossSlotError | ClusterDownError) or "cluster" in str(error):
            return True
        raise
    return False
