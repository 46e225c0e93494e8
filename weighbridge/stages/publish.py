"""The last unit: gives the verdict, and only then makes the output loadable. It may be repeated."""

import hashlib

from weighbridge.checkpoint import CONFIG_NAME
from weighbridge.job import Failure, OutputFile
from weighbridge.report import Report
from weighbridge.stages import workspace
from weighbridge.stages.destination import Destination
from weighbridge.stages.manifest import make_manifest
from weighbridge.stages.protocol import (
    MANIFEST_NAME,
    REPORT_NAME,
    OnProgress,
    Outcome,
    Results,
    UnitResult,
)
from weighbridge.stages.published import describe, published_outcome, success
from weighbridge.stages.state import CONVERT, JobState
from weighbridge.stages.verdict import make_report
from weighbridge.storage.files import CHUNK_BYTES, File, Folder
from weighbridge.storage.locations import open_folder

# `enforce: false` waives limits on quality. It cannot waive a file that is not what was written.
_NEVER_WAIVED = {"damaged_in_storage", "unreadable_output"}


def publish(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    if state.job.request.target is None:
        return _conclude(state, results)[1].model_dump(mode="json")
    destination = Destination(state.job)
    outcome = published_outcome(state.job)  # An earlier attempt may have got to the end.
    if outcome is None:
        destination.require_held()
        report, outcome = _conclude(state, results)
        report_file = _put(state.folder, REPORT_NAME, report.model_dump_json(indent=1).encode())
        if outcome.status == "rejected":
            destination.end()
            return outcome.model_dump(mode="json")
        outcome = success(state.folder.uri, _write_all(state, results, report, report_file))
    state.folder.flush()
    destination.release()
    return outcome.model_dump(mode="json")


def _conclude(state: JobState, results: Results) -> tuple[Report, Outcome]:
    report = make_report(state, results)
    open_folder(state.job.workspace).put(REPORT_NAME, report.model_dump_json().encode())
    if error := _rejection(state, report):
        return report, Outcome(status="rejected", verdict="fail", output=None, error=error)
    return report, Outcome(status="succeeded", verdict=report.verdict, output=None, error=None)


def _rejection(state: JobState, report: Report) -> Failure | None:
    enforce = state.job.request.validation.enforce
    failures = [
        finding
        for finding in report.findings
        if finding.severity == "fail" and (enforce or finding.code in _NEVER_WAIVED)
    ]
    if not failures:
        return None
    others = f" (and {len(failures) - 1} more in the report)" if len(failures) > 1 else ""
    return Failure(code="validation_failed", message=failures[0].message + others)


def _write_all(state: JobState, results: Results, report: Report, report_file: OutputFile) -> bytes:
    """Returns the manifest."""
    conversion, folder = state.conversion, state.folder
    documents = dict(state.documents(results))
    config = documents.pop(CONFIG_NAME, None)
    weights = zip(
        conversion.blueprint.files, workspace.load_all(state.job, results[CONVERT]), strict=True
    )
    files = [OutputFile(name=f.name, size=f.size, sha256=done["sha256"]) for f, done in weights]
    files += [_copy(folder, name, file) for name, file in conversion.side_files.items()]
    files += [_put(folder, name, content) for name, content in documents.items()]
    files += [report_file, *([] if config is None else [describe(CONFIG_NAME, config)])]
    if conversion.is_staged:
        for file in conversion.blueprint.files:
            folder.move(state.stored_name(file.name), file.name)
    manifest = make_manifest(state, report.verdict, files).model_dump_json(indent=1).encode()
    folder.put(MANIFEST_NAME, manifest)
    if config is not None:
        folder.flush()
        folder.put(CONFIG_NAME, config)
    return manifest


def _put(folder: Folder, name: str, content: bytes) -> OutputFile:
    folder.put(name, content)
    return describe(name, content)


def _copy(folder: Folder, name: str, file: File) -> OutputFile:
    if file.size <= CHUNK_BYTES:
        return _put(folder, name, file.read_all())
    folder.delete(name)  # an earlier attempt's
    digest = hashlib.sha256()
    upload = folder.upload(name, file.size)
    try:
        for chunk in file.chunks():
            digest.update(chunk)
            upload.write(chunk)
        upload.flush()
        folder.commit(name, upload.finish())
    except BaseException:
        upload.abort()
        raise
    return OutputFile(name=name, size=file.size, sha256=digest.hexdigest())
