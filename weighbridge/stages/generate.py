"""Runs the stored model beside the reference. torch is imported only once it is sure to be used."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.document import Document
from weighbridge.contract.errors import CheckpointError, RequestError, RunError
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.job import StageName
from weighbridge.contract.report import GateResult, Generation, Outputs
from weighbridge.contract.request import JobRequest
from weighbridge.families.drafts import draft_tensors
from weighbridge.families.roles import Role, roles_of
from weighbridge.quality.checks import Examination, not_run
from weighbridge.quality.gates import finding_of, judge
from weighbridge.quality.pairing import Pair, mixed_tolerance, model_tolerance
from weighbridge.quality.standard_errors import near_gates
from weighbridge.runner.faults import UnknownClassError
from weighbridge.runner.parts import Part
from weighbridge.stages import workspace
from weighbridge.stages.check import gather_checks
from weighbridge.stages.conversion import skip_generation
from weighbridge.stages.lanes import EarlierWork, WorkspaceShelf, handovers_to, run_lane_unit
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import JobState

if TYPE_CHECKING:
    from weighbridge.quality.model_run import ModelRun
    from weighbridge.quality.probes.trial import Measurement

_ALREADY_FAILED = "The model was not run, as it had already failed."
_SETTINGS_CODES = (
    FindingCode.CONFIG_DIFFERS,
    FindingCode.PROCESSOR_DIFFERS,
    FindingCode.GENERATION_CONFIG_DIFFERS,
)


class Generated(Document):
    generation: Generation | None = None
    outputs: Outputs | None = None
    with_rounded_inputs: Generation | None = None
    without_adapter: Generation | None = None
    findings: list[Finding] = []  # noqa: RUF012 - pydantic copies defaults
    """These include the examinations' findings."""

    gates: list[GateResult] = []  # noqa: RUF012
    examinations: list[Examination] = []  # noqa: RUF012

    @property
    def was_run(self) -> bool:
        return self.generation is not None or self.outputs is not None


