"""NVFP4 block scales in 128 x 4 tiles, for those who call the kernels themselves.

Runtimes swizzle on loading, and would do it twice to scales of the right size. So these have
names of their own, in files that no `*.safetensors` finds.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from weighbridge.checkpoint import Band, Checkpoint, Tensor
from weighbridge.checkpoint.refusals import inconsistent
from weighbridge.families.fusion import fused_groups
from weighbridge.families.roles import module_of
from weighbridge.formats.containers.safetensors.header import read_header
from weighbridge.formats.containers.safetensors.writer import fill_shards, safetensors_file
from weighbridge.formats.layouts.layout import Outline
from weighbridge.formats.schemes.fp4 import Nvfp4
from weighbridge.formats.schemes.fp4_tensors import Nvfp4Tensor
from weighbridge.storage.snapshot import Snapshot
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import QuantizeBand
from weighbridge.writing.engine import Stream, WeightFile
from weighbridge.writing.stored import StoredTensor, plan_tensors
from weighbridge_kernels import fp4, swizzle
from weighbridge_kernels.dtypes import E4M3, Array

_SUFFIX = ".swizzled"
_TENSOR_SUFFIX = ".weight_scale_swizzled"
_METADATA = {"layout": "128x4", "fusion": "none", "tp_size": "1", "tp_rank": "0"}


def swizzled_files(outline: Outline[Nvfp4], max_shard_size: int | None) -> list[WeightFile]:
    """Each file is a unit of work of its own, so it derives the scales from the weights again."""
    groups, scheme = fused_groups(outline.weights), outline.scheme
    planned = [
        [tiles for weight in group for tiles in plan_tensors(_store_tiles, scheme, weight, group)]
        for group in groups
    ]
    sizes = {_tiles_name(w): f"{w.rows},{w.cols}" for group in groups for w in group}
    shards = fill_shards(planned, max_shard_size)
    return [
        safetensors_file(
            f"scales-{number:05}-of-{len(shards):05}{_SUFFIX}",
            shard,
            _METADATA | {tensor.name: sizes[tensor.name] for tensor in shard},
        )
        for number, shard in enumerate(shards, 1)
    ]


def _tiles_name(weight: Tensor) -> str:
    return module_of(weight.name) + _TENSOR_SUFFIX


def _tiles(quantize: QuantizeBand, band: Band) -> Array:
    return swizzle.swizzle(quantize(band)[1])


@storable
def _store_tiles(scheme: Nvfp4, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
    def write(stream: Stream) -> None:
        quantize = scheme.quantizer(weight, group, stream)
        for band in weight.bands(swizzle.TILE_ROWS):
            stream.submit(partial(_tiles, quantize, band))

    shape = swizzle.padded_shape(weight.rows, weight.cols // fp4.NVFP4_BLOCK)
    return [StoredTensor(_tiles_name(weight), E4M3, shape, write)]


def with_swizzled(checkpoint: Checkpoint, snapshot: Snapshot) -> Checkpoint:
    """Tells each weight of its tiles, so that checking it compares them with its linear scales."""
    linked = {}
    for name, file in snapshot.files.items():
        for tiles in read_header(file)[0] if name.endswith(_SUFFIX) and "/" not in name else ():
            weight = checkpoint.tensors.get(tiles.name.removesuffix(_TENSOR_SUFFIX) + ".weight")
            if not isinstance(weight, Nvfp4Tensor) or tiles.shape != swizzle.padded_shape(
                *weight.scales.shape
            ):
                raise inconsistent(checkpoint, f"{tiles.name} in {name} fits no NVFP4 weight")
            linked[weight.name] = weight.beside(weight.fused_with, tiles)
    return replace(checkpoint, tensors={**checkpoint.tensors, **linked}) if linked else checkpoint
