"""Restores diffusers' names and config for a transformer that ComfyUI's tools stored."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.formats.containers.gguf.metadata import Metadata
from weighbridge.formats.layouts.llama_cpp.facts import Facts, require_same_model
from weighbridge.formats.layouts.llama_cpp.families.flux import FLUX1, FLUX2
from weighbridge.formats.layouts.llama_cpp.families.qwen_image import QWEN_IMAGE
from weighbridge.formats.layouts.llama_cpp.families.transformer import DiffusionFamily
from weighbridge.formats.layouts.llama_cpp.families.z_image import Z_IMAGE
from weighbridge.formats.layouts.llama_cpp.rules import Renamer
from weighbridge.formats.schemes.ggml import reshape

FAMILIES = (FLUX1, FLUX2, QWEN_IMAGE, Z_IMAGE)
_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.", "net.", "")


def diffusion_family(names: Collection[str]) -> tuple[DiffusionFamily, str] | None:
    """Returns the family that has these tensors, and the prefix of their names."""
    for prefix in _PREFIXES:
        for family in FAMILIES:
            if all(prefix + mark in names for mark in family.marks):
                return family, prefix
    return None


def restore(
    stored: Checkpoint,
    family: DiffusionFamily,
    prefix: str,
    values: Mapping[str, Any],
    given: Config | None,
) -> Checkpoint:
    """`values` is the file's metadata, and `given` the config of `config_from`."""
    shapes = Metadata(stored.uri, values, "comfy.gguf.orig_shape.")
    own = {
        _plain_name(name, prefix, stored.tensors): _in_original_shape(tensor, shapes)
        for name, tensor in stored.tensors.items()
        if name.startswith(prefix)
    }
    renamer = Renamer(stored.uri, family.class_name, own)
    for name in family.ignored:
        renamer.flags[name] = renamer.unclaimed.pop(name, None) is not None
    renamer.apply(family.outside)
    for name, rules in family.blocks.items():
        pattern = re.compile(rf"{name}\.([0-9]{{1,6}})\.")
        count = 1 + max((int(found[1]) for found in map(pattern.match, own) if found), default=0)
        renamer.sizes[name] = count
        for index in range(count):
            renamer.apply(rules, f"{name}.{index}.", f"{family.renamed.get(name, name)}.{index}.")
    model = replace(stored, tensors=renamer.finish(), is_diffusers=True)

    notes = []
    if others := [name for name in stored.tensors if not name.startswith(prefix)]:
        message = f"{len(others)} tensors outside {prefix}, such as {others[0]}, are left out."
        notes.append(finding("info", FindingCode.TENSORS_SET_ASIDE, message))
    facts = Facts(shapes, renamer.sizes, renamer.flags)
    config = {"_class_name": family.class_name, **family.config(facts)}
    if given is not None:
        require_same_model(stored.uri, config, given)
        return replace(model, config=given, findings=notes)
    if not facts.unsettled:
        return replace(model, config=config, findings=notes + facts.findings)
    message = (
        f"No config.json is written, as {facts.unsettled[0]}. `config_from` is needed to load "
        f"the weights as a {family.class_name}."
    )
    return replace(model, findings=[*notes, finding("warn", FindingCode.MISSING_CONFIG, message)])


def _plain_name(name: str, prefix: str, names: Collection[str]) -> str:
    """Flux's norms call their weight `scale`."""
    renamed = re.sub(r"(?<=_norm\.)scale$", "weight", name)
    return (name if renamed in names else renamed).removeprefix(prefix)


def _in_original_shape(tensor: Tensor, shapes: Metadata) -> Tensor:
    """ComfyUI's converter stores a tensor as rows of 256 where its own fit no block."""
    shape = shapes.numbers(tensor.name, None, None)
    if shape is None:
        return tensor
    are_sizes = len(shape) <= 8 and all(type(size) is int and size > 0 for size in shape)
    if not are_sizes or math.prod(shape) != math.prod(tensor.shape):
        raise shapes.invalid(tensor.name, f"does not fit a tensor of {list(tensor.shape)}")
    return reshape(tensor, tuple(shape))
