"""Finds a state dict's layout, and has it join codes and scales into tensors of floats."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.config import split_quantization
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.checkpoint.refusals import contradicted, inconsistent, unsupported
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.class_facts import facts_of, module_names
from weighbridge.families.roles import Role, module_of, role_of, roles_of
from weighbridge.formats.layouts.layout import Declares, Layout, named_method
from weighbridge.formats.layouts.parts import refuse_leftover_config
from weighbridge.formats.layouts.peft.settings import SETTINGS_NAME
from weighbridge.formats.layouts.registry import LAYOUTS
from weighbridge.formats.schemes.scheme import WrongPartError
from weighbridge.storage.files import File

# Names that end so tell of a method that cannot be read.
_OTHER_MARKERS = {(".absmax", ".SCB"): "bitsandbytes", (".biases",): "MLX"}
_ADAPTER = re.compile(r"\.lora[_.](A|B|down|up|embedding_[AB])\b")
_MAX_NAME = 1000
_KV_SCALES = tuple(
    f".{of}_{what}" for of in ("k", "v", "kv", "q") for what in ("scale", "zero_point")
)
_KV_SCALE = re.compile(r".*\blayers\.(\d+)\..*\b([kv])_scale")
_SCALES = re.compile(r".*\.(weight_(packed|scale|scale_2|scale_inv|global_scale))")


def decode_layout(
    stored: Checkpoint, files: Mapping[str, File], in_header: Config | None = None
) -> Checkpoint:
    """`files` are all that lie beside the weights. `in_header` stands in for a lacking config."""
    _refuse_adapter(stored)
    config, declared = _split_config(stored)
    beside = (layout.declared_beside(stored, files) for layout in LAYOUTS)
    declared = declared or in_header or next(filter(None, beside), {})
    checkpoint = replace(stored, config=config)
    if layout := _find_layout(stored, declared):
        checkpoint = replace(_decode(checkpoint, layout, declared), undecoded=stored)
    for name, tensor in checkpoint.tensors.items():
        is_integer_matrix = tensor.dtype.kind in "iu" and len(tensor.shape) == 2
        if tensor.dtype.name.startswith("float8") or (
            is_integer_matrix and name.endswith(".weight")
        ):
            raise inconsistent(stored, f"is {tensor.dtype} with no declared scale", tensor)
    if stray := next(filter(_SCALES.fullmatch, checkpoint.tensors), None):
        problem = "belongs to no quantized weight that is declared"
        raise inconsistent(stored, problem, checkpoint.tensors[stray])
    return checkpoint


def _refuse_adapter(stored: Checkpoint) -> None:
    count = sum("lora" in name and bool(_ADAPTER.search(name)) for name in stored.tensors)
    if count and (2 * count >= len(stored.tensors) or SETTINGS_NAME in stored.side_files):
        described = stored.side_files.get(SETTINGS_NAME)
        base = described and read_json_object(described).get("base_model_name_or_path")
        if not isinstance(base, str) or not base or len(base) > _MAX_NAME:
            base = "<its base model>"
        elif re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", base):
            base = f"hf://{base}"
        request = json.dumps({"source": base, "adapter": stored.uri})
        cure = (
            f"ask for {request}, or on the command line for that source with `--adapter`"
            if described
            else f"save it with PEFT, which adds {SETTINGS_NAME}, and give it as `adapter`"
        )
        raise CheckpointError(
            ErrorCode.ADAPTER, f"{stored.uri} is a LoRA adapter, not a model; {cure}"
        )


def _split_config(stored: Checkpoint) -> tuple[Config | None, Config]:
    """Returns the model's own settings, and those that say how it is stored."""
    if stored.config is None:
        return None, {}
    config, quantization = split_quantization(stored.config)
    if not isinstance(quantization, dict):
        raise inconsistent(stored, "`quantization_config` in config.json is not an object")
    return config, quantization


