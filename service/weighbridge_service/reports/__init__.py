"""A job's report as a file for people."""

from pathlib import Path
from typing import TYPE_CHECKING

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError

if TYPE_CHECKING:
    from weighbridge.contract.job import Job
    from weighbridge.contract.report import Report

SUFFIXES = (".html", ".md", ".json")


def save_report(job: "Job", report: "Report", path: Path) -> None:
    from weighbridge_service.reports.html import html_report
    from weighbridge_service.reports.markdown import markdown_report

    render = {".html": html_report, ".md": markdown_report}.get(path.suffix.lower())
    text = render(job, report) if render else report.model_dump_json(indent=1)
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise StorageError(
            ErrorCode.REPORT_NOT_SAVED, f"cannot write {path}: {error.strerror}"
        ) from None
