"""Gathers what the units found into the job's report."""

import heapq

from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.job import StageName
from weighbridge.contract.report import CalibrationRecord, CheckName, Mix, Report
from weighbridge.contract.targets import MixedTarget
from weighbridge.quality.checks import (
    CHECK_NAMES,
    Examination,
    not_run,
    scope_of,
    to_check,
    unmeasured_gates,
)
from weighbridge.quality.gates import gravest_first, verdict_of
from weighbridge.quality.moved_weights import MovedWeights
from weighbridge.rounding.notes import scarcity_notes
from weighbridge.runtimes.findings import corrected, unfit_for, unless_for_another
from weighbridge.stages import workspace
from weighbridge.stages.calibrate import load_calibration
from weighbridge.stages.check import Checked, gather_checks
from weighbridge.stages.generate import Generated
from weighbridge.stages.mixing import scaled_to, unmeasured_mix
from weighbridge.stages.protocol import Results
from weighbridge.stages.rounded import round_result
from weighbridge.stages.state import JobState

_WORST_TENSORS = 10
_UNREADABLE = "The checkpoint could not be read."
# What a reader says of a source is moot, or said again as a failure, when it is the candidate.
_OF_SOURCES = (FindingCode.CONFIG_MISMATCH, FindingCode.KV_SCALES_DROPPED)
_OF_TRANSFORMERS = {FindingCode.TRANSFORMERS_MISREADS, FindingCode.TRANSFORMERS_REFUSES}


def make_report(state: JobState, results: Results) -> Report:
    summary, request = state.summary, state.request
    checked, moved = gather_checks(state, results)
    generated = Generated()
    if StageName.GENERATE in results:
        generated = Generated.model_validate(
            workspace.load(state.job, results[StageName.GENERATE][0])
        )
    planned = [f for f in state.findings() if request.target or f.code not in _OF_SOURCES]
    examinations = _examinations(state, checked, generated, moved, planned)
    found = [each for examination in examinations.values() for each in examination.findings]
    runtimes = list(corrected(state.runtimes(), found))
    for name, examination in examinations.items():
        relevant = unless_for_another(examination.findings, request.runtime)
        examinations[name] = examination.model_copy(update={"findings": relevant})
    # What transformers has now shown, the plan need not foretell as well.
    shown = {each.code for each in examinations["loading"].findings} & _OF_TRANSFORMERS
    planned = [each for each in planned if each.code not in shown]
    why_not_run = None if generated.was_run else examinations["model"].account
    calibration, mix = _rounding(state, results)
    findings = [
        *unfit_for(request.runtime, runtimes),
        *planned,
        *(scarcity_notes(calibration) if calibration else ()),
        *load_calibration(state, results).findings,
        *(each for examination in examinations.values() for each in examination.findings),
    ]
    gates = checked.gates + generated.gates
    # A result that has failed already is not run, and needs no second reason.
    if verdict_of(findings) != "fail" or not request.validation.enforce:
        findings += unmeasured_gates(request, gates, bool(checked.tensors), why_not_run)
    sqnrs = {t.name: t.sqnr_db for t in checked.tensors if t.sqnr_db is not None}
    level, checks = summary.level, [to_check(examinations[name]) for name in CHECK_NAMES]
    return Report(
        verdict=None if level == "none" else verdict_of(findings),
        level="weights" if level == "generation" and not generated.was_run else level,
        scope=scope_of(checks),
        checks=checks,
        source_bytes=summary.source_bytes,
        output_bytes=summary.output_bytes if request.target else None,
        findings=gravest_first(findings, sqnrs),
        gates=gates,
        worst_tensors=heapq.nsmallest(_WORST_TENSORS, sqnrs, key=sqnrs.__getitem__),
        tensors=checked.tensors,
        generation=generated.generation,
        outputs=generated.outputs,
        runtimes=runtimes,
        with_rounded_inputs=generated.with_rounded_inputs,
        without_adapter=generated.without_adapter,
        calibration=calibration,
        mix=mix and scaled_to(mix, generated.generation),
        request=request.model_copy(update={"webhook": None, "labels": {}}),
    )