def generate(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    if index:
        run_part = partial(_run_part, state, results, on_progress)
        return run_lane_unit(state, StageName.GENERATE, index, results, on_progress, run_part)
    return workspace.save(state.job, _run(state, results, on_progress).model_dump(mode="json"))


def _has_failed(state: JobState, findings: list[Finding]) -> bool:
    failures = {f.code for f in findings if f.severity == "fail" and f.cause != Cause.CLASS_FACTS}
    enforce = state.request.validation.enforce
    return bool(failures) and (enforce or FindingCode.UNREADABLE_OUTPUT in failures)


def _run_part(
    state: JobState,
    results: Results,
    on_progress: OnProgress,
    part: Part,
    earlier: EarlierWork,
    made: WorkspaceShelf,
) -> bool:
    # The reference's lanes start before the checks have ended.
    checks = results.get(StageName.CHECK, ())
    is_checked = len(list(filter(None, checks))) == state.summary.check_units
    if is_checked and _has_failed(state, gather_checks(state, results)[0].findings):
        return True

    from weighbridge.quality.model_run import Scorer
    from weighbridge.quality.rounded_inputs import with_rounded_inputs

    if part.side == "reference" and state.reference:
        # The candidate has the source's tokenizer.
        checkpoint, first = state.reference, state.source
    elif part.side == "unadapted" and (base := state.unadapted()):
        checkpoint, first = base, state.source
    else:
        checkpoint = first = state.candidate(results, state.weight_files())
    if part.side == "rounded":
        checkpoint = with_rounded_inputs(checkpoint, state.rounded_inputs())
    scorer = Scorer(
        checkpoint,
        state.reference,
        [first, state.reference or first],
        state.texts("validation.text_uri"),
        state.request,
        earlier,
        state.in_source_bytes(StageName.GENERATE, on_progress),
    )
    try:
        return scorer.run_part(part, made)
    except (CheckpointError, RequestError, RunError):
        if is_checked:
            raise
        return True  # The checks may yet give a verdict. If not, the last unit meets this again.


def _run(state: JobState, results: Results, on_progress: OnProgress) -> Generated:
    request = state.request
    earlier = gather_checks(state, results)[0].findings
    if _has_failed(state, earlier):
        skipped = finding("info", FindingCode.GENERATION_SKIPPED, _ALREADY_FAILED)
        model = not_run("model", _ALREADY_FAILED, [skipped])
        return _result_of(not_run("loading", _ALREADY_FAILED), model)

    from weighbridge.quality.adapter_effect import score_without_adapter
    from weighbridge.quality.model_run import Shelves, run_model
    from weighbridge.quality.rounded_inputs import weigh_with_rounded_inputs, with_rounded_inputs

    candidate = state.candidate(results, state.weight_files())
    if state.summary.needs_dequantize:
        candidate = _with_dequantize(candidate)
    settings_differ = any(e.code in _SETTINGS_CODES and e.severity == "warn" for e in earlier)
    texts = state.texts("validation.text_uri")
    advance = state.in_source_bytes(StageName.GENERATE, on_progress)
    handovers = handovers_to(StageName.GENERATE, 0, results)
    shelf_of = partial(EarlierWork, state, handovers=handovers, on_progress=on_progress)
    shelves = Shelves(shelf_of("reference"), shelf_of("candidate"))
    run = run_model(state.reference, candidate, texts, request, settings_differ, shelves, advance)
    if run.measurement is None:
        return _result_of(run.loading, _unmeasured(run, request))
    pairs, _ = state.pair_with_reference(candidate)
    gates = _judge(run.measurement, pairs, candidate, request)
    findings = [*run.findings, *filter(None, (finding_of([gate]) for gate in gates))]
    findings += near_gates(gates, run.measurement.generation)
    figures = {"generation": run.measurement.generation, "outputs": run.measurement.outputs}
    if (weights := state.rounded_inputs()) and state.reference:
        figures["with_rounded_inputs"], note = weigh_with_rounded_inputs(
            state.reference,
            with_rounded_inputs(candidate, weights),
            texts,
            request,
            Shelves(shelves.reference, shelf_of("rounded")),
            model_tolerance(pairs),
        )
        findings += note
    if (base := state.unadapted()) and state.reference:
        of_base = Shelves(shelves.reference, shelf_of("unadapted"))
        figures["without_adapter"], note = score_without_adapter(
            state.reference, base, texts, request, of_base, run.measurement
        )
        findings += note
    alone = "" if state.reference else " There is no reference to compare it with."
    drafts = " Its draft layers were not run." if draft_tensors(candidate) else ""
    account = run.measurement.account + drafts + alone
    model = Examination(name="model", account=account, findings=findings)
    return _result_of(run.loading, model).model_copy(update={"gates": gates, **figures})


def _with_dequantize(candidate: Checkpoint) -> Checkpoint:
    """The check of loading then asks of transformers what the report's snippet does."""
    if (stored := candidate.undecoded) is None:
        return candidate
    declared = stored.setting("quantization_config", {}) | {"dequantize": True}
    config = {**(stored.config or {}), "quantization_config": declared}
    return replace(candidate, undecoded=replace(stored, config=config))


def _result_of(*examinations: Examination) -> Generated:
    findings = [each for examination in examinations for each in examination.findings]
    return Generated(findings=findings, examinations=list(examinations))


def _unmeasured(run: "ModelRun", request: JobRequest) -> Examination:
    if run.findings:
        return Examination(name="model", account="", findings=list(run.findings))
    if run.obstacle is None:
        return not_run("model", "The model was not run, as it does not load.")
    skipped = skip_generation(request, str(run.obstacle))
    if not isinstance(run.obstacle, UnknownClassError):  # Its stock class should have run it.
        skipped = skipped.model_copy(update={"severity": "warn"})
    return not_run("model", skipped.message, [skipped])


def _judge(
    measurement: "Measurement", pairs: list[Pair], candidate: Checkpoint, request: JobRequest
) -> list[GateResult]:
    tolerance_of = mixed_tolerance if candidate.rules.blends_gates else model_tolerance
    tolerances, limits = (
        dict.fromkeys(measurement.figures, tolerance_of(pairs)),
        request.validation.gates,
    )
    if request.max_kl and (limits.max_kl_mean is None or request.max_kl < limits.max_kl_mean):
        limits = limits.model_copy(update={"max_kl_mean": request.max_kl})
    if measurement.is_cosine_of_tower:
        roles = roles_of(candidate)
        of_tower = [pair for pair in pairs if roles.get(pair.candidate.name) is Role.TOWER]
        tolerances["min_cosine"] = model_tolerance(of_tower or pairs)
    return [
        judge(name, value, tolerances[name], limits) for name, value in measurement.figures.items()
    ]
