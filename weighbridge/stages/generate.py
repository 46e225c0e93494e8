"""Runs the stored model beside the reference. torch is imported only once it is sure to be used."""

from weighbridge.planning import skip_generation
from weighbridge.quality.gates import finding_of, judge
from weighbridge.quality.pairing import model_tolerance
from weighbridge.report import Document, Finding, GateResult, Generation
from weighbridge.stages import workspace
from weighbridge.stages.check import gather_checks
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.state import JobState


class Generated(Document):
    generation: Generation | None = None
    findings: list[Finding] = []  # noqa: RUF012 - pydantic copies defaults
    gates: list[GateResult] = []  # noqa: RUF012


def generate(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    return workspace.save(state.job, _run(state, results, on_progress).model_dump(mode="json"))


def _run(state: JobState, results: Results, on_progress: OnProgress) -> Generated:
    conversion, request = state.conversion, state.conversion.request
    failures = {f.code for f in gather_checks(state, results)[0].findings if f.severity == "fail"}
    if failures and (request.validation.enforce or "unreadable_output" in failures):
        message = "The model was not run, as it had already failed."
        return Generated(
            findings=[Finding(severity="info", code="generation_skipped", message=message)]
        )

    from weighbridge.quality.generation import compare_generation
    from weighbridge.runner.models import CannotRun

    output = state.read_back(results, state.weight_files())
    try:
        generation, findings = compare_generation(
            conversion.reference,
            output.checkpoint,
            conversion.documents("validation.text_uri"),
            request,
            lambda share: on_progress(int(share * conversion.source.stored_bytes)),
        )
    except CannotRun as obstacle:
        return Generated(findings=[skip_generation(request, str(obstacle))])
    if generation is None or conversion.reference is None:
        return Generated(generation=generation, findings=findings)
    figures = {
        "max_kl_mean": generation.kl_mean,
        "max_perplexity_ratio": generation.perplexity_ratio,
        "min_top1_agreement": generation.top1_agreement,
    }
    tolerance = model_tolerance(output.pairs)
    gates = [
        judge(name, float("nan") if value is None else value, tolerance, request.validation.gates)
        for name, value in figures.items()
    ]
    findings += [finding for gate in gates if (finding := finding_of([gate]))]
    return Generated(generation=generation, findings=findings, gates=gates)
