import argparse
import json
from pathlib import Path

from weighbridge.client import Client
from weighbridge_service.cli import remote
from weighbridge_service.cli.progress import ProgressLine
from weighbridge_service.cli.terminal import ExitStatus
from weighbridge_service.reports.wording import byte_count
from weighbridge_service.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_job_argument(parser)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="made if it does not exist")
    parser.add_argument("--json", action="store_true", help="print the files' paths as JSON")


def main(arguments: argparse.Namespace) -> int:
    progress = ProgressLine()
    with Client(arguments.url) as client:
        try:
            paths = client.download(
                arguments.job,
                arguments.folder,
                on_progress=lambda done, total: progress.update("download", done, total),
            )
        finally:
            progress.clear()
    if arguments.json:
        print(json.dumps({"files": [str(path) for path in paths]}, indent=2))
    else:
        size = byte_count(sum(path.stat().st_size for path in paths))
        print(f"{len(paths)} files, {size}, hashes checked: {printable(str(arguments.folder))}")
    return ExitStatus.SUCCEEDED
