"""Builds a model class on the meta device, and notes what it does with its config."""

import copy
import dataclasses
import inspect
import sys
from contextlib import suppress

import diffusers
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion
from transformers.initialization import no_init_weights

from weighbridge.families.class_facts import OPERATORS

_METHODS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//"}
_MAX_MODULES = 6000
_NOT_SAVED = ("dtype", "ignore_keys_at_rope_validation")


class Traced(int):
    """An integer that remembers the formula that gave it."""

    made: dict[int, list] = {}  # noqa: RUF012 - the formulas of the build under way, by value

    def __new__(cls, value, formula=None):
        number = super().__new__(cls, value)
        number.formula = value if formula is None else formula
        if number.formula not in cls.made.setdefault(int(value), []):
            cls.made[int(value)].append(number.formula)
        return number

    def __deepcopy__(self, memo):
        return self


def _trace(method, symbol, is_reflected):
    def apply(number, other):
        if type(other) not in (int, Traced):
            return NotImplemented
        pair = (other, number) if is_reflected else (number, other)
        value = OPERATORS[symbol](*map(int, pair))
        return Traced(value, [symbol, *(getattr(each, "formula", each) for each in pair)])

    setattr(Traced, f"__{'r' * is_reflected}{method}__", apply)


for _method, _symbol in _METHODS.items():
    _trace(_method, _symbol, is_reflected=False)
    _trace(_method, _symbol, is_reflected=True)


def traced(settings, prefix=""):
    def wrap(key, value):
        if isinstance(value, dict) and "model_type" in value:
            return traced(value, f"{prefix}{key}.")
        return Traced(value, prefix + key) if type(value) is int else copy.deepcopy(value)

    return {key: wrap(key, value) for key, value in settings.items()}


def plain(value):
    """Returns the value as config.json would hold it."""
    if isinstance(value, dict):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    return int(value) if isinstance(value, Traced) else value


def parts_of(config, prefix=""):
    """Yields a config and each config inside it, with the prefix of its settings' paths."""
    yield prefix, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from parts_of(value, f"{prefix}{key}.")


@dataclasses.dataclass
class Build:
    model: torch.nn.Module
    settings: dict
    """The config as it would be saved."""

    formulas: dict
    readers: dict
    """For each setting that was read, the modules that read it while they were being built."""

    def loaded_shapes(self):
        """Leaves out tied copies, which are not stored."""
        tied = getattr(self.model, "all_tied_weights_keys", {})
        state = self.model.state_dict()
        return {name: tuple(value.shape) for name, value in state.items() if name not in tied}

    def saved_shapes(self):
        if not isinstance(self.model, transformers.PreTrainedModel):
            return self.loaded_shapes()
        names = self.loaded_shapes()
        state = {name: value for name, value in self.model.state_dict().items() if name in names}
        return {n: tuple(t.shape) for n, t in revert_weight_conversion(self.model, state).items()}

    def has_joinings(self):
        return any(isinstance(each, WeightConverter) for each in self.conversions())

    def conversions(self):
        is_transformers = isinstance(self.model, transformers.PreTrainedModel)
        return get_model_conversion_mapping(self.model) if is_transformers else []


def make_config(model_class, settings, forced=None):
    """`forced` is a path and a value to set afterwards, for a setting that the class derives."""
    config = model_class.config_class.from_dict(traced(settings))
    for prefix, part in parts_of(config):
        vars(part)["_prefix"] = prefix
        if forced and forced[0].rpartition(".")[0] == prefix[:-1]:
            vars(part)[forced[0].rpartition(".")[2]] = forced[1]
    return config


def build(model_class, settings, forced=None, notes_readers=False):
    Traced.made, readers, count = {}, {}, 0

    def limit(*_):
        nonlocal count
        if (count := count + 1) > _MAX_MODULES:
            raise ValueError("too large to study")

    is_diffusers = issubclass(model_class, diffusers.ModelMixin)
    config = None if is_diffusers else make_config(model_class, settings, forced)
    read = transformers.PreTrainedConfig.__getattribute__

    def note_read(part, key):
        frame = sys._getframe(1)
        if "/models/" in frame.f_code.co_filename and not key.startswith("_"):
            while frame and not isinstance(frame.f_locals.get("self"), torch.nn.Module):
                frame = frame.f_back
            with suppress(AttributeError):
                path = read(part, "_prefix") + read(part, "attribute_map").get(key, key)
                readers.setdefault(path, []).append(frame.f_locals["self"])
        return read(part, key)

    hook = torch.nn.modules.module.register_module_module_registration_hook(limit)
    try:
        if notes_readers:
            transformers.PreTrainedConfig.__getattribute__ = note_read
        with torch.device("meta"), no_init_weights():
            model = model_class(**traced(settings)) if is_diffusers else model_class(config)
    finally:
        transformers.PreTrainedConfig.__getattribute__ = read
        hook.remove()
    if is_diffusers:
        return Build(model, plain(settings), Traced.made, {key: [model] for key in settings})
    return Build(model, saved_settings(config), Traced.made, readers)


def saved_settings(config):
    def keep(value):
        return saved_settings(value) if isinstance(value, transformers.PreTrainedConfig) else value

    settings = {
        k: keep(v) for k, v in vars(config).items() if not k.startswith("_") and k not in _NOT_SAVED
    }
    return plain(settings) | {"model_type": config.model_type}


def default_settings(model_class):
    if issubclass(model_class, diffusers.ModelMixin):
        parameters = list(inspect.signature(model_class.__init__).parameters.values())[1:]
        return plain({each.name: each.default for each in parameters})
    return saved_settings(model_class.config_class())
