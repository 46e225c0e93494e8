"""Prints jobs and plans for people. Every string passes through `_text`, which escapes it."""

import json
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from weighbridge.contract.findings import Finding
from weighbridge.contract.inspection import Inspection
from weighbridge.contract.job import Job, Plan
from weighbridge.contract.report import Check, GateResult, Generation, Report
from weighbridge.contract.runtimes import Runtime
from weighbridge_service.comparing import wording
from weighbridge_service.comparing.documents import Comparison
from weighbridge_service.reports.wording import (
    byte_count,
    curve,
    figure,
    finding_line,
    fine_tune,
    high_layers,
    mix,
    quality,
    quality_with_rounded_inputs,
    rounding,
    sizes,
    target_name,
    verdict_sentence,
)
from weighbridge_service.text import printable

_MAX_FINDINGS = 10
_COLOURS = {
    "pass": "green",
    "succeeded": "green",
    "loads": "green",
    "misreads": "yellow",
    "fail": "red",
    "rejected": "red",
    "failed": "red",
    "warn": "yellow",
    "running": "cyan",
}


def print_job(job: Job, report: Report) -> None:
    console = _console()
    verdict = _text(report.verdict or "not checked", _COLOURS.get(report.verdict or "", ""))
    _print_fact(console, "Verdict", verdict + _text(f" (job {job.status}, level {report.level})"))
    _print_fact(console, "", _text(verdict_sentence(job, report)))
    _print_fact(console, "Size", _text(sizes(report.source_bytes, report.output_bytes)))
    if report.tensors:
        exact = sum(tensor.exact for tensor in report.tensors)
        _print_fact(console, "Tensors", _text(f"{len(report.tensors)} compared, {exact} exact"))
    if figures := quality(report):
        _print_fact(console, "Quality", _text(figures))
    if figures := quality_with_rounded_inputs(report):
        _print_fact(console, "", _text(figures))
    for name, said in (
        ("Adapter", fine_tune(report)),
        ("Rounding", rounding(report)),
        ("Mix", mix(report)),
    ):
        if said:
            _print_fact(console, name, _text(said))
    _print_rows(console, ("With 8 bits", "In layers"), high_layers(report))
    _print_rows(console, ("Size", "Estimated KL"), curve(report))
    if report.checks:
        console.print(_checks(report.checks))
    if report.gates:
        console.print(_gates(report.gates))
    if report.generation and report.generation.samples:
        console.print(_samples(report.generation))
    _print_runtimes(console, report.runtimes, with_snippets=report.verdict != "fail")
    _print_findings(console, report.findings)
    if job.request.target:
        result = job.output.uri if job.output else "nothing was published"
        _print_fact(console, "Result", _text(result))


def print_comparison(comparison: Comparison) -> None:
    console = _console()
    table = _table("", "Result", *wording.HEADINGS)
    table.collapse_padding = True
    for column in table.columns:
        column.no_wrap = column.header != "Result"
    for each in comparison.results:
        cells = (f"[{each.number}]", each.name, *wording.figures(each))
        table.add_row(*(_text(cell, _COLOURS.get(cell, "")) for cell in cells))
    console.print(table)
    for each in comparison.results:
        style = "green" if each.standing == "best" else ""
        _print_fact(console, f"[{each.number}]", _text(each.reason, style))
        request = each.request_to_compare
        facts = {
            "Ties": wording.ties(each),
            "Options": wording.options(each),
            "Loads in": wording.loaders(each),
            "Not run": ", ".join(each.checks_not_run),
            "To rank it, give `weighbridge run` a file with this job": request
            and json.dumps(request),
        }
        for name, said in facts.items():
            if said:
                _print_fact(console, "", _text(f"{name}: {said}"))
    console.print()
    for sentence in comparison.summary:
        console.print(_text(sentence))


def print_state(job: Job) -> None:
    """Prints a job that has no report."""
    console = _console()
    _print_fact(console, "Job", _text(job.id))
    _print_fact(console, "Source", _text(job.request.source))
    _print_fact(console, "Target", _text(target_name(job.request)))
    _print_fact(console, "Status", _state(job))
    if job.waiting_for:
        _print_fact(console, "Waiting", _text(job.waiting_for.message))


