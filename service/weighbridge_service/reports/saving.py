"""Renders a report in the format that a file's suffix names."""

from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge_service.reports.html import html_report
from weighbridge_service.reports.markdown import markdown_report

SUFFIXES = (".html", ".md", ".json")


def render_report(job: Job, report: Report, suffix: str) -> str:
    if suffix == ".json":
        return report.model_dump_json(indent=1)
    return html_report(job, report) if suffix == ".html" else markdown_report(job, report)


def save_report(job: Job, report: Report, path: Path) -> None:
    save_text(render_report(job, report, path.suffix.lower()), path)


def save_text(text: str, path: Path) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        raise StorageError(ErrorCode.REPORT_NOT_SAVED, message) from None
