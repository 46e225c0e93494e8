"""Saves a report in the format that its file's suffix names."""

from collections.abc import Callable
from pathlib import Path

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge_service.reports.html import html_report
from weighbridge_service.reports.markdown import markdown_report

RENDERERS: dict[str, Callable[[Job, Report], str]] = {
    ".html": html_report,
    ".md": markdown_report,
    ".json": lambda _, report: report.model_dump_json(indent=1),
}


def save_report(job: Job, report: Report, path: Path) -> None:
    text = RENDERERS[path.suffix.lower()](job, report)
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        raise StorageError(ErrorCode.REPORT_NOT_SAVED, message) from None
