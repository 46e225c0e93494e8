"""Writes and decodes GPTQ v1 with AutoGPTQ."""

# ruff: noqa: E402
import torch
import transformers.modeling_utils
import transformers.utils.hub

from tests.makers import modules

modules.stand_in_for("datasets")
modules.skip_init("auto_gptq", "auto_gptq.modeling", "auto_gptq.utils")
# AutoGPTQ imports these for loading and uploading, and transformers has since dropped them.
vars(transformers.modeling_utils).setdefault("no_init_weights", None)
for name in ("CommitOperationAdd", "create_commit", "create_repo"):
    vars(transformers.utils.hub).setdefault(name, None)

from auto_gptq.modeling._base import BaseQuantizeConfig
from auto_gptq.modeling._utils import pack_model
from auto_gptq.quantization import Quantizer


def write(source, out, *, bits, group_size, sym, desc_act):
    torch.manual_seed(0)
    config = BaseQuantizeConfig(bits=bits, group_size=group_size, sym=sym, desc_act=desc_act)
    model = modules.read_model(source, torch.float16)
    rounded = {}
    for name, linear in modules.linear_layers(model).items():
        quantizer = Quantizer()
        quantizer.configure(bits, perchannel=True, sym=sym)
        g_idx = modules.column_groups(linear.in_features, group_size, desc_act)
        linear.weight.data, scales, zeros = modules.round_groups(quantizer, linear.weight, g_idx)
        rounded[name] = quantizer, scales, zeros, g_idx
    pack_model(model, rounded, bits, group_size, use_cuda_fp16=False, desc_act=desc_act)
    modules.save(
        source, out, model.state_dict(), quantization_config=config.to_dict(), dtype="float16"
    )
    config.save_pretrained(out)

    def decode(name):
        layer = model.get_submodule(name)
        layer.load_state_dict(modules.stored(out, name), assign=True)
        layer.bias = None
        # AutoGPTQ decodes only inside `forward`.
        return layer(torch.eye(layer.infeatures)).T

    return modules.decoded(rounded, decode)
