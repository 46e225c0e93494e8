"""`weighbridge convert`"""

import argparse

from weighbridge_service.cli.request_flags import add_request_flags, request_from_flags
from weighbridge_workers.unit_process import UnitProcess


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the job and its report as JSON")


def main(arguments: argparse.Namespace) -> int:
    request = request_from_flags(arguments)
    process = UnitProcess()
    process.start()
    try:
        from weighbridge_service.cli.local_job import run_and_show

        return run_and_show(request, process, as_json=arguments.json)
    finally:
        process.stop()
