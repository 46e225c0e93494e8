"""Starts the service, converts a real model to FP8 through its HTTP API, and stops it again."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests import servers
from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge_service.cli.progress import ProgressLine
from weighbridge_service.cli.summary import print_job
from weighbridge_service.cli.terminal import printable
from weighbridge_service.settings import DEFAULT_DATA_FOLDER

REQUEST = {"source": "hf://HuggingFaceTB/SmolLM2-135M-Instruct", "target": {"format": "fp8"}}
STORE = DEFAULT_DATA_FOLDER.absolute()


def start_cluster(stack: ExitStack, scratch: Path) -> dict[str, str]:
    print("Starting Redis, SeaweedFS and a Celery worker")
    environment = stack.enter_context(servers.s3_server(scratch)) | {
        "WEIGHBRIDGE_REDIS_URL": stack.enter_context(servers.redis_server(scratch)),
        "WEIGHBRIDGE_STORE": f"s3://{servers.BUCKET}/demo",
    }
    stack.enter_context(servers.worker(scratch, environment))
    return environment


def follow(api: httpx.Client, job: Job) -> Job:
    progress = ProgressLine()
    while job.finished_at is None:
        progress.show(job)
        reply = api.get(f"/jobs/{job.id}", params={"wait": 0.3}).raise_for_status()
        job = Job.model_validate_json(reply.content)
    progress.clear()
    return job


def download(api: httpx.Client, job_id: str, name: str, folder: Path) -> None:
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with api.stream("GET", f"/jobs/{job_id}/files/{name}") as reply, path.open("wb") as file:
        file.writelines(reply.raise_for_status().iter_bytes())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", action="store_true", help="use Redis, Celery and S3")
    in_cluster = parser.parse_args().cluster
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = {
            "WEIGHBRIDGE_ALLOW": "hf://",
            "WEIGHBRIDGE_REDIS_URL": "",
            "WEIGHBRIDGE_STORE": str(STORE),
        }
        if in_cluster:
            environment |= start_cluster(stack, scratch)
        _, api = stack.enter_context(servers.service(scratch, environment))

        reply = api.post("/jobs", json=REQUEST).raise_for_status()
        print(f"POST {reply.url} {reply.request.content.decode()}", flush=True)
        job = follow(api, Job.model_validate_json(reply.content))
        if job.status in ("succeeded", "rejected"):
            reply = api.get(f"/jobs/{job.id}/report").raise_for_status()
            print_job(job, Report.model_validate_json(reply.content))
        if job.error:
            print(f"error ({job.error.code}): {printable(job.error.message)}", file=sys.stderr)
        if in_cluster and job.output:
            folder = STORE / "results" / job.id
            for file in job.output.files:
                download(api, job.id, file.name, folder)
            print(f"That bucket ends with the demo. A copy of the result is in {folder}")
    return 0 if job.status == "succeeded" else 1


if __name__ == "__main__":
    sys.exit(main())
