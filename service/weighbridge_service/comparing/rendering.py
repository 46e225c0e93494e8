"""Renders a comparison as HTML, Markdown or JSON."""

import json
from collections.abc import Iterator, Sequence

from weighbridge.contract.markdown import code_block, code_cell, escaped, markdown_table
from weighbridge_service.comparing import wording
from weighbridge_service.comparing.documents import ComparedResult, Comparison
from weighbridge_service.reports.html import html_page
from weighbridge_service.reports.markdown import titled_table

_MAX_PROMPTS = 4
_MAX_LAYERS = 8


def render_comparison(comparison: Comparison, suffix: str) -> str:
    if suffix == ".md":
        return _markdown(comparison)
    data = comparison.model_dump_json()
    return html_page("comparison", data) if suffix == ".html" else data


def _markdown(comparison: Comparison) -> str:
    results = comparison.results
    rows = [
        (f"[{each.number}]", code_cell(each.name), *wording.figures(each), escaped(each.reason))
        for each in results
    ]
    details = [
        (
            f"[{each.number}]",
            *map(code_cell, (wording.options(each), wording.loaders(each))),
            code_cell(", ".join(each.checks_not_run)),
            wording.ties(each),
        )
        for each in results
    ]
    headings = ("", "Options that differ", "Loads in", "Checks not run", "Ties")
    blocks = [
        "## Weighbridge comparison",
        "\n".join(f"- {escaped(sentence)}" for sentence in comparison.summary),
        markdown_table(("", "Result", *wording.HEADINGS, "Standing"), rows),
        *titled_table("Details", headings, details),
        *_requests(results),
        *_drift(results),
        *_samples(results),
    ]
    return "\n\n".join(blocks) + "\n"


def _requests(results: Sequence[ComparedResult]) -> Iterator[str]:
    for each in results:
        if each.request_to_compare:
            yield f"This job measures [{each.number}] so that it is ranked:"
            yield code_block(json.dumps(each.request_to_compare), "json")


def _drift(results: Sequence[ComparedResult]) -> list[str]:
    layers = sorted({layer.layer for each in results for layer in each.drift})
    shown = layers[:: -(len(layers) // _MAX_LAYERS + 1)][::-1]
    rows = []
    for each in filter(lambda each: each.drift, results):
        errors = {layer.layer: layer.relative_error for layer in each.drift}
        cells = ("-" if errors.get(n) is None else f"{errors[n]:.1%}" for n in shown)
        rows.append((f"[{each.number}]", *cells))
    return titled_table("Error of a layer's output", ("Layer", *map(str, shown)), rows)


def _samples(results: Sequence[ComparedResult]) -> list[str]:
    answers: dict[str, dict[str, str | None]] = {}
    for each in results:
        for sample in each.samples:
            own = answers.setdefault(sample.prompt, {"Reference": None})
            if each.standing != "not_comparable":
                own["Reference"] = sample.reference
            own[f"[{each.number}]"] = sample.candidate
    rows = [
        ("" if place else code_cell(prompt), whose, code_cell(text))
        for prompt, own in list(answers.items())[:_MAX_PROMPTS]
        for place, (whose, text) in enumerate(own.items())
    ]
    return titled_table("Generations", ("Prompt", "", "Continuation"), rows)
