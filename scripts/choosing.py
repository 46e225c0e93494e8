"""Makes the table that compares the formats, from the table of runtimes and measured figures.

`python -m benchmarks.quality` measures the figures.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import weighbridge
from benchmarks.quality import FIGURES, TARGETS
from tests.conformance.models import write_model
from weighbridge.contract.runtimes import Runtime
from weighbridge.runtimes.table import table

_WORDS = {"loads": "yes", "refuses": "no", "misreads": "**wrong**", "unknown": "?"}


def _cell(dense: Runtime, sparse: Runtime) -> str:
    first, second = (_WORDS[each.status] for each in (dense, sparse))
    mark = "" if dense.basis == sparse.basis == "tested" else "†"
    return (first if first == second else f"{first} / {second}") + mark


def _row(name: str, models: list[Path]) -> list[str]:
    target, figures = TARGETS[name], json.loads(FIGURES.read_text())[name]
    answers = (weighbridge.plan(model, target).runtimes for model in models)
    written = json.dumps(target).replace('"', "")
    return [
        f"{name}<br>`{written}`",
        f"{figures['bytes'] / 1e6:.0f} MB",
        f"{figures['kl']:.4f} ± {figures['kl_error']:.4f}",
        f"{figures['perplexity_ratio']:.3f}",
        f"{figures['top1']:.1%}",
        *map(_cell, *answers),
    ]


def choosing() -> Iterator[list[str]]:
    titles = [f"{each['title']} {each['version']}" for each in list(table().runtimes.values())[:4]]
    yield ["Target", "Size", "KL", "Perplexity ratio", "Top-1", *titles]
    with tempfile.TemporaryDirectory() as scratch:
        models = [write_model(Path(scratch, name), name) for name in ("qwen3", "qwen3_moe")]
        yield from (_row(name, models) for name in TARGETS)
