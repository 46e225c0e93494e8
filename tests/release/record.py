"""Writes a release's golden files. Run it with that release's own interpreter:

    RELEASE/.venv/bin/python -P tests/release/record.py tests/release/COMMIT

It leaves one job in each state in both kinds of ledger. `restore.py` brings them back.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import redis

import weighbridge
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import Failure
from weighbridge.contract.parsing import parse_request
from weighbridge.stages.units import run_unit
from weighbridge_service.admission import Admission
from weighbridge_workers.ledger import Ledger
from weighbridge_workers.records import Idempotency
from weighbridge_workers.stores.redis import RedisStore
from weighbridge_workers.stores.sqlite import SqliteStore

sys.path.append(str(Path(__file__).parents[2]))

from tests import models, servers
from tests.release.restore import RECORDED_ROOT
from tests.release.surface import ROOT, surface

ROOT_FOLDER = Path(RECORDED_ROOT)
FP8 = {"format": "fp8", "max_shard_size": 2000}
SHORT = {"tokens": 64, "max_new_tokens": 2}
# Each job's name, its request's fields, and the unit at which its worker dies.
JOBS = [
    ("succeeded", {"target": FP8, "validation": SHORT}, None),
    ("validated", {"reference": f"{RECORDED_ROOT}/model", "validation": SHORT}, None),
    ("rejected", {"target": FP8, "validation": {"gates": {"min_sqnr_db": 90}}}, None),
    ("failed", {"target": FP8 | {"skip": ["nothing"]}}, None),
    ("cancelled", {"target": FP8}, ("plan", 0)),
    ("converting", {"target": FP8, "validation": SHORT}, ("convert", 1)),
    ("checking", {"target": FP8, "validation": SHORT}, ("check", 1)),
    ("publishing", {"target": FP8, "validation": SHORT}, ("publish", 0)),
]
READERS = ["weighbridge.client", "weighbridge_workers.records"]


class Line(list):
    def send(self, messages):
        self.extend(message.unit for message in messages)

    def empty_queues(self):
        return ()


def run_jobs(store, folder):
    line, shown = Line(), {}
    ledger = Ledger(store, line, archives=True)
    admission = Admission(str(folder), (RECORDED_ROOT,), webhook_allow=())
    for name, fields, last in JOBS:
        request = {"source": f"{RECORDED_ROOT}/model", "labels": {"name": name}, **fields}
        key = Idempotency(key=name, request=name)
        job = ledger.submit(admission.admit(parse_request(request)), key)
        if name == "cancelled":
            ledger.cancel(job.id)
        while line and (claim := ledger.claim(line.pop(0), "worker")) and claim.unit[1:] != last:
            earlier = ledger.earlier_results(claim.unit)
            try:
                ledger.commit(claim, run_unit(claim.context, *claim.unit[1:], earlier, int))
            except WeighbridgeError as error:
                ledger.fail(claim, Failure(code=error.code, message=error.message), "never")
        line.clear()
        events = [event.model_dump(mode="json") for event in store.events(job.id, 0, 1000)]
        shown[name] = {"job": ledger.job(job.id).model_dump(mode="json"), "events": events}
    (folder / "shown.json").write_text(json.dumps(shown))


def dump_redis(url):
    client = redis.Redis.from_url(url, decode_responses=True)
    read = {
        "string": client.get,
        "hash": client.hgetall,
        "list": lambda key: client.lrange(key, 0, -1),
        "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
    }
    return {key: [client.type(key), read[client.type(key)](key)] for key in sorted(client.keys())}


def write_jobs():
    models.HIDDEN, models.INTERMEDIATE = 16, 32
    tensors = models.llama_tensors(tied=True, layers=1)
    config = models.llama_config(tied=True) | {"num_hidden_layers": 1}
    models.write_tokenizer(models.write_checkpoint(ROOT_FOLDER / "model", tensors, config))
    with tempfile.TemporaryDirectory() as scratch, servers.redis_server(Path(scratch)) as url:
        with closing(SqliteStore(Path(scratch, "ledger"))) as store:
            run_jobs(store, ROOT_FOLDER / "sqlite")
        with closing(sqlite3.connect(Path(scratch, "ledger"))) as database:
            (ROOT_FOLDER / "sqlite/ledger.sql").write_text("\n".join(database.iterdump()))
        run_jobs(RedisStore(url), ROOT_FOLDER / "redis")
        (ROOT_FOLDER / "redis/ledger.json").write_text(json.dumps(dump_redis(url)))
    files = [file for file in ROOT_FOLDER.rglob("*") if file.is_file()]
    times = {str(file.relative_to(ROOT_FOLDER)): file.stat().st_mtime_ns for file in files}
    (ROOT_FOLDER / "times.json").write_text(json.dumps(times))


def write_readers(path):
    """Packs the modules that `READERS` import, which Python can import from the archive."""
    program = f"import sys, {', '.join(READERS)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(name for name in loaded if name.startswith("weighbridge")):
            file = Path(sys.modules[name].__file__)
            top = ROOT if name.partition(".")[0] == weighbridge.__name__ else ROOT / "workers"
            archive.write(file, file.relative_to(top))


def main(golden):
    golden.mkdir()
    ROOT_FOLDER.mkdir()
    write_jobs()
    shutil.make_archive(golden / "stored", "xztar", ROOT_FOLDER)
    shutil.rmtree(ROOT_FOLDER)
    (golden / "surface.txt").write_text("\n".join(surface()) + "\n")
    write_readers(golden / "readers.zip")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
