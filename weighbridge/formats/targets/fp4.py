"""The `nvfp4` and `mxfp4` targets."""

from dataclasses import replace

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.targets import Mxfp4Target, Nvfp4Target
from weighbridge.formats.layouts.compressed_tensors.layout import CompressedTensors
from weighbridge.formats.layouts.layout import WritableLayout
from weighbridge.formats.layouts.modelopt import ModelOpt
from weighbridge.formats.layouts.swizzled import swizzled_files
from weighbridge.formats.schemes.fp4 import Mxfp4, Nvfp4
from weighbridge.formats.targets.quantizing import (
    Uniform,
    design_quantized,
    kept_tensors,
    outline_of,
)
from weighbridge.writing.blueprint import Blueprint


def design_nvfp4(source: Checkpoint, target: Nvfp4Target) -> Blueprint:
    layout: WritableLayout[Nvfp4] = (
        ModelOpt() if target.layout == "modelopt" else CompressedTensors()
    )
    scheme = Nvfp4(scale_search=target.scale_search, has_static_inputs=target.calibrates_inputs)
    assignment = Uniform(scheme, kept_tensors(source, target, layout))
    blueprint = design_quantized(source, target, layout, assignment)
    if not target.swizzled_scales:
        return blueprint
    tiles = swizzled_files(outline_of(source, assignment), target.max_shard_size)
    return replace(blueprint, files=[*blueprint.files, *tiles])


def design_mxfp4(source: Checkpoint, target: Mxfp4Target) -> Blueprint:
    layout = CompressedTensors()
    assignment = Uniform(Mxfp4(), kept_tensors(source, target, layout))
    return design_quantized(source, target, layout, assignment)
