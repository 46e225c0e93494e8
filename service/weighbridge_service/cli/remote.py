"""The commands that talk to a service share these flags, and this way of following a job."""

import argparse
import sys

from weighbridge.client import Client
from weighbridge.client.connection import DEFAULT_URL
from weighbridge.contract.job import Job
from weighbridge_service.cli.outcome import STATUSES_WITH_REPORT, show_outcome
from weighbridge_service.cli.progress import ProgressLine
from weighbridge_service.cli.summary import print_state
from weighbridge_service.cli.terminal import ExitStatus

_REFRESH_SECONDS = 0.5


def add_service_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "service", "A token, if needed, is read from WEIGHBRIDGE_TOKEN."
    )
    group.add_argument("--url", help=f"default: WEIGHBRIDGE_URL, or else {DEFAULT_URL}")


def add_job_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="an id, as `submit` and `list` print it")
    add_service_flags(parser)


def add_wait_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wait", action="store_true", help="follow the job until it has ended")


def add_label_flag(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        type=_label_pair,
        metavar="NAME=VALUE",
        help=f"{purpose}; repeat the flag for more",
    )


def _label_pair(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def follow(client: Client, job: Job) -> Job:
    progress = ProgressLine()
    try:
        while job.finished_at is None:
            progress.show(job)
            job = client.job(job.id, wait=_REFRESH_SECONDS)
    except BaseException:
        progress.clear()
        advice = f"`weighbridge status {job.id}` shows it, and `weighbridge cancel` stops it"
        print(f"no longer waiting, but the job goes on; {advice}", file=sys.stderr)
        raise
    progress.clear()
    return job


def show(client: Client, job: Job, arguments: argparse.Namespace) -> ExitStatus:
    if job.status in STATUSES_WITH_REPORT:
        return show_outcome(job, client.report(job.id).model_dump(mode="json"), arguments)
    if not arguments.json:
        print_state(job)
    return show_outcome(job, None, arguments)
