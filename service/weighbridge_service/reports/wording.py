"""Puts a report's figures into words, for the terminal and for Markdown."""

import re

from weighbridge.contract.findings import Finding
from weighbridge.contract.job import Job
from weighbridge.contract.report import Generation, Report
from weighbridge.contract.request import JobRequest


def byte_count(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def sizes(source_bytes: int, output_bytes: int | None, arrow: str = "->") -> str:
    if output_bytes is None:
        return byte_count(source_bytes)
    share = output_bytes / max(source_bytes, 1)
    return f"{byte_count(source_bytes)} {arrow} {byte_count(output_bytes)} ({share:.0%})"


def quality(report: Report, arrow: str = "->") -> str:
    """Returns the running model's figures, or nothing if it was not run."""
    if report.generation:
        return _predictions(report.generation, arrow)
    if (outputs := report.outputs) is None:
        return ""
    compared = f"{outputs.inputs} inputs ({outputs.kind.replace('_', ' ')})"
    if outputs.cosine_mean is None or outputs.cosine_min is None:
        return f"run on {compared}"
    return f"cosine {outputs.cosine_mean:.4f}, at worst {outputs.cosine_min:.4f}, on {compared}"


def quality_with_rounded_inputs(report: Report, arrow: str = "->") -> str:
    figures = report.with_rounded_inputs
    return f"{_predictions(figures, arrow)}, where the runtime rounds inputs" if figures else ""


def fine_tune(report: Report) -> str:
    ours, theirs = report.generation, report.without_adapter
    if not (ours and theirs):
        return ""
    return f"KL {figure(ours.kl_mean)} from the merged model; the base has {figure(theirs.kl_mean)}"


def rounding(report: Report) -> str:
    if not (record := report.calibration) or not record.layers:
        return ""
    text = "the model's own text" if record.sampled else "the request's text"
    said = f"{record.rounding}, on {record.tokens} tokens of {text}"
    errors = sorted(each.output_error for each in record.layers if each.output_error is not None)
    if not errors:
        return said
    median = errors[len(errors) // 2]
    return f"{said}; a layer's output error is {median:.1%}, at worst {errors[-1]:.1%}"


def mix(report: Report) -> str:
    if not report.mix:
        return ""
    groups, high = report.mix.groups, sum(group.high for group in report.mix.groups)
    counted = f"{high} of {len(groups)} groups of layers"
    return f"{counted} have {report.mix.high}, and the others {report.mix.low}"


def high_layers(report: Report) -> list[tuple[str, str]]:
    """Returns each module that has 8 bits somewhere, with the numbers of those layers."""
    layers: dict[str, list[str]] = {}
    for group in report.mix.groups if report.mix else ():
        if group.high:
            found = re.fullmatch(r"(.*?\.)(\d+)(\..*)", group.name)
            module = f"{found[1]}*{found[3]}" if found else group.name
            layers.setdefault(module, []).extend([found[2]] if found else [])
    return [(module, ", ".join(sorted(numbers, key=int))) for module, numbers in layers.items()]


def curve(report: Report) -> list[tuple[str, str]]:
    """Returns a few sizes of a mix, each with its estimated KL."""
    points = report.mix.curve if report.mix else []
    places = sorted({(len(points) - 1) * step // 6 for step in range(7)}) if points else []
    return [(byte_count(points[n].output_bytes), f"{points[n].kl_mean:.2g}") for n in places]


def _predictions(generation: Generation, arrow: str) -> str:
    perplexity = figure(generation.candidate_perplexity)
    if generation.top1_agreement is None:
        return f"perplexity {perplexity} on {generation.tokens} tokens"
    return (
        f"KL {figure(generation.kl_mean)}, perplexity {figure(generation.reference_perplexity)}"
        f" {arrow} {perplexity},"
        f" top-1 agreement {generation.top1_agreement:.1%} on {generation.tokens} tokens"
    )


def target_name(request: JobRequest) -> str:
    return request.target.format if request.target else "validate"


def finding_line(finding: Finding) -> str:
    tensor = finding.tensor
    subject = f"{tensor}: " if tensor and tensor not in finding.message else ""
    return f"{subject}{finding.message} ({finding.cause or finding.code})"


def verdict_sentence(job: Job, report: Report) -> str:
    """Says what the verdict rests on. The findings have the details."""
    if report.verdict is None:
        return "Nothing was checked, as the level is none."
    if report.verdict == "pass":
        was_run = bool(report.generation or report.outputs)
        if not report.gates:
            return "No check found a fault." + ("" if was_run else " The model was not run.")
        how = "on the weights and the running model" if was_run else "on the weights alone"
        return f"Every gate passed, {how}."
    count = sum(finding.severity == report.verdict for finding in report.findings)
    noun = "warning" if report.verdict == "warn" else "failure"
    counted = f"1 {noun}" if count == 1 else f"{count} {noun}s"
    if report.verdict == "fail" and job.status == "succeeded":
        return f"{counted}, listed below; not enforced."
    return f"{counted}, listed below."
