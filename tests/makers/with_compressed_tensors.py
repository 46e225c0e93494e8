"""Writes and decodes integer formats with whichever release of compressed-tensors is found."""

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
)
from compressed_tensors.quantization.utils import calculate_qparams

from tests.makers import modules

_INPUTS = {
    None: None,
    "dynamic": {"num_bits": 8, "strategy": "token", "dynamic": True},
    "static": {"num_bits": 8, "strategy": "tensor"},
    "static-asymmetric": {"num_bits": 8, "strategy": "tensor", "symmetric": False},
}


@torch.no_grad()
def write(source, out, *, bits, symmetric, strategy, group_size, format, activations, g_idx):
    torch.manual_seed(0)
    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": strategy}
    if strategy == "group":
        weights |= {"group_size": group_size, "actorder": "group" if g_idx else None}
    scheme = QuantizationScheme(
        targets=["Linear"], weights=weights, input_activations=_INPUTS[activations]
    )
    model = modules.read_model(source)
    linears = modules.linear_layers(model)
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for linear in linears.values():
        _choose_scales(linear, scheme, g_idx)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    is_in_place = hasattr(compressor, "compress_model")
    if is_in_place:
        compressor.compress_model(model)
    modules.save(source, out, model.state_dict() if is_in_place else compressor.compress(model))
    compressor.update_config(out)
    decoder = BaseCompressor.load_from_registry(format)

    def decode(name):
        if is_in_place:
            return decoder.decompress(modules.stored(out, name), scheme)["weight"]
        return decoder.decompress_weight(modules.stored(out, name), scheme.weights)

    return modules.decoded(linears, decode)


def _choose_scales(linear, scheme, g_idx):
    weight = linear.weight
    if g_idx:
        groups = modules.column_groups(linear.in_features, scheme.weights.group_size, shuffled=True)
        linear.weight_g_idx.copy_(groups)
        weight = weight[:, groups.argsort()]
    _set_range(linear, "weight", weight, scheme.weights)
    if hasattr(linear, "input_scale"):
        _set_range(
            linear, "input", torch.tensor([-6.0, 8.0]) + torch.rand(2), scheme.input_activations
        )


def _set_range(linear, prefix, values, arguments):
    scale, zero = getattr(linear, f"{prefix}_scale"), getattr(linear, f"{prefix}_zero_point")
    found = calculate_qparams(*values.reshape(*scale.shape, -1).aminmax(dim=-1), arguments)
    scale.copy_(found[0])
    zero.copy_(found[1])
