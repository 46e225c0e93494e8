"""Brings back what a release stored, in another folder than the one that it was recorded in."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import redis

RECORDED_ROOT = "/tmp/weighbridge-golden"
RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.txt"))


def restore_files(release, root):
    """Published files stay as they are. A local file's version is its time, so that is kept."""
    shutil.unpack_archive(release / "stored.tar.xz", root, filter="data")
    for name, time in json.loads((root / "times.json").read_text()).items():
        file = root / name
        is_published = "/results/" in name and "/.weighbridge/" not in name
        if file.suffix in (".json", ".sql") and not is_published:
            file.write_text(file.read_text().replace(RECORDED_ROOT, str(root)))
        os.utime(file, ns=(time, time))


def restore_sqlite(store):
    (store / "ledger").mkdir()
    with closing(sqlite3.connect(store / "ledger/ledger.sqlite")) as database:
        database.executescript((store / "ledger.sql").read_text())


def restore_redis(store, url):
    with redis.Redis.from_url(url) as client:
        write = {
            "string": client.set,
            "hash": lambda key, value: client.hset(key, mapping=value),
            "list": lambda key, value: client.rpush(key, *value),
            "zset": client.zadd,
        }
        for key, (kind, value) in json.loads((store / "ledger.json").read_text()).items():
            write[kind](key, value)
