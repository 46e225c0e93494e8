"""Gathers what the units found into the job's report."""

import heapq

from weighbridge.formats.layouts import CONFIG_MISMATCH
from weighbridge.quality.gates import gravest_first, verdict_of
from weighbridge.report import Finding, Report
from weighbridge.stages import workspace
from weighbridge.stages.calibrate import load_calibration
from weighbridge.stages.check import gather_checks
from weighbridge.stages.generate import Generated
from weighbridge.stages.protocol import Results
from weighbridge.stages.state import GENERATE, JobState

_WORST_TENSORS = 10
# What a reader says of a source is moot, or said again as a failure, when it is the candidate.
_OF_SOURCES = (CONFIG_MISMATCH, "kv_scales_dropped")


def make_report(state: JobState, results: Results) -> Report:
    conversion = state.conversion
    checked, drift = gather_checks(state, results)
    generated = Generated()
    if GENERATE in results:
        generated = Generated.model_validate(workspace.load(state.job, results[GENERATE][0]))
    was_run = generated.generation is not None
    findings = [
        *(f for f in conversion.findings if conversion.request.target or f.code not in _OF_SOURCES),
        *load_calibration(state, results).findings,
        *_changed_since(state, checked.versions),
        *checked.findings,
        *([drift.finding(was_run, may_publish=bool(conversion.request.target))] if drift else []),
        *generated.findings,
    ]
    sqnrs = {t.name: t.sqnr_db for t in checked.tensors if t.sqnr_db is not None}
    level = conversion.level
    return Report(
        verdict=None if level == "none" else verdict_of(findings),
        level="weights" if level == "generation" and not was_run else level,
        source_bytes=conversion.source.stored_bytes,
        output_bytes=conversion.output_bytes if conversion.request.target else None,
        findings=gravest_first(findings, sqnrs),
        gates=checked.gates + generated.gates,
        worst_tensors=heapq.nsmallest(_WORST_TENSORS, sqnrs, key=sqnrs.__getitem__),
        tensors=checked.tensors,
        generation=generated.generation,
    )


def _changed_since(state: JobState, versions: list[str | None]) -> list[Finding]:
    stored = state.weight_files()
    findings = []
    for planned, version in zip(state.conversion.blueprint.files, versions, strict=False):
        file = stored.get(planned.name)
        # An earlier attempt to publish may have moved a staged file into place already.
        moved = file is None and state.conversion.is_staged and state.folder.file(planned.name)
        if not moved and (file.version if file else None) != version:
            message = f"{planned.name} changed after it was checked"
            findings.append(Finding(severity="fail", code="damaged_in_storage", message=message))
    return findings
