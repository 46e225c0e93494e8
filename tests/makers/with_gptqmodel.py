"""Writes and decodes GPTQ v1 and v2 with GPTQModel."""

# ruff: noqa: E402
import re
import sys

import torch

from tests.makers import modules

# These and pcre would be built from source, which takes longer than all else here.
modules.stand_in_for("logbar", "logbar.progress", "device_smi", "tokenicer")
sys.modules["pcre"] = re
# These compile and choose kernels.
modules.stand_in_for("gptqmodel.utils.cpp", "gptqmodel.utils.importer")
modules.skip_init("gptqmodel", "gptqmodel.models")
vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)

from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import GPTQConfig, Quantizer
from gptqmodel.utils import model as conversions
from gptqmodel.version import __version__


def write(source, out, *, version, pack_dtype, **options):
    torch.manual_seed(0)
    config = GPTQConfig(
        **options,
        format={1: "gptq", 2: "gptq_v2"}[version],
        pack_dtype=getattr(torch, pack_dtype),
        offload_to_disk=False,
    )
    config.meta_set_versionable("quantizer", [f"gptqmodel:{__version__}"])
    model = modules.read_model(source)
    linears = modules.linear_layers(model, config.lm_head)
    names = [name for name in linears if config.dynamic_get(name) is not False]
    for name in names:
        own = {
            key: config.dynamic_get(name, key, getattr(config, key))
            for key in ("bits", "group_size", "sym", "desc_act")
        }
        linear = linears[name]
        quantizer = Quantizer(GPTQConfig(**own, offload_to_disk=False))
        quantizer.configure(perchannel=True)
        g_idx = modules.column_groups(linear.in_features, own["group_size"], own["desc_act"])
        linear.weight.data, scales, zeros = modules.round_groups(quantizer, linear.weight, g_idx)
        layer = TorchLinear(
            **own,
            in_features=linear.in_features,
            out_features=linear.out_features,
            bias=linear.bias is not None,
            pack_dtype=config.pack_dtype,
        )
        layer.pack_original(linear, scales, zeros, g_idx)
        if version == 1:
            conversions.convert_gptq_v2_to_v1_format_module(layer, config)
        model.set_submodule(name, layer)
    modules.save(source, out, model.state_dict(), quantization_config=config.to_dict())
    config.save_pretrained(out)

    def decode(name):
        layer = model.get_submodule(name)
        layer.load_state_dict(modules.stored(out, name), assign=True)
        if version == 1:
            conversions.convert_gptq_v1_to_v2_format_module(layer, layer.bits, layer.pack_dtype)
        return layer.dequantize_weight().T

    return modules.decoded(names, decode)
