"""The `nvfp4` and `mxfp4` targets."""

from collections.abc import Sequence
from dataclasses import replace

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.contract.targets import Mxfp4Target, Nvfp4Target
from weighbridge.families.catalog import family_name
from weighbridge.families.experts import expert_stack_of
from weighbridge.formats.layouts import gpt_oss
from weighbridge.formats.layouts.compressed_tensors.layout import CompressedTensors
from weighbridge.formats.layouts.layout import WritableLayout
from weighbridge.formats.layouts.modelopt import ModelOpt
from weighbridge.formats.layouts.swizzled import swizzled_files
from weighbridge.formats.schemes.fp4 import Mxfp4, Nvfp4
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.formats.targets.quantizing import (
    Uniform,
    design_quantized,
    outline_of,
    selection,
)
from weighbridge.writing.blueprint import Blueprint


def design_nvfp4(source: Checkpoint, target: Nvfp4Target) -> Blueprint:
    layout: WritableLayout[Nvfp4] = (
        ModelOpt() if target.layout == "modelopt" else CompressedTensors()
    )
    scheme = Nvfp4(scale_search=target.scale_search, has_static_inputs=target.calibrates_inputs)
    kept, weights = selection(source, target, layout, scheme)
    assignment = Uniform(scheme, kept)
    blueprint = _noting_copies(
        design_quantized(source, target, layout, assignment), weights, scheme
    )
    if not target.swizzled_scales:
        return blueprint
    tiles = swizzled_files(outline_of(source, assignment), target.max_shard_size)
    return replace(blueprint, files=[*blueprint.files, *tiles])


def design_mxfp4(source: Checkpoint, target: Mxfp4Target) -> Blueprint:
    scheme = Mxfp4()
    layout: WritableLayout[Mxfp4] = CompressedTensors()
    kept, weights = selection(source, target, layout, scheme)
    if family_name(source) == gpt_oss.FAMILY:
        others = [weight.name for weight in weights if not expert_stack_of(weight.name)]
        kept |= dict.fromkeys(others, "runtimes take only this family's experts in MXFP4")
        weights = [weight for weight in weights if weight.name not in kept]
        layout = gpt_oss.GptOss(gpt_oss.stacks_in(source, kept))
    blueprint = design_quantized(source, target, layout, Uniform(scheme, kept))
    return _noting_copies(blueprint, weights, scheme)


def _noting_copies(blueprint: Blueprint, weights: Sequence[Tensor], scheme: Scheme) -> Blueprint:
    if not (count := sum(map(scheme.copies, weights))):
        return blueprint
    message = f"{count} of {len(weights)} weights are repacked: they keep the source's own codes."
    note = finding("info", FindingCode.REPACKED, message)
    return replace(blueprint, findings=[note, *blueprint.findings])
