"""The API hands this work to a subprocess, because its memory grows with a model's tensors."""

import tempfile
from pathlib import Path

from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import Job
from weighbridge.stages.conversion import plan_request
from weighbridge.stages.protocol import JobContext, OnProgress, Results, UnitResult
from weighbridge_service.comparing.comparison import compare
from weighbridge_service.comparing.entries import entry_of_job
from weighbridge_service.comparing.rendering import render_comparison
from weighbridge_service.reports.saving import render_report
from weighbridge_service.stored_reports import read_report, report_file
from weighbridge_workers.scratch import reporting_full_disk


def write_document(
    job: JobContext, name: str, index: int, results: Results, on_progress: OnProgress
) -> UnitResult:
    """Writes the document of this name, such as `report.md`, and returns its path."""
    try:
        text = _make(job, Path(name), results)
    except WeighbridgeError as error:
        if error.retryable or not error.faults:
            raise
        # A unit's failure has no place for the fields.
        return {"refusal": {"code": error.code, "message": error.message, "faults": error.faults}}
    path = Path(tempfile.gettempdir(), name)
    with reporting_full_disk():
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    return {"path": str(path)}


def _make(context: JobContext, name: Path, results: Results) -> str:
    if name.stem == "plan":
        return plan_request(context.request, context.allow).model_dump_json()
    ended = (
        (Job.model_validate(each["job"]), read_report(report_file(each["workspace"])))
        for each in results["ended"]
    )
    if name.stem == "comparison":
        return render_comparison(compare(entry_of_job(*each) for each in ended), name.suffix)
    job, report = next(ended)
    if name.suffix == ".json":
        return report.model_dump_json()
    return render_report(job, report, name.suffix)
