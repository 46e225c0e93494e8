"""Renders a report that is short enough for a pull request or a model card.

Whatever comes from a request or a checkpoint stands in a code span. There no renderer makes a
link, a mention, an emoji or a formula of it, which escaping alone would not prevent.
"""

import re
from collections.abc import Sequence

from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge_service.reports import wording
from weighbridge_service.text import printable

_MAX_FINDINGS = 20
_MAX_SAMPLES = 8
_MAX_CHARACTERS = 600


def markdown_report(job: Job, report: Report) -> str:
    blocks = [
        f"## Weighbridge verdict: {report.verdict or 'not weighed'}",
        wording.verdict_sentence(job, report),
        "\n".join(f"- **{name}:** {value}" for name, value in _facts(job, report) if value),
        *_checks(report),
        *_gates(report),
        *_findings(report),
        *_runtimes(report),
        *_table(
            "Layers with 8 bits",
            ("Module", "Layers"),
            [[*map(_cell, row)] for row in wording.high_layers(report)],
        ),
        *_table("Size against KL", ("Size", "Estimated KL"), wording.curve(report)),
        *_worst_tensors(report),
        *_samples(report),
        _plain(report.scope),
    ]
    return "\n\n".join(blocks) + "\n"


def _facts(job: Job, report: Report) -> list[tuple[str, str | None]]:
    request, exact = job.request, sum(tensor.exact for tensor in report.tensors)
    options = request.target.model_dump(mode="json") if request.target else {}
    chosen = (
        f"{name}={value}" for name, value in options.items() if value not in (None, False, [])
    )
    return [
        ("Source", _code(request.source)),
        ("Reference", _code(request.reference)),
        ("Target", _code(" ".join(chosen))),
        ("Size", wording.sizes(report.source_bytes, report.output_bytes, arrow="to")),
        ("Tensors", f"{len(report.tensors)} compared, {exact} exact" if report.tensors else None),
        ("Quality", wording.quality(report, arrow="to")),
        ("Adapter", wording.fine_tune(report)),
        ("On some GPUs", wording.quality_with_rounded_inputs(report, arrow="to")),
        ("Rounding", wording.rounding(report)),
        ("Mix", _plain(wording.mix(report))),
        ("Labels", " ".join(_code(f"{name}={value}") for name, value in request.labels.items())),
        ("Job", f"{_code(job.id)}, {job.status}"),
    ]


def _checks(report: Report) -> list[str]:
    rows = [
        (
            _cell(each.name),
            "pass" if each.status == "pass" else f"**{each.status.replace('_', ' ')}**",
            _cell(each.reason),
        )
        for each in report.checks
    ]
    return _table("Checks", ("Check", "Status", "Reason"), rows)


def _gates(report: Report) -> list[str]:
    rows = [
        (
            _cell(gate.name),
            gate.verdict if gate.verdict == "pass" else f"**{gate.verdict}**",
            *map(wording.figure, (gate.value, gate.warn_at, gate.fail_at)),
            _cell(gate.tensor),
        )
        for gate in report.gates
    ]
    return _table(
        "Gates", ("Gate", "Verdict", "Value", "Warns at", "Fails at", "Worst tensor"), rows
    )


def _findings(report: Report) -> list[str]:
    lines = [
        f"- **{finding.severity}** {_code(wording.finding_line(finding))}"
        for finding in report.findings[:_MAX_FINDINGS]
    ]
    if more := report.findings[_MAX_FINDINGS:]:
        lines.append(f"- and {len(more)} more")
    return ["### Findings", "\n".join(lines)] if lines else []


def _runtimes(report: Report) -> list[str]:
    rows = [
        (_cell(f"{each.name} {each.version}"), each.status, each.basis, _cell(each.message))
        for each in report.runtimes
    ]
    return _table("Runtimes", ("Runtime", "Status", "Basis", "Details"), rows)


def _worst_tensors(report: Report) -> list[str]:
    tensors = {tensor.name: tensor for tensor in report.tensors}
    rows = [
        (_cell(t.name), _cell(t.encoding), *map(wording.figure, (t.sqnr_db, t.row_sqnr_db)))
        for t in (tensors[name] for name in report.worst_tensors[:5] if name in tensors)
    ]
    return _table("Worst tensors", ("Tensor", "Encoding", "SQNR (dB)", "Worst row (dB)"), rows)


def _samples(report: Report) -> list[str]:
    rows = [
        (
            *map(_cell, (sample.prompt, sample.reference, sample.candidate)),
            "-" if sample.first_divergence is None else f"token {sample.first_divergence}",
        )
        for sample in (report.generation.samples[:_MAX_SAMPLES] if report.generation else ())
    ]
    return _table("Generations", ("Prompt", "Reference", "Candidate", "Differs at"), rows)


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)]
    return [f"### {title}", "\n".join(lines)] if rows else []


def _code(text: str | None) -> str:
    if not text:
        return ""
    if len(text) > _MAX_CHARACTERS:
        text = text[:_MAX_CHARACTERS] + "…"
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text[0] in "` " or text[-1] in "` " else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _cell(text: str | None) -> str:
    """Returns a code span with escaped bars, as a table splits at a bar even within one."""
    return _code(text).replace("|", "\\|")


def _plain(text: str) -> str:
    return re.sub(r"[^\w\s.,']", r"\\\g<0>", printable(text))
