"""The `nvfp4` and `mxfp4` targets."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from weighbridge.checkpoint import Band, Checkpoint, Config, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.targets import Mxfp4Target, Nvfp4Target
from weighbridge.families.roles import module_of
from weighbridge.formats.containers.safetensors.writer import Documents
from weighbridge.formats.layouts import compressed_tensors, modelopt
from weighbridge.formats.layouts.exclusions import Exclusions
from weighbridge.formats.layouts.swizzled import swizzled_files
from weighbridge.formats.schemes.calibrated import calibrated_scale
from weighbridge.formats.targets.quantizing import Layout, design_quantized
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import QuantizeBand, Slot, codes_and_scales, group_amax
from weighbridge.writing.blueprint import Blueprint
from weighbridge.writing.engine import Stream, WeightFile
from weighbridge.writing.stored import StoredTensor, non_finite
from weighbridge_kernels import fp4
from weighbridge_kernels.dtypes import E4M3, F32, U8, Array, DType

_E8M0_NAN = 255


def _packed(
    weight: Tensor,
    codes_name: str,
    block: int,
    scale_dtype: DType,
    prepare: Callable[[Stream], QuantizeBand],
) -> list[StoredTensor]:
    module = module_of(weight.name)
    if weight.cols % block:
        raise RequestError(
            ErrorCode.UNALIGNED_SHAPE,
            f"{weight.name} has {weight.cols} columns, and this format needs a multiple of "
            f"{block}; add '*.{module.rpartition('.')[2]}' to `target.skip`, or use `fp8`",
        )
    codes = Slot(f"{module}.{codes_name}", U8, (weight.rows, weight.cols // 2))
    scales = Slot(f"{module}.weight_scale", scale_dtype, (weight.rows, weight.cols // block))
    return codes_and_scales(weight, codes, scales, prepare)


@storable
def _prepare_nvfp4(
    search: bool, weight: Tensor, group: Sequence[Tensor], stream: Stream
) -> QuantizeBand:
    global_scale = fp4.global_scale_for(group_amax(stream, group))
    return lambda band: fp4.quantize_nvfp4(weight.read(*band), global_scale, search)


class _Nvfp4(Layout):
    encoding = "nvfp4"
    block = (1, fp4.NVFP4_BLOCK)
    codes_name: str
    global_name: str
    input_name: str
    global_shape: tuple[int, ...]

    def __init__(self, target: Nvfp4Target) -> None:
        self.target = target
        self.name = target.layout
        self._prepare = partial(_prepare_nvfp4, target.scale_search)

    def global_value(self, amax: float) -> float:
        return fp4.global_scale_for(amax)

    def store(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        def write_global(stream: Stream) -> None:
            value = np.array(self.global_value(group_amax(stream, group)), F32)
            stream.then(lambda: value)

        prepare = partial(self._prepare, weight, group)
        name = f"{module_of(weight.name)}.{self.global_name}"
        return [
            *_packed(weight, self.codes_name, fp4.NVFP4_BLOCK, E4M3, prepare),
            StoredTensor(name, F32, self.global_shape, write_global),
            *([self._input_scale(weight, group)] if self.target.activations == "static" else []),
        ]

    def _input_scale(self, weight: Tensor, group: Sequence[Tensor]) -> StoredTensor:
        return calibrated_scale(
            f"{module_of(weight.name)}.{self.input_name}",
            F32,
            self.global_shape,
            [member.name for member in group],
            lambda peak: np.array(self.global_value(peak), F32),
        )

    def extra_files(self, groups: Sequence[Sequence[Tensor]]) -> list[WeightFile]:
        if not self.target.swizzled_scales:
            return []
        return swizzled_files(groups, self._prepare, self.target.max_shard_size)


class _CompressedTensorsNvfp4(_Nvfp4):
    codes_name, global_name, global_shape = "weight_packed", "weight_global_scale", (1,)
    input_name = "input_global_scale"

    def global_value(self, amax: float) -> float:
        """The reciprocal of ModelOpt's, in the order of operations of compressed-tensors."""
        global_scale = fp4.global_scale_for(amax)
        if amax == 0 or global_scale == fp4.SMALLEST_GLOBAL_SCALE:
            return 1 / global_scale
        return float(1 / np.float32(amax) * np.float32(fp4.NVFP4_MAX))

    def quantization_config(self, exclusions: Exclusions) -> Config:
        weights = {
            "num_bits": 4,
            "strategy": "tensor_group",
            "group_size": fp4.NVFP4_BLOCK,
            "scale_dtype": "torch.float8_e4m3fn",
        }
        inputs = weights | {"dynamic": "local"} if self.target.activations == "static" else None
        return compressed_tensors.quantization_config(
            "nvfp4-pack-quantized", weights, inputs, exclusions
        )


class _ModelOptNvfp4(_Nvfp4):
    codes_name, global_name, global_shape = "weight", "weight_scale_2", ()
    input_name = "input_scale"

    def quantization_config(self, exclusions: Exclusions) -> Config:
        weights = {"num_bits": 4, "group_size": fp4.NVFP4_BLOCK}
        algorithm = "NVFP4" if self.target.activations == "static" else "W4A16_NVFP4"
        return modelopt.quantization_config(algorithm, weights, exclusions)

    def documents(self, declared: Config) -> Documents:
        return modelopt.documents(declared)


class _Mxfp4(Layout):
    name = "compressed-tensors"
    encoding = "mxfp4"
    block = (1, fp4.MXFP4_BLOCK)

    def store(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        def quantize(band: Band) -> tuple[Array, Array]:
            codes, scales = fp4.quantize_mxfp4(weight.read(*band))
            if scales.max() == _E8M0_NAN:
                raise non_finite(weight)
            return codes, scales

        return _packed(weight, "weight_packed", fp4.MXFP4_BLOCK, U8, lambda stream: quantize)

    def quantization_config(self, exclusions: Exclusions) -> Config:
        weights = {
            "num_bits": 4,
            "strategy": "group",
            "group_size": fp4.MXFP4_BLOCK,
            "scale_dtype": "torch.uint8",
        }
        return compressed_tensors.quantization_config(
            "mxfp4-pack-quantized", weights, None, exclusions
        )


def design(source: Checkpoint, target: Nvfp4Target | Mxfp4Target) -> Blueprint:
    if isinstance(target, Mxfp4Target):
        return design_quantized(source, target, _Mxfp4())
    layout = _ModelOptNvfp4 if target.layout == "modelopt" else _CompressedTensorsNvfp4
    return design_quantized(source, target, layout(target))