def print_jobs(jobs: Sequence[Job]) -> None:
    """Prints a table or, through a pipe, one line of tab-separated fields for each job."""
    console = _console()
    table = _table("Job", "Status", "Verdict", "Target", "Created", "Source")
    table.columns[0].no_wrap = True
    for job in jobs:
        cells = (
            _text(job.id),
            _state(job),
            _text(job.verdict or "-", _COLOURS.get(job.verdict or "", "")),
            _text(target_name(job.request)),
            _text(f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"),
            _text(job.request.source),
        )
        if console.is_terminal:
            table.add_row(*cells)
        else:
            print(*(cell.plain for cell in cells), sep="\t")
    if table.row_count:
        console.print(table)


def _state(job: Job) -> Text:
    share = job.progress.done_bytes / max(job.progress.total_bytes, 1)
    detail = f" ({job.progress.stage}, {share:.0%})" if job.status == "running" else ""
    return _text(job.status + detail, _COLOURS.get(job.status, ""))


def print_plan(plan: Plan) -> None:
    console = _console()
    _print_fact(console, "Source", _text(f"{plan.source} ({plan.source_format})"))
    _print_fact(console, "Size", _text(sizes(plan.source_bytes, plan.output_bytes)))
    if plan.quantized_share:
        _print_fact(
            console, "Share", _text(f"{plan.quantized_share:.1%} of the bytes are quantized")
        )
    if plan.tensor_parallel_sizes is not None:
        ranks = ", ".join(map(str, plan.tensor_parallel_sizes)) or "none"
        _print_fact(console, "TP sizes", _text(f"{ranks} (by vLLM's rules)"))
    _print_fact(console, "Files", _text(f"{len(plan.files)} of weights"))
    _print_fact(console, "Beside", _text(", ".join(plan.side_files) or "no side files"))
    names: dict[tuple[str, str], list[str]] = {}
    for tensor in plan.tensors:
        names.setdefault((tensor.action, tensor.reason), []).append(tensor.name)
    table = _table("Tensors", "Action", "Reason", "For example")
    for (action, reason), group in names.items():
        table.add_row(*map(_text, (str(len(group)), action, reason, group[0])))
    console.print(table)
    _print_runtimes(console, plan.runtimes, with_snippets=True)
    _print_findings(console, plan.findings)


def print_inspection(found: Inspection, with_tensors: bool, with_metadata: bool) -> None:
    console = _console()
    _print_fact(console, "Source", _text(found.source))
    _print_fact(console, "Format", _text(found.format))
    _print_fact(console, "Family", _text(found.family or "unknown"))
    size = f"{found.parameters:,} parameters in {len(found.tensors)} tensors"
    _print_fact(console, "Size", _text(f"{byte_count(found.bytes)}, {size}"))
    table = _table("Type", "Tensors", "Parameters", "Size", "Bits each")
    for share in found.types:
        bits = f"{8 * share.bytes / max(share.parameters, 1):.2f}"
        counts = (str(share.tensors), f"{share.parameters:,}")
        table.add_row(*map(_text, (share.type, *counts, byte_count(share.bytes), bits)))
    console.print(table)
    if with_tensors:
        table = _table("Tensor", "Shape", "Type", "Size")
        for tensor in found.tensors:
            size = "-" if tensor.bytes is None else byte_count(tensor.bytes)
            table.add_row(*map(_text, (tensor.name, str(list(tensor.shape)), tensor.type, size)))
        console.print(table)
    if with_metadata:
        table = _table("Key", "Value")
        for key, value in found.metadata.items():
            table.add_row(_text(key), _text(str(value)))
        console.print(table)
    if found.obstacle:
        _print_fact(console, "Warn", _text(found.obstacle, _COLOURS["warn"]))


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 110
    return console


def _text(text: str, style: str = "") -> Text:
    # The terminal's encoding may lack characters that a model generates.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)


def _print_fact(console: Console, name: str, value: Text) -> None:
    # The line is not wrapped, so that a path can be copied.
    console.print(Text.assemble((f"{name:<9}", "bold"), value), soft_wrap=True)


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _print_rows(console: Console, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = _table(*headings)
    for row in rows:
        table.add_row(*map(_text, row))
    if rows:
        console.print(table)


def _checks(checks: Sequence[Check]) -> Table:
    table = _table("Check", "", "Reason")
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for check in checks:
        status = _text(check.status.replace("_", " "), _COLOURS.get(check.status, ""))
        table.add_row(_text(check.name), status, _text(check.reason))
    return table


def _gates(gates: Sequence[GateResult]) -> Table:
    table = _table("Gate", "", "Value", "Warns at", "Fails at", "Worst tensor")
    for gate in gates:
        table.add_row(
            _text(gate.name),
            _text(gate.verdict, _COLOURS[gate.verdict]),
            *(_text(figure(value)) for value in (gate.value, gate.warn_at, gate.fail_at)),
            _text(gate.tensor or ""),
        )
    return table


def _samples(generation: Generation) -> Table:
    table = _table("Prompt", "Reference", "Candidate", "Differs at")
    table.leading = 1
    for sample in generation.samples:
        divergence = "-" if sample.first_divergence is None else f"token {sample.first_divergence}"
        cells = (sample.prompt, sample.reference or "-", sample.candidate, divergence)
        table.add_row(*map(_text, cells))
    return table


def _print_runtimes(console: Console, runtimes: Sequence[Runtime], with_snippets: bool) -> None:
    table = _table("Runtime", "", "Basis", "Details")
    for column in table.columns[:3]:
        column.no_wrap = True
    for each in runtimes:
        status = _text(each.status, _COLOURS.get(each.status, ""))
        table.add_row(
            _text(f"{each.name} {each.version}"), status, _text(each.basis), _text(each.message)
        )
    if runtimes:
        console.print(table)
    for each in runtimes if with_snippets else ():
        if each.snippet:
            # The lines are neither indented nor wrapped, so that they run as they are copied.
            console.print(_text(f"# In {each.name}:", "bold"))
            for line in [*each.snippet.split("\n"), ""]:
                console.print(_text(line), soft_wrap=True)


def _print_findings(console: Console, findings: Sequence[Finding]) -> None:
    for finding in findings[:_MAX_FINDINGS]:
        style = _COLOURS.get(finding.severity, "")
        _print_fact(console, finding.severity.capitalize(), _text(finding_line(finding), style))
    if more := findings[_MAX_FINDINGS:]:
        _print_fact(console, "", _text(f"and {len(more)} more findings"))