def _rounding(state: JobState, results: Results) -> tuple[CalibrationRecord | None, Mix | None]:
    rounded = round_result(state.job, results)
    calibration = CalibrationRecord.model_validate(rounded["calibration"]) if rounded else None
    if "mix" in rounded:
        return calibration, Mix.model_validate(rounded["mix"])
    is_mixed = isinstance(state.request.target, MixedTarget)
    return calibration, unmeasured_mix(state) if is_mixed else None


def _examinations(
    state: JobState,
    checked: Checked,
    generated: Generated,
    moved: MovedWeights | None,
    planned: list[Finding],
) -> dict[CheckName, Examination]:
    """Returns every check, with the reason for each that no unit made."""
    summary = state.summary
    if summary.level == "none":
        return {name: not_run(name, "The level is `none`.") for name in CHECK_NAMES}
    if refusals := [each for each in planned if each.severity == "fail"]:
        unread = {name: not_run(name, _UNREADABLE) for name in CHECK_NAMES}
        return unread | {"structure": Examination(name="structure", account="", findings=refusals)}
    made = {each.name: each for each in (*checked.examinations, *generated.examinations)}
    made["weights"] = _weights(state, checked, moved, generated.was_run)
    if "model" not in made and (generated.was_run or generated.findings):
        account = "It was run on a text." if generated.was_run else generated.findings[0].message
        made["model"] = Examination(
            name="model", account=account, was_run=generated.was_run, findings=generated.findings
        )
    if (
        "loading" in made
        and "structure" in made
        and to_check(made["loading"]).status in ("pass", "warn")
    ):
        # The class itself has now said that the names and shapes fit.
        overruled = (Cause.UNCONFIRMED, Cause.CLASS_FACTS)
        confirmed = [each for each in made["structure"].findings if each.cause not in overruled]
        made["structure"] = made["structure"].model_copy(update={"findings": confirmed})
    elif "structure" in made:
        standing = [
            each.model_copy(update={"cause": None}) if each.cause == Cause.CLASS_FACTS else each
            for each in made["structure"].findings
        ]
        made["structure"] = made["structure"].model_copy(update={"findings": standing})
    if summary.level == "weights":
        skipped = (each.message for each in planned if each.code == FindingCode.GENERATION_SKIPPED)
        reason = next(skipped, "The level is `weights`; `auto` also builds and runs the model.")
        made |= {name: not_run(name, reason) for name in ("loading", "model")}
    is_unreadable = any(each.code == FindingCode.UNREADABLE_OUTPUT for each in checked.findings)
    otherwise = _UNREADABLE if is_unreadable else "The worker's release did not have this check."
    return {name: made.get(name) or not_run(name, otherwise) for name in CHECK_NAMES}


def _weights(
    state: JobState, checked: Checked, moved: MovedWeights | None, was_run: bool
) -> Examination:
    request = state.request
    of_others = {each for examination in checked.examinations for each in examination.findings}
    findings = [
        *_changed_since(state, checked.versions),
        *(each for each in checked.findings if each not in of_others),
        *([moved.finding(was_run, may_publish=bool(request.target))] if moved else []),
    ]
    if not state.summary.has_reference:
        account = "No weight is NaN or Inf. There is no reference to compare them with."
    elif checked.tensors or findings:
        whose = "reference" if request.reference else "source"
        account = f"{len(checked.tensors)} tensors were read back and compared with the {whose}'s."
    else:
        return not_run("weights", "No tensor has a counterpart in the reference.")
    return Examination(name="weights", account=account, findings=findings)


def _changed_since(state: JobState, versions: list[str | None]) -> list[Finding]:
    stored = state.weight_files()
    findings = []
    for planned, version in zip(state.summary.files, versions, strict=False):
        file = stored.get(planned.name)
        # An earlier attempt to publish may have moved a staged file into place already.
        moved = file is None and state.summary.is_staged and state.folder.file(planned.name)
        if not moved and (file.version if file else None) != version:
            message = f"{planned.name} changed after it was checked"
            findings.append(finding("fail", FindingCode.DAMAGED_IN_STORAGE, message))
    return findings
