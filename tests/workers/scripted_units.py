"""Units that misbehave on request: a job's label `convert` says what its first shard does."""

import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from unittest.mock import Mock

from weighbridge.contract.errors import CheckpointError, TransientError
from weighbridge.contract.parsing import parse_request
from weighbridge.stages.protocol import JobContext
from weighbridge_workers.records import new_job_id

FUNCTION = f"{__name__}:run_unit"
SCHEDULE = {
    "stages": [
        {"name": "convert", "unit_bytes": [100, 200]},
        {"name": "generate", "unit_bytes": [50], "needs_gpu": True},
        {"name": "publish", "unit_bytes": [0]},
    ],
    "only_for_units": "plan",
}
OUTCOME = {
    "status": "succeeded",
    "verdict": "pass",
    "output": {"uri": "/out", "files": []},
    "error": None,
}


def new_context(workspace="/workspace", **labels):
    request = parse_request({"source": "/in", "target": {"format": "fp8"}, "labels": labels})
    return JobContext(
        id=new_job_id(), request=request, destination="/out", workspace=str(workspace)
    )


def starts(workspace):
    """The stage and process id of every unit that has started."""
    journal = Path(workspace, "journal")
    lines = journal.read_text().splitlines() if journal.exists() else []
    return [(stage, int(pid)) for stage, pid in map(str.split, lines)]


def run_unit(job, stage, index, results, on_progress):
    is_first_attempt = stage not in dict(starts(job.workspace))
    with Path(job.workspace, "journal").open("a") as journal:
        print(stage, os.getpid(), file=journal)
    print("noise from a library")
    if stage == "publish" and is_first_attempt and job.request.labels.get("publish") == "hang once":
        threading.Event().wait()
    if stage == "generate":
        sys.modules["torch"] = Mock()
    if (stage, index) != ("convert", 0):
        return {"plan": SCHEDULE, "publish": OUTCOME}.get(stage, {})
    assert results == {"plan": [SCHEDULE]}
    match job.request.labels.get("convert"), is_first_attempt:
        case ("die", _) | ("die once", True):
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang once", True:
            on_progress(40)
            threading.Event().wait()
        case "leave a file and die", True:
            tempfile.mkdtemp(prefix="weighbridge-")
            os.kill(os.getpid(), signal.SIGKILL)
        case "quota once", True:
            raise TransientError("unavailable", "the quota is used up", retry_after=280)
        case "hang", _:
            threading.Event().wait()
        case "bad input", _:
            raise CheckpointError("truncated", "shard \udcff is cut short")
        case "network fault once", True:
            raise TransientError("unavailable", "the server is busy")
        case "bug", _:
            raise KeyError("oops")
        case "exhaust memory", _:
            raise MemoryError
    return {}
