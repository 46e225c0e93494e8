"""Writes the manual's tables from the code and the tests. Run from the checkout: make reference"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from scripts.choosing import choosing
from tests.families import leading
from tests.families.refused import REFUSED
from weighbridge.checkpoint.encoding import PLAIN_TOLERANCE, Tolerance
from weighbridge.contract.gates import GATES
from weighbridge.contract.markdown import markdown_table
from weighbridge.contract.request import JobRequest
from weighbridge.formats.containers.gguf.types import TYPES
from weighbridge.formats.layouts.llama_cpp import language
from weighbridge.formats.layouts.llama_cpp.splitting import SPLITTINGS
from weighbridge.formats.schemes import fp4, ggml_gates, nf4
from weighbridge.formats.schemes.fp8_rounding import FP8_TOLERANCE
from weighbridge.formats.schemes.int8 import INT8_ENCODING
from weighbridge.formats.schemes.integers.gates import tolerance_of
from weighbridge_service.api.app import openapi_yaml
from weighbridge_service.cli.commands import COMMANDS

Schema = dict[str, Any]
Rows = Iterator[Sequence[str]]
"""The first row holds the headings."""

DOCS = Path(__file__).parents[1] / "docs"
MARK = re.compile(r"(<!-- `make reference` writes the table `([\w-]+)`\. -->\n\n)(\|.*\n)*")
_REQUEST = JobRequest.model_json_schema()


def _names(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _meaning(described: Schema) -> str:
    return " ".join(described["description"].split())


def _forms(field: Schema) -> Iterator[Schema]:
    for form in field.get("anyOf", [field]):
        yield _REQUEST["$defs"][form["$ref"].rpartition("/")[2]] if "$ref" in form else form


def _values(field: Schema) -> str:
    """Returns the default in bold, and then any other values of a closed list."""
    default = field.get("default")
    listed = [each for form in _forms(field) for each in form.get("enum", ()) if each != default]
    if default in (None, [], {}) or isinstance(default, dict):
        return _names(listed)
    first = f"**`{default if isinstance(default, str) else json.dumps(default)}`**"
    return f"{first}, {_names(listed)}" if listed else first


def _fields_of(model: Schema, prefix: str) -> Rows:
    for name, field in model["properties"].items():
        if inner := next((form for form in _forms(field) if "properties" in form), None):
            yield from _fields_of(inner, f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}`", _values(field), _meaning(field)


def _targets() -> dict[str, Schema]:
    models = (each for each in _REQUEST["$defs"].values() if "format" in each["properties"])
    return dict(sorted((each["properties"]["format"]["const"], each) for each in models))


def fields() -> Rows:
    yield "Field", "Values, the default in bold", "Meaning"
    yield from _fields_of(_REQUEST, "")


def formats() -> Rows:
    yield "Format", "Writes"
    yield from ((f"`{name}`", _meaning(model)) for name, model in _targets().items())


def options() -> Rows:
    yield "Option", "Of", "Values, the default in bold", "Meaning"
    owners, targets = defaultdict(list), _targets()
    for name, model in targets.items():
        for option, values, meaning in _fields_of(model, ""):
            owners[option, values, meaning].append(name)
    for (option, values, meaning), names in sorted(owners.items(), key=lambda each: each[0][0]):
        if option != "`format`":
            yield option, "all" if len(names) == len(targets) else _names(names), values, meaning


def routes() -> Rows:
    yield "Route", "What it does", "Takes"
    for path, methods in yaml.safe_load(openapi_yaml())["paths"].items():
        for method, route in methods.items():
            taken = [each["name"] for each in route.get("parameters", ()) if each["in"] != "path"]
            yield f"`{method.upper()} {path}`", _meaning(route), _names(taken)


def commands() -> Rows:
    yield "Command", "To", "Example"
    for name, command in COMMANDS.items():
        yield f"`{name}`", command.purpose, f"`{min(command.examples, key=len)}`"


def _limits(tolerance: Tolerance, gate: str) -> str:
    warn, fail = getattr(tolerance, gate)
    return f"{warn:g} / {'never' if fail is None else f'{fail:g}'}"


def _gates_of(heading: str, tolerances: Mapping[str, Tolerance]) -> Rows:
    yield heading, *(f"`{gate}`" for gate in GATES)
    for name, tolerance in tolerances.items():
        yield name, *(_limits(tolerance, gate) for gate in GATES)


def gates() -> Rows:
    tolerances = {
        "Plain floats": PLAIN_TOLERANCE,
        "FP8": FP8_TOLERANCE,
        "INT8": tolerance_of(8, "channel"),
        "AMX's int8": INT8_ENCODING.tolerance,
        "NVFP4": fp4.NVFP4_TOLERANCE,
        "NVFP4, inputs too": fp4.NVFP4_TOLERANCE_WITH_INPUTS,
        "MXFP4": fp4.MXFP4_TOLERANCE,
        "INT4": tolerance_of(4, "group"),
        "NF4": nf4.ENCODINGS["nf4"].tolerance,
    }
    return _gates_of("Format", tolerances)


def gguf_gates() -> Rows:
    alike = defaultdict(list)
    for kind in TYPES.values():
        if kind.is_weight_type and kind.plain_dtype is None:
            alike[ggml_gates.encoding_of(kind).tolerance].append(kind.name)
    finest_first = sorted(alike, key=lambda each: each.min_sqnr_db.warn, reverse=True)
    return _gates_of("Type", {", ".join(alike[each]): each for each in finest_first})


def gguf_families() -> Rows:
    yield "`general.architecture`", "Becomes, as its `model_type`"
    for architecture, family in language.FAMILIES.items():
        variant = language.VARIANTS.get(architecture)
        types = [family.model_type, *([variant[1].model_type] if variant else [])]
        yield f"`{architecture}`", _names(dict.fromkeys(types))


def splittings() -> Rows:
    yield ("`tokenizer.ggml.pre`",)
    yield (_names(sorted(SPLITTINGS)),)


def families() -> Rows:
    def cell(texts: Iterable[str]) -> str:
        listed = list(texts)
        return "; ".join(listed) if len(set(listed)) > 1 else listed[0]

    def from_gguf(tiny: leading.Tiny) -> str:
        return "yes, with its tower" if tiny.has_tower else "yes" if tiny.splitting else "no"

    yield "Family", "Tested from", "To FP8 and", "Model check", "Back from GGUF"
    for name, models in leading.FAMILIES.items():
        yield (
            name,
            cell(leading.FORMS[tiny.store] for tiny in models),
            cell(f"`{tiny.four_bits}`" for tiny in models),
            cell("yes" if tiny.runs else "no" for tiny in models),
            cell(map(from_gguf, models)),
        )


def refused() -> Rows:
    yield "Reason", "Families"
    yield from ((reason, _names(names.split())) for reason, names in REFUSED.items())


TABLES: dict[str, Callable[[], Rows]] = {
    table.__name__.replace("_", "-"): table
    for table in (
        *(fields, formats, options, routes, commands, gates, choosing),
        *(gguf_gates, gguf_families, splittings, families, refused),
    )
}


def with_tables(page: str) -> str:
    def table(mark: re.Match[str]) -> str:
        headings, *rows = TABLES[mark[2]]()
        return f"{mark[1]}{markdown_table(headings, rows)}\n"

    return MARK.sub(table, page)


if __name__ == "__main__":
    for path in DOCS.rglob("*.md"):
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
