import argparse

from weighbridge_service.cli.local_job import run_and_show
from weighbridge_service.cli.outcome import add_outcome_flags
from weighbridge_service.cli.request_flags import add_request_flags, request_from_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_flags(parser)
    add_outcome_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    return run_and_show(request_from_flags(arguments), arguments)
