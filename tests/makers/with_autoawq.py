"""Writes and decodes AWQ with AutoAWQ."""

# ruff: noqa: E402
import torch

from tests.makers import modules

modules.stand_in_for("awq.utils.calib_data", "awq.quantize.scale")
modules.skip_init("awq", "awq.models")

from awq.models._config import AwqConfig
from awq.modules.linear import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.module import exclude_layers_to_not_quantize
from awq.utils.packing_utils import dequantize_gemm


def write(source, out, *, group_size, modules_to_not_convert):
    config = AwqConfig(q_group_size=group_size, modules_to_not_convert=modules_to_not_convert)
    model = modules.read_model(source, torch.float16)
    linears = exclude_layers_to_not_quantize(modules.linear_layers(model), modules_to_not_convert)
    # The constructor would run a model on calibration data.
    quantizer = object.__new__(AwqQuantizer)
    quantizer.w_bit, quantizer.group_size, quantizer.zero_point = config.w_bit, group_size, True
    for name, linear in linears.items():
        linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
        layer = WQLinear_GEMM.from_linear(
            linear, config.w_bit, group_size, scales=scales.T, zeros=zeros.T
        )
        model.set_submodule(name, layer)
    settings = config.to_transformers_dict()
    modules.save(source, out, model.state_dict(), quantization_config=settings, dtype="float16")

    def decode(name):
        own = modules.stored(out, name)
        return dequantize_gemm(
            own["qweight"], own["qzeros"], own["scales"], config.w_bit, group_size
        ).T

    return modules.decoded(linears, decode)
