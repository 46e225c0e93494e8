"""Writes and decodes NF4 and FP4 with bitsandbytes."""

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit
from bitsandbytes.nn import Linear4bit, Params4bit
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

from tests.makers import modules


def write(source, out, *, nested, quant_type, quant_storage, blocksize):
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quant_type,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=quant_storage,
    )
    options = {
        "quant_type": quant_type,
        "compress_statistics": nested,
        "quant_storage": config.bnb_4bit_quant_storage,
    }
    model = modules.read_model(source)
    linears = modules.linear_layers(model)
    for name, linear in linears.items():
        layer = Linear4bit(linear.in_features, linear.out_features, bias=False, **options)
        layer.weight = Params4bit(linear.weight.data, blocksize=blocksize, **options).to("cpu")
        layer.bias = linear.bias
        model.set_submodule(name, layer)
    modules.save(source, out, model.state_dict(), quantization_config=config.to_dict())
    tensors = load_file(out / "model.safetensors")

    def decode(name):
        own = {key: t for key, t in tensors.items() if key.startswith(f"{name}.weight.")}
        state = QuantState.from_dict(own, "cpu")
        state.dtype = torch.float32
        return dequantize_4bit(tensors[f"{name}.weight"], state)

    return modules.decoded(linears, decode)
