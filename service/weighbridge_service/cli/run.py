"""`weighbridge run`"""

import argparse
from pathlib import Path

from weighbridge_service.cli.outcome import add_outcome_flags
from weighbridge_workers.unit_process import UnitProcess


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job_file", type=Path, metavar="JOB_FILE", help="a body for POST /jobs")
    add_outcome_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    # The subprocess loads its libraries while this process loads its own.
    process = UnitProcess()
    process.start()
    try:
        from weighbridge.request_parsing import read_job_file
        from weighbridge_service.cli.local_job import run_and_show

        return run_and_show(read_job_file(arguments.job_file), process, arguments)
    finally:
        process.stop()
