import argparse
import json
import sys
from itertools import islice
from typing import get_args

from weighbridge.client import Client
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.job import Status
from weighbridge_service.cli import remote
from weighbridge_service.cli.summary import print_jobs
from weighbridge_service.cli.terminal import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_service_flags(parser)
    parser.add_argument("--status", choices=get_args(Status))
    remote.add_label_flag(parser, "only jobs that have it")
    parser.add_argument("--limit", type=int, default=20, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the jobs as JSON")


def main(arguments: argparse.Namespace) -> int:
    if arguments.limit < 1:
        raise RequestError(ErrorCode.INVALID_REQUEST, "--limit must be 1 or more")
    with Client(arguments.url) as client:
        jobs = list(islice(client.jobs(arguments.status, dict(arguments.label)), arguments.limit))
    if arguments.json:
        print(json.dumps({"jobs": [job.model_dump(mode="json") for job in jobs]}, indent=2))
    elif jobs:
        print_jobs(jobs)
    else:
        print("no jobs found", file=sys.stderr)
    return ExitStatus.SUCCEEDED
