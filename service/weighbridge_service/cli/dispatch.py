"""Parses a command line, runs its command, and turns an error into an exit status."""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from weighbridge.contract.errors import RequestError, WeighbridgeError
from weighbridge_service.cli.commands import COMMANDS
from weighbridge_service.cli.terminal import ExitStatus, print_error
from weighbridge_service.cli.usage import Parser, suggestion
from weighbridge_workers.unit_process import UnitProcess


def run_command(words: Sequence[str], unit_process: UnitProcess) -> int:
    arguments = argparse.Namespace()
    try:
        arguments = parse_command(words)
        arguments.unit_process = unit_process
        status: int = arguments.main(arguments)
        sys.stdout.flush()
        return status
    except WeighbridgeError as error:
        print_error(error.code, error.message)
        if getattr(arguments, "json", False):
            print(json.dumps({"error": {"code": error.code, "message": error.message}}))
        return ExitStatus.WRONG_REQUEST if isinstance(error, RequestError) else ExitStatus.FAILED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitStatus.FAILED


def parse_command(words: Sequence[str]) -> argparse.Namespace:
    if words and words[0] in COMMANDS:
        name = words[0]
        module = importlib.import_module(f"weighbridge_service.cli.commands.{name}")
        parser = Parser(f"weighbridge {name}", COMMANDS[name].purpose, COMMANDS[name].examples)
        module.add_arguments(parser)
        parser.set_defaults(main=module.main)
        return parser.parse_words(words[1:])
    parser = _main_parser()
    if not words:
        parser.exit(ExitStatus.WRONG_REQUEST, parser.format_help())
    if not words[0].startswith("-"):
        parser.error(f"unknown command {words[0]!r}{suggestion(words[0], COMMANDS)}")
    return parser.parse_args(words)  # This prints the help, or what is wrong, and exits.


def _main_parser() -> Parser:
    purpose = "Converts model checkpoints, and proves that the result works."
    examples = [COMMANDS["convert"].examples[0], "serve", "convert --help"]
    parser = Parser("weighbridge", purpose, examples)
    statuses = "0 succeeded, 1 failed, 2 wrong usage or request, 3 rejected"
    parser.epilog = f"{parser.epilog}\n\nexit status: {statuses}"
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('weighbridge')}")
    subparsers = parser.add_subparsers(
        title="commands", required=True, metavar="COMMAND", parser_class=argparse.ArgumentParser
    )
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.purpose)
    return parser
