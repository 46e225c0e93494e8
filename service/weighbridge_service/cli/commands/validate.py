import argparse

from weighbridge_service.cli.commands.convert import main
from weighbridge_service.cli.outcome import add_outcome_flags
from weighbridge_service.cli.request_flags import add_validation_flags

__all__ = ["add_arguments", "main"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_validation_flags(parser)
    add_outcome_flags(parser)
