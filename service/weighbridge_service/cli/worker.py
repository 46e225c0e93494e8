"""`weighbridge worker`"""

import argparse
import logging
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge_service import settings
from weighbridge_service.logs import log_to_stderr
from weighbridge_workers.gpu_check import gpu_obstacle
from weighbridge_workers.records import CPU_QUEUE, GPU_QUEUE, QUEUES
from weighbridge_workers.roster import queues_of_this_machine

_log = logging.getLogger(__name__)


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
    redis_url = settings.redis_url()
    if redis_url is None:
        raise RequestError(
            ErrorCode.INVALID_SETTING,
            "a worker needs WEIGHBRIDGE_REDIS_URL; without it, `weighbridge serve` runs the jobs",
        )
    from weighbridge_workers.celery_worker import run_worker

    log_to_stderr()
    seconds = settings.stall_seconds(), settings.drain_seconds()
    return run_worker(
        redis_url, _servable(queues), arguments.concurrency, *seconds, arguments.heartbeat_file
    )


def _servable(queues: list[str]) -> list[str]:
    """Leaves out the gpu queue if there is no GPU, as its work would fall to the CPU unnoticed."""
    obstacle = gpu_obstacle() if GPU_QUEUE in queues else None
    if obstacle is None:
        return queues
    message = (
        f"this worker cannot serve the gpu queue, as {obstacle}; it needs an NVIDIA GPU, torch's "
        "CUDA build, and the driver's libraries on LD_LIBRARY_PATH"
    )
    if CPU_QUEUE not in queues:
        raise RequestError(ErrorCode.NO_GPU, message)
    _log.error("%s", message, extra={"code": ErrorCode.NO_GPU})
    return [CPU_QUEUE]
