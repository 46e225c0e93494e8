"""Reduces a planned or a stored checkpoint to the traits on which its loading depends."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.config import model_dtype
from weighbridge.checkpoint.embedder import MODULES_NAME
from weighbridge.checkpoint.encoding import Encoding
from weighbridge.contract.targets import Target
from weighbridge.families.catalog import (
    architecture_of,
    family_name,
    family_of,
    is_diffusers,
    text_family_name,
)
from weighbridge.families.class_facts import facts_of
from weighbridge.families.experts import (
    DOWN,
    GATE_UP,
    are_transposed,
    expert_stack_of,
    stacks_for_loading,
)
from weighbridge.families.fusion import LATENT_LAYERS, layer_name
from weighbridge.families.parallelism import misaligned_layer
from weighbridge.families.roles import Role, is_indexer_key, role_of, roles_of
from weighbridge.writing.blueprint import Blueprint, Quantized

_BLOCK = 128
# Configs call these layouts by the names of formats.
_LAYOUT_TRAITS = {"fp8": "deepseek", "mxfp4": "gpt-oss"}
_BLOCK_NUMBER = re.compile(r".*?\.\d+\.")
_SAVED_FUSED = ("qkv_proj", "gate_up_proj", "query_key_value")
_FLAT_TOWER = re.compile(r"(model\.)?vision_tower\.embeddings\.position_embedding\.weight")
# No rule turns on these, but an output that has one is tested only if the suite built it so.
_OTHER_OPTIONS = (
    "dtype",
    "hardware",
    "input_backoff",
    "power_of_two_scales",
    "scale_search",
    "swizzled_scales",
    "tp",
    "weight_backoff",
)

Traits = dict[str, str | None]
"""Each trait comes with the name of a tensor that has it, if it is a tensor's."""


@dataclass(frozen=True)
class Form:
    model: Checkpoint
    """This has the tensors' names and shapes, and the config that a runtime will read."""
    traits: Traits
    is_ours: bool
    launch_command: str | None = None
    parts: Sequence[Traits] = ()
    """A mix has the traits of each of its formats apart, as a rule speaks of one format."""

    @property
    def families(self) -> set[str]:
        return {family_name(self.model), text_family_name(self.model)}

    @property
    def model_key(self) -> str:
        """Returns the class, with its family and that of its language model."""
        return "/".join([architecture_of(self.model) or "", *sorted(self.families)])

    @property
    def traits_key(self) -> str:
        return " ".join(sorted(self.traits))


def planned_form(source: Checkpoint, target: Target, blueprint: Blueprint) -> Form:
    model, details = replace(source, config=blueprint.config), blueprint.details or {}
    declared = model.setting("quantization_config", {})
    traits = dict(_traits(model, blueprint.format, blueprint.quantized, declared))
    if blueprint.format == "pytorch":
        traits["model.pt"] = None
    options = target.model_dump(mode="json", exclude_defaults=True)
    if packed := options.get("quantize"):
        traits |= dict.fromkeys([f"amx-{packed}", *(["skipped"] if "skip" in options else [])])
    traits |= {f"{name}={options[name]}": None for name in _OTHER_OPTIONS if name in options}
    if "rounding" in options and "int4" in traits:  # Its scales may be negative.
        traits["calibrated"] = None
    parts = _parts(model, blueprint.format, blueprint.quantized, declared)
    return Form(model, traits, True, details.get("launch_command"), parts)


def stored_form(stored: Checkpoint, files: Collection[str]) -> Form:
    quantized = {
        name: Quantized(encoding.name, "static" if inputs.static_scale else "dynamic")
        if (inputs := encoding.inputs)
        else Quantized(encoding.name, "none")
        for name, tensor in stored.tensors.items()
        # Files that were packed for one server load by their own command, whatever they hold.
        if (encoding := tensor.encoding).quantized and not stored.rules.launch_command
    }
    declared = (stored.undecoded or stored).setting("quantization_config", {})
    traits = dict(_traits(stored, stored.format, quantized, declared))
    if stored.format == "pytorch" and not any(name.startswith("pytorch_model") for name in files):
        traits["model.pt"] = None
    if any(_is_mxfp8(tensor.encoding) for tensor in stored.tensors.values()):
        traits["mxfp8"] = None
    parts = _parts(stored, stored.format, quantized, declared)
    return Form(stored, traits, False, stored.rules.launch_command, parts)


def _is_mxfp8(encoding: Encoding) -> bool:
    inputs = encoding.inputs
    return bool(inputs and (inputs.scale_dtype, inputs.group_size) == ("e8m0", 32))


def _parts(
    model: Checkpoint, format: str, quantized: Mapping[str, Quantized], declared: Config
) -> list[Traits]:
    kinds = sorted(set(quantized.values()))
    if len(kinds) < 2 or not _names_every_layer(declared):
        return []
    return [dict(_traits(model, format, quantized, declared, kind)) for kind in kinds]


def _names_every_layer(declared: Config) -> bool:
    """Returns whether a mix is declared as ours are: by patterns that take any prefix."""
    groups = declared.get("config_groups")
    lists = [group.get("targets") for group in groups.values()] if isinstance(groups, dict) else []
    return bool(lists) and all(
        isinstance(targets, list) and all(str(each).startswith(r"re:(.*\.)?") for each in targets)
        for targets in lists
    )


