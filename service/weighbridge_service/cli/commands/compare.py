import argparse
import json
import re
from pathlib import Path

from weighbridge.client import Client
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge_service.cli import remote
from weighbridge_service.cli.outcome import add_outcome_flags
from weighbridge_service.cli.summary import print_comparison
from weighbridge_service.cli.terminal import ExitStatus
from weighbridge_service.comparing.comparison import compare
from weighbridge_service.comparing.documents import MAX_RESULTS
from weighbridge_service.comparing.entries import Entry, entry_at, entry_of_job
from weighbridge_service.comparing.rendering import render_comparison
from weighbridge_service.reports.saving import save_text

_JOB_ID = re.compile("[0-9a-f]{16,32}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="RESULT",
        help="a result's folder in any storage, a report saved as .json, or a job's id",
    )
    add_outcome_flags(parser, "the comparison", "comparison")
    remote.add_service_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    names = list(dict.fromkeys(arguments.results))
    if not 2 <= len(names) <= MAX_RESULTS:
        message = f"a comparison takes 2 to {MAX_RESULTS} different results, not {len(names)}"
        raise RequestError(ErrorCode.INVALID_REQUEST, message)
    if taken := {path.resolve() for path in arguments.report} & {Path(n).resolve() for n in names}:
        message = f"--report would overwrite {taken.pop()}, which is compared; name another file"
        raise RequestError(ErrorCode.INVALID_REQUEST, message)
    comparison = compare(_entry(name, arguments.url) for name in names)
    for path in arguments.report:
        save_text(render_comparison(comparison, path.suffix.lower()), path)
    if arguments.json:
        print(json.dumps(json.loads(comparison.model_dump_json()), indent=2))
    else:
        print_comparison(comparison)
    return ExitStatus.SUCCEEDED


def _entry(name: str, url: str | None) -> Entry:
    if not _JOB_ID.fullmatch(name) or Path(name).exists():
        return entry_at(name)
    with Client(url) as client:
        return entry_of_job(client.job(name), client.report(name))
