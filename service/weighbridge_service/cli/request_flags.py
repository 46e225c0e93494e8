"""Derives flags from the request's models, so that every new option gets its flag."""

import argparse
from collections.abc import Iterator
from typing import Any

from weighbridge.contract.parsing import parse_request
from weighbridge.contract.request import JobRequest

Schema = dict[str, Any]

# An argument's `dest` is its field's path, such as "request.validation.gates.max_kl_mean".
_ROOT = "request"


def add_request_flags(parser: argparse.ArgumentParser, *, for_service: bool = False) -> None:
    """Adds a request's flags. For a service, the source and the target are optional."""
    schema = JobRequest.model_json_schema()
    models, fields = schema["$defs"], dict(schema["properties"])
    parser.usage = "%(prog)s SOURCE [DESTINATION] --format FORMAT [options]"
    for name, count in (("source", "?" if for_service else None), ("destination", "?")):
        meaning = fields.pop(name)["description"]
        parser.add_argument(f"{_ROOT}.{name}", nargs=count, metavar=name.upper(), help=meaning)

    targets = next(f for f in _forms(fields.pop("target")) if "discriminator" in f)
    references = targets["discriminator"]["mapping"]
    formats = {name: _model(models, ref) for name, ref in references.items()}
    _add_target_flags(parser, formats, required=not for_service)

    del fields["labels"]  # `submit` takes them as pairs.
    if not for_service:
        del fields["webhook"]
    _add_flags(parser, parser, _ROOT, fields, models)


def add_validation_flags(parser: argparse.ArgumentParser) -> None:
    schema = JobRequest.model_json_schema()
    fields = schema["properties"]
    parser.usage = "%(prog)s CANDIDATE [--reference ORIGINAL] [options]"
    parser.add_argument(
        f"{_ROOT}.source", metavar="CANDIDATE", help=fields["source"]["description"]
    )
    chosen = {
        name: fields[name]
        for name in ("adapter", "reference", "runtime", "config_from", "validation", "device")
    }
    _add_flags(parser, parser, _ROOT, chosen, schema["$defs"])


def request_from_flags(arguments: argparse.Namespace) -> JobRequest:
    return parse_request(fields_from_flags(arguments))


def fields_from_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for path, value in vars(arguments).items():
        if path.startswith(f"{_ROOT}.") and value is not None:
            *parents, name = path.split(".")[1:]
            section = fields
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = value
    return fields


def _add_target_flags(
    parser: argparse.ArgumentParser, formats: dict[str, Schema], required: bool
) -> None:
    group = parser.add_argument_group("target")
    group.add_argument(
        "--format",
        dest=f"{_ROOT}.target.format",
        required=required,
        choices=list(formats),
        help=" ".join(f"{name}: {_describe(model)}" for name, model in formats.items()),
    )
    options: dict[str, dict[str, Schema]] = {}
    for format_name, model in formats.items():
        for name, field in model["properties"].items():
            options.setdefault(name, {})[format_name] = field
    del options["format"]
    for name, by_format in options.items():
        meanings: dict[str, list[str]] = {}
        for format_name, field in by_format.items():
            meanings.setdefault(_describe(field), []).append(format_name)
        meaning = " ".join(f"[{', '.join(names)}] {text}" for text, names in meanings.items())
        forms = [form for field in by_format.values() for form in _forms(field)]
        group.add_argument(
            _flag(name), dest=f"{_ROOT}.target.{name}", help=meaning, **_argparse_options(forms)
        )


def _add_flags(
    parser: argparse.ArgumentParser,
    group: argparse._ActionsContainer,
    path: str,
    fields: dict[str, Schema],
    models: dict[str, Schema],
) -> None:
    for name, field in fields.items():
        forms = list(_forms(field))
        if reference := next((form["$ref"] for form in forms if "$ref" in form), None):
            model = _model(models, reference)
            section = parser.add_argument_group(name, _describe(model))
            _add_flags(parser, section, f"{path}.{name}", model["properties"], models)
            continue
        # Sections other than validation spell their name out, so that `tokens` can be in two.
        section_name = path.removeprefix(_ROOT).lstrip(".").partition(".")[0]
        flag = _flag(name if section_name in ("", "validation") else f"{section_name}_{name}")
        group.add_argument(
            flag, dest=f"{path}.{name}", help=_describe(field), **_argparse_options(forms)
        )


def _argparse_options(forms: list[Schema]) -> dict[str, Any]:
    """Returns a flag's argparse options. Values stay text, for the models to convert and check."""
    types = {form.get("type") for form in forms} - {"null", None}
    if types == {"boolean"}:
        return {"action": argparse.BooleanOptionalAction}
    if "array" in types:
        return {"action": "append", "metavar": "TEXT"}
    choices = {
        str(value): value
        for form in forms
        for value in ([form["const"]] if "const" in form else form.get("enum", ()))
    }
    if choices:
        return {"type": lambda text: choices.get(text, text), "metavar": f"{{{','.join(choices)}}}"}
    return {"metavar": "N" if types <= {"integer", "number"} else "TEXT"}


def _forms(field: Schema) -> Iterator[Schema]:
    if "anyOf" in field:
        for form in field["anyOf"]:
            yield from _forms(form)
    else:
        yield field


def _model(models: dict[str, Schema], reference: str) -> Schema:
    return models[reference.rpartition("/")[2]]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _describe(field: Schema) -> str:
    sentences = [field.get("description", "")]
    if any(form.get("type") == "array" for form in _forms(field)):
        sentences.append("Repeat the flag for more.")
    elif field.get("default") is not None:
        sentences.append(f"Default: {str(field['default']).lower()}.")
    return " ".join(sentences).strip().replace("%", "%%")
