"""Shows a job and saves its report, wherever the job ran."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge_service.cli.summary import print_job
from weighbridge_service.cli.terminal import ExitStatus, print_error
from weighbridge_service.reports.saving import SUFFIXES, save_report

STATUSES_WITH_REPORT = ("succeeded", "rejected")
_EXIT_STATUS = {
    "rejected": ExitStatus.REJECTED,
    "failed": ExitStatus.FAILED,
    "cancelled": ExitStatus.FAILED,
}


def report_path(text: str) -> Path:
    """Checks a report's path at once, since the job may take hours."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(SUFFIXES)}")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(
            f"cannot write {text}; name a file in a folder that exists"
        )
    return path


def add_outcome_flags(
    parser: argparse.ArgumentParser, printed: str = "the job and its report", saved: str = "report"
) -> None:
    parser.add_argument("--json", action="store_true", help=f"print {printed} as JSON")
    parser.add_argument(
        "--report",
        action="append",
        default=[],
        type=report_path,
        metavar="FILE",
        help=f"save the {saved} as .html, .md or .json; repeat the flag for more",
    )


def show_outcome(
    job: Job, report: dict[str, Any] | None, arguments: argparse.Namespace
) -> ExitStatus:
    if job.error:
        print_error(job.error.code, job.error.message)
    if arguments.json:
        print(json.dumps(job.model_dump(mode="json") | {"report": report}, indent=2))
    if report and (arguments.report or not arguments.json):
        _save_and_print(job, report, arguments)
    if job.status == "cancelled":
        print("cancelled; nothing was published", file=sys.stderr)
    if arguments.report and not report:
        print(f"no report was saved: a job that is {job.status} has none", file=sys.stderr)
        return ExitStatus.FAILED
    return _EXIT_STATUS.get(job.status, ExitStatus.SUCCEEDED)


def _save_and_print(job: Job, document: dict[str, Any], arguments: argparse.Namespace) -> None:
    report = Report.model_validate(document)
    for path in arguments.report:
        save_report(job, report, path)
    if not arguments.json:
        print_job(job, report)
