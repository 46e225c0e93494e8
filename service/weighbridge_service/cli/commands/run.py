import argparse
from pathlib import Path

from weighbridge.contract.parsing import read_job_file
from weighbridge_service.cli.local_job import run_and_show
from weighbridge_service.cli.outcome import add_outcome_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job_file", type=Path, metavar="JOB_FILE", help="a body for POST /jobs")
    add_outcome_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    return run_and_show(read_job_file(arguments.job_file), arguments)
