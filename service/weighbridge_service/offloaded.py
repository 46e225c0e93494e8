"""The API hands this work to a subprocess, because its memory grows with a model's tensors."""

import tempfile
from pathlib import Path

from weighbridge.stages.conversion import plan_request
from weighbridge.stages.protocol import JobContext, OnProgress, Results, UnitResult
from weighbridge_service.stored_reports import read_report, report_file
from weighbridge_workers.scratch import reporting_full_disk


def write_document(
    job: JobContext, kind: str, index: int, results: Results, on_progress: OnProgress
) -> UnitResult:
    """Writes the job's plan, or else its report, to the scratch folder, and returns the path."""
    if kind == "plan":
        text = plan_request(job.request, job.allow).model_dump_json()
    else:
        text = read_report(report_file(job))
    path = Path(tempfile.gettempdir(), "document.json")
    with reporting_full_disk():
        path.write_text(text, encoding="utf-8")
    return {"path": str(path)}
