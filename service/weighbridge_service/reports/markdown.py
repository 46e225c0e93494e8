"""Renders a report that is short enough for a pull request."""

from collections.abc import Sequence

from weighbridge.contract.job import Job
from weighbridge.contract.markdown import code_cell, code_span, escaped, markdown_table
from weighbridge.contract.report import Report
from weighbridge_service.reports import wording

_MAX_FINDINGS = 20
_MAX_SAMPLES = 8


def markdown_report(job: Job, report: Report) -> str:
    blocks = [
        f"## Weighbridge verdict: {report.verdict or 'not checked'}",
        wording.verdict_sentence(job, report),
        "\n".join(f"- **{name}:** {value}" for name, value in _facts(job, report) if value),
        *_checks(report),
        *_gates(report),
        *_findings(report),
        *_runtimes(report),
        *titled_table(
            "Layers with 8 bits",
            ("Module", "Layers"),
            [[*map(code_cell, row)] for row in wording.high_layers(report)],
        ),
        *titled_table("Size against KL", ("Size", "Estimated KL"), wording.curve(report)),
        *_worst_tensors(report),
        *_samples(report),
        escaped(report.scope),
    ]
    return "\n\n".join(blocks) + "\n"


def _facts(job: Job, report: Report) -> list[tuple[str, str | None]]:
    request, exact = job.request, sum(tensor.exact for tensor in report.tensors)
    options = request.target.model_dump(mode="json") if request.target else {}
    chosen = (
        f"{name}={value}" for name, value in options.items() if value not in (None, False, [])
    )
    return [
        ("Source", code_span(request.source)),
        ("Adapter", code_span(request.adapter)),
        ("Reference", code_span(request.reference)),
        ("Target", code_span(" ".join(chosen))),
        ("Size", wording.sizes(report.source_bytes, report.output_bytes, arrow="to")),
        ("Tensors", f"{len(report.tensors)} compared, {exact} exact" if report.tensors else None),
        ("Quality", wording.quality(report, arrow="to")),
        ("Fine-tune", wording.fine_tune(report)),
        ("On some GPUs", wording.quality_with_rounded_inputs(report, arrow="to")),
        ("Rounding", wording.rounding(report)),
        ("Mix", escaped(wording.mix(report))),
        (
            "Labels",
            " ".join(code_span(f"{name}={value}") for name, value in request.labels.items()),
        ),
        ("Job", f"{code_span(job.id)}, {job.status}"),
    ]


def _checks(report: Report) -> list[str]:
    rows = [
        (
            code_cell(each.name),
            "pass" if each.status == "pass" else f"**{each.status.replace('_', ' ')}**",
            code_cell(each.reason),
        )
        for each in report.checks
    ]
    return titled_table("Checks", ("Check", "Status", "Reason"), rows)


def _gates(report: Report) -> list[str]:
    rows = [
        (
            code_cell(gate.name),
            gate.verdict if gate.verdict == "pass" else f"**{gate.verdict}**",
            *map(wording.figure, (gate.value, gate.warn_at, gate.fail_at)),
            code_cell(gate.tensor),
        )
        for gate in report.gates
    ]
    return titled_table(
        "Gates", ("Gate", "Verdict", "Value", "Warns at", "Fails at", "Worst tensor"), rows
    )


def _findings(report: Report) -> list[str]:
    lines = [
        f"- **{finding.severity}** {code_span(wording.finding_line(finding))}"
        for finding in report.findings[:_MAX_FINDINGS]
    ]
    if more := report.findings[_MAX_FINDINGS:]:
        lines.append(f"- and {len(more)} more")
    return ["### Findings", "\n".join(lines)] if lines else []


def _runtimes(report: Report) -> list[str]:
    rows = [
        (code_cell(f"{each.name} {each.version}"), each.status, each.basis, code_cell(each.message))
        for each in report.runtimes
    ]
    return titled_table("Runtimes", ("Runtime", "Status", "Basis", "Details"), rows)


def _worst_tensors(report: Report) -> list[str]:
    tensors = {tensor.name: tensor for tensor in report.tensors}
    rows = [
        (code_cell(t.name), code_cell(t.encoding), *map(wording.figure, (t.sqnr_db, t.row_sqnr_db)))
        for t in (tensors[name] for name in report.worst_tensors[:5] if name in tensors)
    ]
    return titled_table(
        "Worst tensors", ("Tensor", "Encoding", "SQNR (dB)", "Worst row (dB)"), rows
    )


def _samples(report: Report) -> list[str]:
    rows = [
        (
            *map(code_cell, (sample.prompt, sample.reference, sample.candidate)),
            "-" if sample.first_divergence is None else f"token {sample.first_divergence}",
        )
        for sample in (report.generation.samples[:_MAX_SAMPLES] if report.generation else ())
    ]
    return titled_table("Generations", ("Prompt", "Reference", "Candidate", "Differs at"), rows)


def titled_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"### {title}", markdown_table(headings, rows)] if rows else []
