"""Finds the options, or else the nearest target, that a request's runtime loads."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

from pydantic import TypeAdapter, ValidationError

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError, RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.targets import Target
from weighbridge.families.experts import expert_stack_of
from weighbridge.formats.registry import design_output, edited_for, extreme_designs
from weighbridge.runtimes.forms import planned_form
from weighbridge.runtimes.table import Assessment, assess
from weighbridge.writing.blueprint import Blueprint

Options = dict[str, Any]

# An option that a request leaves out may take any of these values. The earlier is preferred.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "layout": ("compressed-tensors", "deepseek", "modelopt", "sglang"),
    "granularity": ("channel", "tensor", "block"),
    "activations": ("dynamic", "none", "static"),
    "symmetric": (True,),
    "group_size": (128, 64, 32),
    "low": ("nvfp4", "int4"),
}
_DROPPABLE = ("quantize_lm_head", "kv_cache", "skip", "container", "packed", "names")
_FOUR_BITS = ("int4", "nvfp4", "mxfp4")
_TARGET: TypeAdapter[Target] = TypeAdapter(Target)


def assess_plan(runtime: str, source: Checkpoint, target: Target, planned: Blueprint) -> Assessment:
    """A runtime must load whatever the job may write, and a budget leaves that open."""
    designs = planned, *extreme_designs(source, target, runtime)
    answers = [assess(runtime, planned_form(source, target, each)) for each in designs]
    return next((each for each in answers if each.status != "loads"), answers[0])


def choose_options(
    refusal: Assessment, source: Checkpoint, target: Target, can_calibrate: bool
) -> tuple[Target, Finding]:
    """Returns the target with left-out options that the runtime loads, or raises with a cure."""
    asked = target.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    sample = _with_one_expert(source)

    def answer_to(options: Options) -> Assessment | None:
        try:
            other = _TARGET.validate_python(options)
            edited = edited_for(other, sample)
            answer = assess_plan(
                refusal.name, edited, other, design_output(edited, other, refusal.name)
            )
        except (ValidationError, RequestError, CheckpointError):
            return None
        return answer if can_calibrate or not other.calibrates_inputs else None

    def loads(options: Options) -> bool:
        answer = answer_to(options)
        return answer is not None and answer.status == "loads"

    nearest = _nearest(asked, loads)
    if nearest and all(nearest.get(name) == value for name, value in asked.items()):
        added = ", ".join(f"`{k}: {_yaml(v)}`" for k, v in nearest.items() if k not in asked)
        message = f"{added} was chosen, so that {refusal.title} loads the result."
        note = finding("info", FindingCode.OPTIONS_CHOSEN, message)
        return _TARGET.validate_python(nearest), note
    # What left-out options would have mended is not what stands in the way.
    obstacle = (nearest and answer_to(nearest | asked)) or refusal
    cure = (
        f"The nearest target that it loads is {json.dumps(nearest)}"
        if nearest
        else "We know of no target for this model that it loads; leave `runtime` out to go ahead"
    )
    raise RequestError(ErrorCode.UNFIT_FOR_RUNTIME, f"runtime: {obstacle.message} {cure}")


def _yaml(value: Any) -> str:
    return json.dumps(value).strip('"')


def _nearest(asked: Options, loads: Callable[[Options], bool]) -> Options | None:
    if not loads({"format": "torch"}) and not loads({"format": "fp8"}):
        return None  # It is the model that does not load, and not the format.
    others = [*(_FOUR_BITS if asked["format"] in _FOUR_BITS else ()), "fp8", "torch"]
    shared = {name: asked[name] for name in ("skip", "rounding") if name in asked}
    starts = [asked, *({"format": name, **shared} for name in others if name != asked["format"])]
    return next((each for start in starts for each in _variations(start) if loads(each)), None)


def _variations(asked: Options) -> list[Options]:
    """Returns first those that keep most of what was asked, and then those that cost least."""
    fields = type(_TARGET.validate_python({"format": asked["format"]})).model_fields
    names = [n for n in fields if n in _CHOICES or (n in _DROPPABLE and n in asked)]

    def values_of(name: str) -> list[Any]:
        """The value that was asked for comes first. None leaves the option out."""
        given = asked.get(name)
        return [given, *(value for value in (None, *_CHOICES.get(name, ())) if value != given)]

    variations = []
    for chosen in product(*map(values_of, names)):
        options = asked | dict(zip(names, chosen, strict=True))
        variations.append({k: v for k, v in options.items() if v is not None})

    def cost(options: Options) -> tuple[int, bool, bool, bool, int]:
        changed = [name for name, value in asked.items() if options.get(name) != value]
        is_static = (options["format"], options.get("layout")) == ("fp8", "modelopt")
        calibrates = is_static or options.get("activations") == "static"
        is_moved = options.get("layout") != asked.get("layout")
        return len(changed), "activations" in changed, calibrates, is_moved, len(options)

    return sorted(variations, key=cost)


def _with_one_expert(source: Checkpoint) -> Checkpoint:
    """Many targets may be planned, and a layer's other experts tell nothing more."""
    tensors = {
        name: tensor
        for name, tensor in source.tensors.items()
        if (stack := expert_stack_of(name)) is None or name.startswith(f"{stack}.0.")
    }
    return replace(source, tensors=tensors)