def _traits(
    model: Checkpoint,
    format: str,
    quantized: Mapping[str, Quantized],
    declared: Config,
    only: Quantized | None = None,
) -> Iterator[tuple[str, str | None]]:
    yield _LAYOUT_TRAITS.get(format, format), None
    kinds = set(quantized.values())
    for kind in [only] if only else kinds:
        words = kind.encoding.split("-")
        yield from ((word, None) for word in words)
        yield f"{kind.activations}-inputs".replace("none", "no"), None
    named = (model.config or {}).get("model_type")
    flags = {
        "mixed": len(kinds) > 1 and format != "gguf",
        "untried-mix": len(kinds) > 1 and format != "gguf" and not _names_every_layer(declared),
        "mixed-layers": len({kind for n, kind in quantized.items() if not expert_stack_of(n)}) > 1,
        "mixed-experts": len({kind for n, kind in quantized.items() if expert_stack_of(n)}) > 1,
        "no-config": model.config is None,
        "composite": family_name(model) != text_family_name(model),
        "diffusers": is_diffusers(model),
        "embedder": MODULES_NAME in model.side_files,
        "encoder-decoder": model.setting("is_encoder_decoder"),
        "kv-scales": declared.get("kv_cache_scheme"),
        "no-family": not is_diffusers(model) and not (isinstance(named, str) and named),
        "own-code": model.setting("auto_map") and not (facts_of(model) or family_of(model).kind),
    }
    yield from ((trait, None) for trait, is_set in flags.items() if is_set)
    if kinds and (dtype := model_dtype(model).name) != "bfloat16":
        yield dtype, None
    weights = [model.tensors[name] for name, kind in quantized.items() if only in (None, kind)]
    experts = [weight for weight in weights if expert_stack_of(weight.name)]
    stacks = [t for name, t in model.tensors.items() if name.endswith(f".experts.{GATE_UP}")]
    unjoined = stacks_for_loading(model).values()
    hidden = _count(model, "hidden_size")
    found = {
        "flat-tower": [t for name, t in model.tensors.items() if _FLAT_TOWER.fullmatch(name)],
        "stacked": stacks,
        "transposed": [t for t in stacks if are_transposed(t, _down_of(model, t))],
        "experts": experts,
        "unjoined": []
        if format == "mxfp4"
        else [own[0] for s in unjoined for own in s.experts[:1]],
        "ragged-experts": [expert for expert in experts if hidden % _BLOCK],
        "head": [weight for weight in weights if role_of(weight) is Role.HEAD],
        "latent": [weight for weight in weights if layer_name(weight) in LATENT_LAYERS],
        "fused": [weight for weight in weights if layer_name(weight) in _SAVED_FUSED],
        **(_skipped(model, quantized) if quantized else {}),
        **(_misfits(model, weights) if any(kind.encoding == "fp8-block" for kind in kinds) else {}),
    }
    yield from ((trait, tensors[0].name) for trait, tensors in found.items() if tensors)


def _count(model: Checkpoint, *keys: str) -> int:
    counts = (count for count in map(model.setting, keys) if type(count) is int and count > 0)
    return next(counts, _BLOCK)


def _down_of(model: Checkpoint, gate_up: Tensor) -> Tensor:
    return model.tensors.get(gate_up.name.removesuffix(GATE_UP) + DOWN, gate_up)


def _skipped(model: Checkpoint, quantized: Mapping[str, Quantized]) -> dict[str, list[Tensor]]:
    def block_of(name: str) -> str | None:
        found = _BLOCK_NUMBER.match(name)
        return found[0] if found else None

    roles = roles_of(model).items()
    linear = (name for name, role in roles if role is Role.LINEAR and not is_indexer_key(name))
    skipped = [model.tensors[name] for name in linear if name not in quantized]
    shared = {name.rsplit(".", 2)[0] for name in quantized if ".shared_expert" in name}
    touched = set(map(block_of, quantized)) if skipped else set()
    return {
        "skipped": skipped,
        "skipped-in-part": [each for each in skipped if block_of(each.name) in touched],
        "split-shared-expert": [t for t in skipped if t.name.rsplit(".", 2)[0] in shared],
        "skipped-experts": [each for each in skipped if expert_stack_of(each.name)],
    }


def _misfits(model: Checkpoint, weights: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """Returns the weights whose sizes do not suit FP8's blocks, by the way in which they do not."""
    misaligned = misaligned_layer(model, weights, (_BLOCK, _BLOCK))
    by_head = [weight for weight in weights if layer_name(weight) == "query_key_value"]
    heads = _count(model, "num_attention_heads", "n_head")
    ragged = [w for w in weights if w.rows % _BLOCK or w.cols % _BLOCK]
    partial = [(w, n) for w in ragged for n in w.shape if n > _BLOCK and n % _BLOCK]
    return {
        "misaligned": [misaligned] if misaligned else [],
        "narrow-heads": [w for w in by_head if w.cols // heads % _BLOCK],
        "ragged-columns": [weight for weight in ragged if weight.cols % _BLOCK],
        "partial-block": [weight for weight, _ in partial],
        "uneven-blocks": [weight for weight, size in partial if size % -(-size // _BLOCK)],
    }
