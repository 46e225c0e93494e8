"""The `weighbridge` command.

A subcommand is a module here with `add_arguments(parser)` and `main(arguments) -> int`, and a line
in `COMMANDS`. Only the chosen one is imported, so none pays for another's libraries.
"""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence

from weighbridge.errors import RequestError, WeighbridgeError
from weighbridge_service.cli.terminal import ExitStatus, printable

COMMANDS = {
    "convert": "convert a checkpoint, weigh the result and publish it",
    "inspect": "show a checkpoint's format, family, types and sizes",
    "validate": "weigh a checkpoint that any tool made, against its original or alone",
    "plan": "show what a conversion would write, and write nothing",
    "run": "run a JSON or YAML job file, with no server",
    "serve": "start the HTTP service",
    "worker": "run jobs for a service in cluster mode",
}


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="weighbridge",
        description="Converts model checkpoints, and proves that the result works.",
        epilog="Exit status: 0 succeeded, 1 failed, 2 wrong usage or request, 3 rejected.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        if name in words[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
            # Only this way may an optional positional argument follow a flag.
            return command.parse_intermixed_args(words[1:])
    return parser.parse_args(words)  # Prints the help, or what is wrong, and exits.


def main() -> int:
    arguments = _parse(sys.argv[1:])
    try:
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
