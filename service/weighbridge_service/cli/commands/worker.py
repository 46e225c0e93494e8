import argparse
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge_service.logs import log_to_stderr
from weighbridge_service.settings import WorkerSettings
from weighbridge_workers.celery_worker import run_worker
from weighbridge_workers.gpu_check import servable_queues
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
        help="touched every second once Redis has been reached, and empty while Redis is out",
    )


def main(arguments: argparse.Namespace) -> int:
    queues = [name.strip() for name in arguments.queues.split(",")]
    if not set(queues) <= set(QUEUES):
        raise RequestError(
            ErrorCode.INVALID_SETTING, f"--queues: the queues are {' and '.join(QUEUES)}"
        )
    if arguments.concurrency < 1:
        raise RequestError(ErrorCode.INVALID_SETTING, "--concurrency must be 1 or more")
    settings = WorkerSettings.read()
    if settings.redis_url is None:
        raise RequestError(
            ErrorCode.INVALID_SETTING,
            "a worker needs WEIGHBRIDGE_REDIS_URL; without it, `weighbridge serve` runs the jobs",
        )
    log_to_stderr()
    return run_worker(
        settings.redis_url,
        servable_queues(queues),
        arguments.concurrency,
        settings.stall_seconds,
        settings.drain_seconds,
        arguments.heartbeat_file,
    )
