"""Builds SGLang's own model on a CPU, and has SGLang's own loader fill it. No kernel runs."""

import logging
import warnings

from tests.conformance.stand_ins import group, pretend_installed

warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)
pretend_installed("vllm", "sgl_kernel")

import sglang
import torch
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import quantization
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.model_loader.loader import DefaultModelLoader, resolve_model_shared_experts
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.server_args import ServerArgs

from tests.conformance.parameters import held_by, poison, server_judge

# SGLang picks a layer's scheme by the GPU's generation. This one takes every format.
torch.cuda.get_device_capability = lambda device=None: (10, 0)
# It offers gpt-oss's layout only once it has seen a GPU.
quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config


def describe():
    return sglang.__version__, sorted(ModelRegistry.get_supported_archs())


def start(folder, size, rank, **options):
    """Sets up one rank of a server, and returns its model's config."""
    runtime_context.reset_context()
    arguments = ServerArgs(
        model_path=str(folder),
        device="cpu",
        tp_size=size,
        attention_backend="fa3",
        disable_radix_cache=True,
        **options,
    )
    ranks = runtime_context.SpawnRanks(world_rank=rank)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    names = [name for name in runtime_context._parallel_fields() if name.endswith("_group")]
    runtime_context.get_parallel().override_permanently(
        **{name: group(size, rank) if "tp_" in name else group(1, 0) for name in names}
    )
    initialize_moe_config()
    initialize_dp_attention(arguments)
    return ModelConfig.from_server_args(arguments)


def load(folder, size, rank, **options):
    config, loader = start(folder, size, rank, **options), DefaultModelLoader(LoadConfig())
    shared = resolve_model_shared_experts(config, loader.load_config)
    with (
        runtime_context.get_model().override(shared_experts=shared),
        runtime_context.override_platform(is_blackwell=True),
        set_default_torch_dtype(config.dtype),
    ):
        model = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
        poison(model)
        loader.load_weights_only(model, loader._get_all_weights(config, model), torch.device("cpu"))
    _put_gates_first(model)
    return held_by(model)


def _put_gates_first(model):
    """Some of SGLang's kernels want each expert's rows the other way round."""
    for module in model.modules():
        if getattr(getattr(module, "quant_method", None), "load_up_proj_weight_first", False):
            for name, stack in module.named_parameters():
                if name.startswith("w13_weight") and stack.ndim == 3:
                    stack.data = torch.cat(stack.data.chunk(2, 1)[::-1], 1)


judge = server_judge(load)
