"""Gathers what the units found into the job's report."""

from weighbridge.quality.gates import gravest_first, verdict_of, worst_gates
from weighbridge.report import Finding, Report
from weighbridge.stages import workspace
from weighbridge.stages.check import Checked, load_checks
from weighbridge.stages.generate import Generated
from weighbridge.stages.protocol import Results
from weighbridge.stages.state import GENERATE, JobState


def make_report(state: JobState, results: Results) -> Report:
    conversion = state.conversion
    checks = load_checks(state, results)
    generated = Generated()
    if GENERATE in results:
        generated = Generated.model_validate(workspace.load(state.job, results[GENERATE][0]))
    findings = gravest_first(
        [
            *(finding for checked in checks for finding in checked.findings),
            *_changed_since(state, checks),
            *generated.findings,
            *conversion.findings,
        ]
    )
    level = conversion.level
    return Report(
        verdict=None if level == "none" else verdict_of(findings),
        level="weights" if level == "generation" and not generated.generation else level,
        source_bytes=conversion.source.stored_bytes,
        output_bytes=conversion.output_bytes,
        findings=findings,
        gates=worst_gates(gate for checked in checks for gate in checked.gates) + generated.gates,
        tensors=[tensor for checked in checks for tensor in checked.tensors],
        generation=generated.generation,
    )


def _changed_since(state: JobState, checks: list[Checked]) -> list[Finding]:
    stored = state.weight_files()
    findings = []
    for planned, checked in zip(state.conversion.blueprint.files, checks, strict=False):
        file = stored.get(planned.name)
        # An earlier attempt to publish may have moved a staged file into place already.
        moved = file is None and state.conversion.is_staged and state.folder.file(planned.name)
        if not moved and (file.version if file else None) != checked.version:
            message = f"{planned.name} changed after it was checked"
            findings.append(Finding(severity="fail", code="damaged_in_storage", message=message))
    return findings
