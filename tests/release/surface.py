"""Lists every name that a user's program can depend on, one to a line."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import yaml
from pydantic import BaseModel

import weighbridge
from weighbridge.storage.settings import EnvironmentSettings
from weighbridge_service.api.app import openapi_yaml
from weighbridge_service.cli.commands import COMMANDS

ROOT = Path(weighbridge.__file__).parents[1]
SOURCE_FOLDERS = ("weighbridge", "service", "workers", "kernels/weighbridge_kernels")


def surface():
    return sorted({*_http(), *_flags(), *_settings(), *_chart_values(), *_exports()})


def _http():
    document = yaml.safe_load(openapi_yaml())
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield route
            yield from (f"{route} takes {p['name']}" for p in operation.get("parameters", ()))
    for name, model in document["components"]["schemas"].items():
        for field, schema in model.get("properties", {}).items():
            label = f"field {name.partition('-')[0]}.{field}"
            yield label
            is_of_request = model.get("additionalProperties") is False
            if is_of_request and not isinstance(schema.get("default", {}), dict):
                yield f"{label} defaults to {json.dumps(schema['default'])}"
            for form in schema.get("anyOf", [schema]):
                yield from (f"{label} may be {value}" for value in form.get("enum", ()))


def _flags():
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"weighbridge_service.cli.commands.{command}").add_arguments(parser)
        yield f"command {command}"
        for flag in re.findall(r"(?m)(?:^  |, )(--[\w-]+)", parser.format_help()):
            yield f"command {command} takes {flag}"


def _settings():
    """A setting counts while a class of settings has its field, or the source holds its name."""
    importlib.import_module("weighbridge.runner.memory")
    for settings in EnvironmentSettings.__subclasses__():
        yield from (f"setting {field.alias}" for field in settings.model_fields.values())
    for folder in SOURCE_FOLDERS:
        for file in (ROOT / folder).rglob("*.py"):
            names = re.findall(r'"(WEIGHBRIDGE_[A-Z0-9_]+)"', file.read_text())
            yield from (f"setting {name}" for name in names)


def _chart_values():
    def paths(values):
        for key, value in values.items():
            yield key
            if isinstance(value, dict):
                yield from (f"{key}.{path}" for path in paths(value))

    values = yaml.safe_load((ROOT / "deploy/helm/weighbridge/values.yaml").read_text())
    return (f"chart value {path}" for path in paths(values))


def _exports():
    for module in map(importlib.import_module, ("weighbridge", "weighbridge.torch")):
        for name in module.__all__:
            yield from _members(f"export {module.__name__}.{name}", getattr(module, name))


def _members(label, value):
    yield label
    if inspect.isclass(value) and issubclass(value, BaseModel):
        yield from (f"{label}.{field}" for field in value.model_fields)
    elif inspect.isclass(value):
        if dataclasses.is_dataclass(value):
            yield from (f"{label}.{field.name}" for field in dataclasses.fields(value))
        for name, member in vars(value).items():
            if name == "__init__" or not name.startswith("_"):
                yield from _members(f"{label}.{name}", member)
    elif inspect.isfunction(value):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            where = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{label} takes {parameter.name}{where}"
            if parameter.default is not parameter.empty:
                yield f"{label} can do without {parameter.name}"
