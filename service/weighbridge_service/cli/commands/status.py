import argparse

from weighbridge.client import Client
from weighbridge_service.cli import remote
from weighbridge_service.cli.outcome import add_outcome_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_job_argument(parser)
    remote.add_wait_flag(parser)
    add_outcome_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    with Client(arguments.url) as client:
        job = client.job(arguments.job)
        return remote.show(client, remote.follow(client, job) if arguments.wait else job, arguments)
