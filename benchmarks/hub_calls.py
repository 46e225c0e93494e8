"""Counts the calls that two jobs at once, on many workers, make to a stand-in for the Hub.

Run from the checkout: python -m benchmarks.hub_calls
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tests import servers
from tests.models import llama_config, write_checkpoint
from tests.service.driving import events, finish, submit
from tests.storage.hub_stand_in import hub_stand_in


def write_model(folder: Path, shards: int) -> Path:
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    tensors = {f"model.layers.{n}.mlp.down_proj.weight": weight for n in range(shards)}
    return write_checkpoint(folder, tensors, llama_config(), shards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=160)
    parser.add_argument("--workers", type=int, default=16)
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hub, model = stack.enter_context(hub_stand_in()), folder / "model"
        write_model(model, options.shards)
        environment = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "WEIGHBRIDGE_REDIS_URL": stack.enter_context(servers.redis_server(folder)),
            "WEIGHBRIDGE_STORE": str(folder / "store"),
        }
        _, api = stack.enter_context(servers.service(folder, environment))
        stack.enter_context(servers.worker(folder, environment, "--concurrency", options.workers))
        # Two repositories, so that neither job gains from the other's links.
        request = {"target": {"format": "fp8", "max_shard_size": 20_000}}
        ids = [submit(api, request | {"source": hub.add(f"org/{n}", model)}) for n in "ab"]
        ends = [finish(api, job_id, seconds=1200)["status"] for job_id in ids]
        units = sum(len(events(api, job_id, "unit_finished")) for job_id in ids)
    print(f"{options.shards} shards, {options.workers} workers, {units} units: {', '.join(ends)}")
    print(", ".join(f"{count} {kind} calls" for kind, count in sorted(hub.calls.items())))


if __name__ == "__main__":
    main()
