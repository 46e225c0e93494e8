"""Puts a comparison's figures into words, for the terminal and for Markdown."""

import json
from typing import Any

from weighbridge.contract.report import with_error
from weighbridge_service.comparing.comparison import numbered
from weighbridge_service.comparing.documents import ComparedResult
from weighbridge_service.reports.wording import byte_count

HEADINGS = ("Size", "Bits/weight", "Verdict", "KL", "Top-1", "Perplexity")


def figures(result: ComparedResult) -> list[str]:
    """Returns a cell for each of `HEADINGS`."""
    cosine = "-" if result.cosine_mean is None else f"cosine {result.cosine_mean:.4f}"
    return [
        byte_count(result.output_bytes),
        with_error(result.bits_per_weight, None, ".2f") or "-",
        result.verdict or "not checked",
        with_error(result.kl_mean, result.kl_standard_error, "#.3g", "#.2g") or cosine,
        with_error(result.top1_agreement, result.top1_standard_error, ".1%") or "-",
        with_error(result.perplexity, result.perplexity_standard_error, ".2f") or "-",
    ]


def ties(result: ComparedResult) -> str:
    names = {"kl_mean": "KL", "top1_agreement": "top-1", "perplexity": "perplexity"}
    return "; ".join(f"{names[name]} with {numbered(tied)}" for name, tied in result.ties if tied)


def loaders(result: ComparedResult) -> str:
    if not result.runtimes:
        return "not recorded"
    loading = [name for name, status in result.runtimes.items() if status == "loads"]
    wrong = [name for name, status in result.runtimes.items() if status == "misreads"]
    return (", ".join(loading) or "none") + (f"; misread by {', '.join(wrong)}" if wrong else "")


def options(result: ComparedResult) -> str:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    if result.options is None:
        return "not recorded"
    named = result.options.items()
    return " ".join(f"{name.removeprefix('target.')}={shown(value)}" for name, value in named)
