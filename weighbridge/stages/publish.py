"""Runs the last unit, which gives the verdict and only then makes the output loadable."""

import hashlib
import logging
from collections.abc import Container
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

from weighbridge.checkpoint import CONFIG_NAME
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.file_names import CARD_NAME, MANIFEST_NAME, REPORT_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.job import Failure, OutputFile, StageName
from weighbridge.contract.report import Report, Verdict
from weighbridge.formats.registry import adapter_files
from weighbridge.stages import workspace
from weighbridge.stages.destination import Destination
from weighbridge.stages.manifest import Manifest, PinnedFile, PinnedSource
from weighbridge.stages.model_card import model_card
from weighbridge.stages.protocol import JobContext, OnProgress, Outcome, Results, UnitResult
from weighbridge.stages.published import output_file, published_outcome, success
from weighbridge.stages.state import JobState
from weighbridge.stages.verdict import make_report
from weighbridge.storage.files import CHUNK_BYTES, File, taken
from weighbridge.storage.locations import is_local, open_folder
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot

# `enforce: false` waives limits on quality. It cannot waive a file that is not what was written.
_NEVER_WAIVED = {FindingCode.DAMAGED_IN_STORAGE, FindingCode.UNREADABLE_OUTPUT}

_log = logging.getLogger(__name__)


def publish(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    """Publishes the output or rejects it. It may be repeated."""
    if state.job.request.target is None:
        return _conclude(state, results)[1].model_dump(mode="json")
    if outcome := settle_published(state.job):  # An earlier attempt got to the end.
        return outcome.model_dump(mode="json")
    summary, destination = state.summary, Destination(state.job)
    weights = {file.name for file in summary.files}
    destination.remove({*summary.output_names} - weights)
    report, outcome = _conclude(state, results)
    report_file = _put(destination, REPORT_NAME, report.model_dump_json(indent=1).encode())
    if outcome.status == "rejected":
        destination.end()
    else:
        manifest = _write_all(state, results, report, report_file, on_progress)
        _release_destination(destination)
        outcome = success(destination.folder.uri, manifest)
    return outcome.model_dump(mode="json")


def settle_published(job: JobContext) -> Outcome | None:
    """Returns the job's success if it has published, and then clears what else it left."""
    if outcome := published_outcome(job):
        _release_destination(Destination(job))
    return outcome


def _release_destination(destination: Destination) -> None:
    destination.folder.flush()
    try:
        destination.release()
    except StorageError as error:  # The result is published, so the job has succeeded all the same.
        _log.warning("a claim stays beside the published files: %s", error)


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
    return Failure(code=ErrorCode.VALIDATION_FAILED, message=failures[0].message + others)


def _write_all(
    state: JobState,
    results: Results,
    report: Report,
    report_file: OutputFile,
    on_progress: OnProgress,
) -> bytes:
    """Writes all that is left, the file that completes it last, and returns the manifest."""
    summary, destination = state.summary, Destination(state.job)
    folder, small_files = destination.folder, state.small_files(results)
    config = small_files.pop(CONFIG_NAME, None)
    small_files[CARD_NAME] = model_card(
        state.request, state.inputs, state.side_files, report, state.snippets()
    )
    written = workspace.load_all(state.job, results[StageName.CONVERT])
    files = [
        OutputFile(name=file.name, size=file.size, sha256=result["sha256"])
        for file, result in zip(summary.files, written, strict=True)
    ]

    def move(name: str) -> None:
        folder.move(state.stored_name(name), name, on_progress)

    with Pool(remote=not is_local(folder.uri)) as pool:
        list(pool.map(partial(destination.require_intact, on_progress=on_progress), files))
        files += pool.map(partial(_copy, destination, on_progress), state.side_files.items())
        files += [_put(destination, name, content) for name, content in small_files.items()]
        files += [report_file, *([] if config is None else [output_file(CONFIG_NAME, config)])]
        if summary.is_staged:
            if foreign := folder.file(summary.last_file) or folder.file(MANIFEST_NAME):
                raise taken(foreign.uri)  # Found later, it would leave loadable weights behind.
            list(pool.map(move, [file.name for file in summary.files]))
    manifest = _make_manifest(state, report.verdict, files).model_dump_json(indent=1).encode()
    destination.require_held()  # The weights may have been deleted meanwhile, with the folder.
    destination.write(MANIFEST_NAME, manifest)
    if config is not None:
        folder.flush()
        destination.write(CONFIG_NAME, config)
    return manifest


def _put(destination: Destination, name: str, content: bytes) -> OutputFile:
    destination.write(name, content)
    return output_file(name, content)


def _copy(destination: Destination, on_progress: OnProgress, named: tuple[str, File]) -> OutputFile:
    name, file = named
    if not is_uploaded(file):
        on_progress(file.size)
        return _put(destination, name, file.read_all())
    digest = hashlib.sha256()
    with destination.folder.upload(name, file.size) as upload:
        for chunk in file.chunks():
            digest.update(chunk)
            upload.write(chunk)
            on_progress(len(chunk))
        upload.flush()
        destination.folder.commit(name, upload.finish())
    return OutputFile(name=name, size=file.size, sha256=digest.hexdigest())


def is_uploaded(side_file: File) -> bool:
    """Returns whether the file is too large to be copied in one piece."""
    return side_file.size > CHUNK_BYTES


def _pinned(snapshot: Snapshot, format: str, names: Container[str]) -> PinnedSource:
    files = [
        PinnedFile(name=name, size=file.size, version=file.version)
        for name, file in snapshot.files.items()
        if name in names
    ]
    return PinnedSource(uri=snapshot.uri, format=format, files=files)


def _make_manifest(state: JobState, verdict: Verdict | None, files: list[OutputFile]) -> Manifest:
    summary, snapshot = state.summary, state.inputs["source"]
    # What else lies beside a file that was named alone is not listed, as it may be private.
    read = {snapshot.named, *state.side_files} if snapshot.named else snapshot.files.keys()
    adapter = None
    if own := state.inputs.get("adapter"):
        taken = (name for name, file in state.side_files.items() if file is own.files.get(name))
        adapter = _pinned(own, "peft-lora", {*adapter_files(own), *taken})
    libraries = ["weighbridge"]
    if summary.level == "generation":
        libraries += ["torch", "transformers"]
    details = state.details()
    return Manifest(
        job_id=state.job.id,
        created_at=datetime.now(UTC),
        request=state.request.model_copy(update={"webhook": None}),  # Its URL may be secret.
        source=_pinned(snapshot, summary.source_format, read),
        adapter=adapter,
        versions={library: version(library) for library in libraries},
        verdict=verdict,
        source_bytes=summary.source_bytes,
        output_bytes=summary.output_bytes,
        layout=None if details is None else dict(details),
        files=files,
    )
