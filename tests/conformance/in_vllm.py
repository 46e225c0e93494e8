"""Builds vLLM's own model on a CPU, and has vLLM's own loader fill it. No kernel runs."""

import os
import warnings
from unittest.mock import Mock

from tests.conformance.stand_ins import group, pretend_installed

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="CRITICAL", VLLM_PLUGINS="")
warnings.simplefilter("ignore")
pretend_installed("flashinfer", "cutlass", "cuda", "quack")

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_wNa16,
)
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    check_moe_marlin_supports_config,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

from tests.conformance.parameters import held_by, poison, server_judge

registry._run_in_subprocess = lambda function: function()
# The CPU's platform would turn away what only a GPU runs, and ask for a compiler.
type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
type(current_platform).supported_quantization = []
torch.ops._C.gelu_quick = None
# On a GPU this would be Marlin, which pads whatever shape it is given.
compressed_tensors_wNa16.choose_mp_linear_kernel = lambda config: Mock(__name__="Marlin")
compressed_tensors_moe_wna16.select_wna16_moe_backend = lambda config, quant_config, **others: (
    compressed_tensors_moe_wna16.WNA16MoEBackend(
        "MARLIN"
        if check_moe_marlin_supports_config(config, quant_config.group_size or -1, True)
        else "TRITON"
    ),
    None,
)
# Attention has no weights of its own, so the CPU's may stand for the sparse kind.
CPUMLAImpl.is_sparse = True
_attention_for = type(current_platform).get_attn_backend_cls
type(current_platform).get_attn_backend_cls = classmethod(
    lambda cls, selected, attn_selector_config, **options: _attention_for(
        selected, attn_selector_config._replace(use_sparse=False, kv_cache_dtype="auto"), **options
    )
)


def describe():
    return vllm.__version__, sorted(registry.ModelRegistry.get_supported_archs())


def engine_config(folder, size, rank, **options):
    for name in ("WORLD", "TP", "EP", "ETP"):
        setattr(parallel_state, f"_{name}", group(size, rank))
    for name in ("PP", "DP", "DCP", "PCP"):
        setattr(parallel_state, f"_{name}", group(1, 0))
    return EngineArgs(
        model=str(folder),
        tensor_parallel_size=size,
        distributed_executor_backend="mp",
        max_model_len=64,
        enforce_eager=True,
        enable_prefix_caching=False,
        use_tqdm_on_load=False,
        **options,
    ).create_engine_config()


def load(folder, size, rank, **options):
    """Of a model with a draft layer, that layer's own model is loaded too."""
    if "+draft" in folder.name:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    config = engine_config(folder, size, rank, **options)
    held = _loaded(config, config.model_config)
    if drafting := config.speculative_config:
        of_draft = _loaded(config, drafting.draft_model_config)
        held |= {f"draft.{name}": value for name, value in of_draft.items()}
    return held


def _loaded(config, model_config):
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        with skip_checkpoint_backend_selection():
            model = initialize_model(config, model_config=model_config)
        poison(model)
        get_model_loader(config.load_config).load_weights(model, model_config)
    return held_by(model)


judge = server_judge(load)


def decode_mxfp8(codes, scales):
    from vllm.model_executor.layers.quantization.utils.mxfp8_utils import dequant_mxfp8_to_bf16

    codes = torch.from_numpy(codes).view(torch.float8_e4m3fn)
    return dequant_mxfp8_to_bf16(codes, torch.from_numpy(scales)).float().numpy()


def encode_with_tekken(file, texts):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenizer = Tekkenizer.from_file(file)
    return [tokenizer.encode(text, bos=True, eos=False) for text in texts]
