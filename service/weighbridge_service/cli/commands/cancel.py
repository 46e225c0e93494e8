import argparse

from weighbridge.client import Client
from weighbridge_service.cli import remote
from weighbridge_service.cli.terminal import ExitStatus

WAIT_SECONDS = 10
"""The command waits this long for the job to stop."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_job_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the job as JSON")


def main(arguments: argparse.Namespace) -> int:
    with Client(arguments.url) as client:
        job = client.job(client.cancel(arguments.job).id, wait=WAIT_SECONDS)
    if arguments.json:
        print(job.model_dump_json(indent=2))
    else:
        print(f"{job.id} {job.status if job.finished_at else 'is stopping'}")
    return ExitStatus.SUCCEEDED
