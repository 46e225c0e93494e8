from contextlib import closing

import pytest
import redis

from tests.workers.simulation import Simulation
from weighbridge_workers.stores.redis import RedisStore
from weighbridge_workers.stores.sqlite import SqliteStore


@pytest.fixture
def empty_redis(redis_url):
    url = redis_url.removesuffix("/0") + "/1"
    with redis.Redis.from_url(url) as client:
        client.flushdb()
    return url


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        store = SqliteStore(tmp_path / "ledger.sqlite")
    else:
        store = RedisStore(request.getfixturevalue("empty_redis"))
    with closing(store):
        yield store


@pytest.fixture
def simulation(store, monkeypatch):
    return Simulation(store, monkeypatch)
