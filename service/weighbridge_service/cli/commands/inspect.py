import argparse
import json

from weighbridge.formats.inspection import inspect_checkpoint
from weighbridge.storage.snapshot import take_snapshot
from weighbridge_service.cli.summary import print_inspection
from weighbridge_service.cli.terminal import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or one file, in any storage")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument("--metadata", action="store_true", help="list a GGUF's keys")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def main(arguments: argparse.Namespace) -> int:
    inspection = inspect_checkpoint(take_snapshot("source", arguments.source))
    if arguments.json:
        print(json.dumps(json.loads(inspection.model_dump_json()), indent=2))
    else:
        print_inspection(inspection, arguments.tensors, arguments.metadata)
    return ExitStatus.SUCCEEDED
