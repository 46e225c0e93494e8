"""Stores ggml blocks in a state dict as vLLM loads them: `X.qweight` and `X.qweight_type`."""

from collections.abc import Iterable
from functools import partial
from typing import TypeGuard

import numpy as np

from weighbridge.checkpoint import Band, Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.refusals import inconsistent
from weighbridge.checkpoint.views import View
from weighbridge.formats.containers.gguf.types import TYPES
from weighbridge.formats.layouts.layout import Layout
from weighbridge.formats.schemes.ggml import GgmlTensor
from weighbridge.storage.parallel import Pool
from weighbridge.storage.storable import storable
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor, read_finite
from weighbridge_kernels.dtypes import BF16, U8, Array, DType

# transformers and diffusers would fill the model with random weights. They refuse a
# `quantization_config` that has no `quant_method`.
QUANTIZATION_CONFIG = {"layout": "gguf-blocks"}


def stays_packed(tensor: Tensor) -> TypeGuard[GgmlTensor]:
    """A weight stays packed unless it is F32 or F16, or undoing its conversion decoded it."""
    return (
        isinstance(tensor, GgmlTensor)
        and tensor.name.endswith(".weight")
        and (tensor.encoding.quantized or tensor.dtype == BF16)
    )


def packed_names(name: str) -> tuple[str, str]:
    """Returns the names of a weight's data and of its type."""
    data = name.removesuffix("weight") + "qweight"
    return data, f"{data}_type"


def packed_data(tensor: GgmlTensor) -> Tensor:
    """Returns rows of bytes, or of floats for a type that has no blocks."""
    return tensor.blocks if tensor.encoding.quantized else tensor


@storable
def store_packed(tensor: GgmlTensor) -> tuple[StoredTensor, StoredTensor]:
    data_name, type_name = packed_names(tensor.name)
    data, type_id = packed_data(tensor), np.array(tensor.type.id, np.int64)

    def checked(band: Band) -> Array:
        values = read_finite(tensor, band, tensor.dtype)
        return values if data is tensor else data.read(*band)

    def write(stream: Stream) -> None:
        for band in tensor.bands():
            stream.submit(partial(checked, band))

    return (
        StoredTensor(type_name, type_id.dtype, (), lambda stream: stream.then(lambda: type_id)),
        StoredTensor(data_name, data.dtype, data.shape, write),
    )


class _Bytes(View):
    def __init__(self, whole: Tensor) -> None:
        super().__init__(whole, (*whole.shape[:-1], whole.cols * whole.dtype.itemsize), U8)
        self.stored_bytes = whole.stored_bytes

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.whole.read(start, stop).view(U8)


class GgufBlocks(Layout):
    method = "gguf-blocks"
    rules = FormatRules("none", holds_whole_model=False)
    markers = (".qweight_type",)

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        labels = {f"{name}_type" for name in stored.tensors if name.endswith(".qweight")}
        others = [tensor for name, tensor in stored.tensors.items() if name not in labels]
        if stray := [tensor for tensor in others if tensor.name.endswith(".qweight_type")]:
            raise inconsistent(stored, "is the type of no qweight", stray[0])
        with Pool(any(tensor.remote for tensor in others)) as pool:
            return list(pool.map(partial(_unpack, stored), others))


def _unpack(stored: Checkpoint, data: Tensor) -> Tensor:
    if not data.name.endswith(".qweight"):
        return data
    label = stored.tensors.get(f"{data.name}_type")
    if label is None or label.rows * label.cols != 1 or label.dtype.kind not in "iu":
        raise inconsistent(stored, "needs a qweight_type of one integer", data)
    type_id, blocks = int(label.read()[0, 0]), _Bytes(data)
    kind = TYPES.get(type_id)
    if kind is None or not kind.is_weight_type:
        raise inconsistent(stored, f"has the unknown ggml type {type_id}", data)
    count, rest = divmod(blocks.cols, kind.block_bytes)
    if rest or data.dtype not in (U8, kind.plain_dtype or U8):
        raise inconsistent(stored, f"does not hold rows of {kind.name} blocks", data)
    name = data.name.removesuffix("qweight") + "weight"
    if name in stored.tensors:
        raise inconsistent(stored, "is stored both packed and plain", stored.tensors[name])
    return GgmlTensor(name, (*data.shape[:-1], count * kind.block_elements), kind, blocks)
