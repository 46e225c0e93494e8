"""The `weighbridge` command.

A subcommand is a module here with `add_arguments(parser)` and `main(arguments) -> int`, and a line
in `COMMANDS` and in `EXAMPLES`. Only the chosen one is imported, so none pays for another's
libraries.
"""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from weighbridge.contract.errors import RequestError, WeighbridgeError
from weighbridge_service.cli.head_start import early_unit_process
from weighbridge_service.cli.terminal import ExitStatus, fill_closed_streams, printable
from weighbridge_service.cli.usage import EXAMPLES, Parser, suggestion

COMMANDS = {
    "convert": "convert a checkpoint, weigh the result and publish it",
    "validate": "weigh a checkpoint that any tool made, against its original or alone",
    "plan": "show what a conversion would write, and write nothing",
    "inspect": "show a checkpoint's format, family, types and sizes",
    "run": "run a JSON or YAML job file, with no server",
    "report": "save a published result's report as HTML or Markdown",
    "serve": "start the HTTP service and its dashboard",
    "worker": "run jobs for a service in cluster mode",
    "submit": "send a job to a service",
    "status": "show a service's job, and its report once it has one",
    "list": "list a service's jobs, the newest first",
    "cancel": "stop a service's job",
    "download": "fetch a job's files from a service, and check their hashes",
}
_LOCAL_JOBS = ("convert", "validate", "run")
"""Their arguments also hold the `process` in which the job's units are to run."""


def parse_command(words: Sequence[str]) -> argparse.Namespace:
    if words and words[0] in COMMANDS:
        name = words[0]
        command = Parser(f"weighbridge {name}", COMMANDS[name], EXAMPLES[name])
        module = importlib.import_module(f"{__name__}.{name}")
        module.add_arguments(command)
        command.set_defaults(main=module.main)
        return command.parse_words(words[1:])
    purpose = "Converts model checkpoints, and proves that the result works."
    parser = Parser("weighbridge", purpose, [EXAMPLES["convert"][0], "serve", "convert --help"])
    statuses = "0 succeeded, 1 failed, 2 wrong usage or request, 3 rejected"
    parser.epilog = f"{parser.epilog}\n\nexit status: {statuses}"
    commands = parser.add_subparsers(
        title="commands", required=True, metavar="COMMAND", parser_class=argparse.ArgumentParser
    )
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    if not words:
        parser.exit(ExitStatus.WRONG_REQUEST, parser.format_help())
    if not words[0].startswith("-"):
        parser.error(f"unknown command {words[0]!r}{suggestion(words[0], COMMANDS)}")
    return parser.parse_args(words)  # Prints the help, or what is wrong, and exits.


def main() -> int:
    fill_closed_streams()
    words, arguments = sys.argv[1:], argparse.Namespace()
    try:
        with (
            early_unit_process() if words and words[0] in _LOCAL_JOBS else nullcontext() as process
        ):
            arguments = parse_command(words)
            arguments.process = process
            status: int = arguments.main(arguments)
        sys.stdout.flush()
        return status
    except WeighbridgeError as error:
        print(f"error ({error.code}): {printable(error.message)}", file=sys.stderr)
        if getattr(arguments, "json", False):
            print(json.dumps({"error": {"code": error.code, "message": error.message}}))
        return ExitStatus.WRONG_REQUEST if isinstance(error, RequestError) else ExitStatus.FAILED
    except KeyboardInterrupt:
        return ExitStatus.FAILED
    except BrokenPipeError:
        # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitStatus.FAILED