def _find_layout(stored: Checkpoint, declared: Config) -> Layout | None:
    """Returns None for plain weights, and refuses a method that no layout reads."""

    def is_marked(endings: tuple[str, ...]) -> bool:
        return bool(endings) and any(name.endswith(endings) for name in stored.tensors)

    # Markers count only without a config: Neural Compressor's own has scale-weight's names too.
    for layout in LAYOUTS:
        if layout.is_named_by(declared) if declared else is_marked(layout.markers):
            return layout
    if not named_method(declared) and is_marked((".qzeros",)):
        raise CheckpointError(
            ErrorCode.UNSUPPORTED_QUANTIZATION,
            f"{stored.uri} has the tensors of GPTQ or AWQ, and no config to say how they are "
            "packed; restore `quantization_config` in config.json, with its `quant_method`",
        )
    marked = (method for endings, method in _OTHER_MARKERS.items() if is_marked(endings))
    method = named_method(declared) or next(marked, "an unnamed method" if declared else None)
    if method is None:
        return None
    refuse_leftover_config(stored, method)
    raise unsupported(stored, f"is quantized with {method}")


def _decode(stored: Checkpoint, layout: Layout, declared: Config) -> Checkpoint:
    try:
        tensors = {tensor.name: tensor for tensor in layout.read(stored, declared)}
    except WrongPartError as error:
        raise contradicted(stored, error.part, error.problem) from None
    findings = list(stored.findings)
    kv_scales = {name: tensors.pop(name) for name in list(tensors) if name.endswith(_KV_SCALES)}
    if kv_scales:
        message = (
            f"The source's {len(kv_scales)} KV-cache scales, such as {min(kv_scales)}, are not "
            "carried over; `kv_cache` in the `fp8` target measures new ones."
        )
        findings.append(finding("info", FindingCode.KV_SCALES_DROPPED, message))
    decoded = replace(
        stored, tensors=tensors, rules=FormatRules(kv_rounding=layout.rules.kv_rounding)
    )
    if any(tensor.encoding.quantized for tensor in tensors.values()):
        decoded = replace(decoded, format=layout.method, rules=layout.rules)
    if declares := layout.declares(stored, declared):
        findings += _mismatches(decoded, declares, layout)
    by_layer = {
        (int(found[1]), found[2]): scale
        for name, scale in kv_scales.items()
        if (found := _KV_SCALE.fullmatch(name)) and scale.is_float and scale.rows * scale.cols == 1
    }
    return replace(decoded, findings=findings, kv_scales=by_layer)


def _mismatches(checkpoint: Checkpoint, declares: Declares, layout: Layout) -> list[Finding]:
    """These are harmless in a source, whose tensors say what they are, but not to a runtime."""
    facts, names = facts_of(checkpoint), module_names(checkpoint)

    def needs_exclusion(tensor: Tensor, role: Role) -> bool:
        return not {role, role_of(tensor)} & {Role.EMBEDDING, Role.OTHER, Role.STEM}

    def is_passed_over(name: str, quantized: bool) -> bool:
        is_by_class = layout.targets_classes and not quantized  # Most routers are not linear.
        return bool(facts and is_by_class and not facts.may_be_linear(name))

    wrong = [
        (name, quantized)
        for name, role in roles_of(checkpoint).items()
        if name.endswith(".weight")
        if (quantized := checkpoint.tensors[name].encoding.quantized)
        or needs_exclusion(checkpoint.tensors[name], role)
        if declares(names(module_of(name))) != quantized
    ]
    if not wrong:
        return []
    grave = [each for each in wrong if not is_passed_over(*each)]
    wrong, cause = (grave, None) if grave else (wrong, Cause.NOT_LINEAR)
    name, quantized = wrong[0]
    fact = "quantized, but not declared so" if quantized else "neither quantized nor excluded"
    others = f", as are {len(wrong) - 1} more" if len(wrong) > 1 else ""
    message = f"In {checkpoint.uri}, {name} is {fact}{others}; mend `quantization_config`."
    return [finding("info", FindingCode.CONFIG_MISMATCH, message, name, cause=cause)]
