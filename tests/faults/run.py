"""Runs jobs on a real service under a seeded series of faults, and checks that nothing is lost.

python -m tests.faults.run --faults 1000 --seed 1
"""

import argparse
import math
import os
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from random import Random

from tests import servers
from tests.faults.deployments import Cluster, Embedded
from tests.faults.pipeline import Pipeline
from tests.models import write_llama
from weighbridge.storage.locations import open_folder

RARE_FROM = 100
"""A shorter run has none of the faults that take long."""


def draw_series(common, rare, count, random):
    """Returns the faults' names. Without a `count`, each common one comes once, and no rare one."""
    shares = [name for name, (among, _) in rare.items() for _ in range(math.ceil(count / among))]
    rare_ones = shares if count >= RARE_FROM else []
    series = random.sample(common, len(common))
    while len(series) < count:
        series += random.sample(common, len(common))
    series = series[: count - len(rare_ones) or None]
    for name in rare_ones:
        series.insert(random.randrange(len(series)), name)
    return series


def run(folder, seed, faults=0, embedded=False, workers=2):
    """Returns a tally, or raises. A cluster uses the S3 server in `AWS_*`."""
    random = Random(seed)
    source, roots = str(write_llama(folder / "source", shards=3)), [str(folder / "outputs")]
    Path(source, "README.md").write_text("A side file.")
    environment = {"WEIGHBRIDGE_ALLOW": str(folder)}
    with ExitStack() as stack:
        if embedded:
            deployment = Embedded(stack, folder, environment, Random(seed))
        else:
            bucket = f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"
            for file in Path(source).iterdir():
                open_folder(f"{bucket}/source").put(file.name, file.read_bytes())
            source, roots = f"{bucket}/source", [*roots, f"{bucket}/outputs"]
            environment = {
                "WEIGHBRIDGE_ALLOW": f"{folder},{bucket}",
                "WEIGHBRIDGE_STORE": f"{bucket}/store",
            }
            deployment = Cluster(stack, folder, environment, Random(seed), workers)
        pipeline = Pipeline(deployment.url, source, roots, folder, Random(seed))
        common = deployment.faults | {"a stranger's file": pipeline.let_a_stranger_write}
        actions = common | {name: act for name, (_, act) in deployment.rare_faults.items()}
        series = draw_series(list(common), deployment.rare_faults, faults, random)
        calm, journal = threading.Event(), stack.enter_context((folder / "faults.log").open("w"))
        with ThreadPoolExecutor(1) as pool:
            jobs = pool.submit(pipeline.run_until, calm)
            try:
                for name in series:
                    time.sleep(random.uniform(0.1, 0.7))
                    if jobs.done():
                        break
                    print(datetime.now(UTC).isoformat(), name, file=journal, flush=True)
                    actions[name]()
            finally:
                calm.set()
            jobs.result()
        return pipeline.audit() + Counter(f"fault: {name}" for name in series)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--embedded", action="store_true", help="in place of Redis, Celery and S3")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="weighbridge-faults-"))
    print(f"Logs and files are in {folder}", flush=True)
    for name in [name for name in os.environ if name.startswith(("AWS_", "WEIGHBRIDGE_"))]:
        del os.environ[name]
    with ExitStack() as stack:
        if not arguments.embedded:
            (folder / "s3").mkdir()
            os.environ.update(stack.enter_context(servers.s3_server(folder / "s3")))
        tally = run(folder, arguments.seed, arguments.faults, arguments.embedded, workers=3)
    for name, count in sorted(tally.items()):
        print(f"{count:6}  {name}")
    print("Nothing was lost.")


if __name__ == "__main__":
    main()
