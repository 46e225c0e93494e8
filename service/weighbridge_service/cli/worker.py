"""`weighbridge worker`"""

import argparse
from pathlib import Path

from weighbridge.errors import RequestError
from weighbridge_service import settings
from weighbridge_service.logs import log_to_stderr
from weighbridge_workers.records import QUEUES
from weighbridge_workers.roster import queues_of_this_machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--queues",
        default=",".join(queues_of_this_machine()),
        help="the queues to serve, with commas between; default: cpu, and gpu if there is one",
    )
    parser.add_argument(
        "--concurrency",
        type=int,
        default=1,
        metavar="N",
        help="how many units run at once, each on every core; default: %(default)s",
    )
    parser.add_argument(
        "--heartbeat-file",
        type=Path,
        metavar="FILE",
        help="touched every second once Redis has been reached, for a liveness probe",
    )


def main(arguments: argparse.Namespace) -> int:
    queues = [name.strip() for name in arguments.queues.split(",")]
    if not set(queues) <= set(QUEUES):
        raise RequestError("invalid_setting", f"--queues: the queues are {' and '.join(QUEUES)}")
    if arguments.concurrency < 1:
        raise RequestError("invalid_setting", "--concurrency must be 1 or more")
    redis_url = settings.redis_url()
    if redis_url is None:
        raise RequestError(
            "invalid_setting",
            "a worker needs WEIGHBRIDGE_REDIS_URL; without it, `weighbridge serve` runs the jobs",
        )
    from weighbridge_workers.celery_worker import run_worker

    log_to_stderr()
    return run_worker(
        redis_url, queues, arguments.concurrency, settings.stall_seconds(), arguments.heartbeat_file
    )
