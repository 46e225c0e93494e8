"""Streams packed GGUF tensors into vLLM's model, whose layers are those of vLLM's GGUF plugin."""

from tests.conformance.in_vllm import engine_config  # isort: skip

import gguf
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_gguf_plugin.quantization import GGUFConfig

from tests.conformance import in_vllm
from tests.conformance.parameters import Held, held_by, judged, poison


def judge(output, stream):
    """`output.source` is the same GGUF, decoded.

    There is one rank, as the plugin gives each of several the first one's part of any GGUF.
    """
    return judged(
        output,
        lambda: _load(output.source, stream),
        lambda: in_vllm.load(output.source, 1, 0),
    )


def _load(folder, stream):
    config = engine_config(folder, 1, 0)
    plain = [name.removesuffix(".weight") for name, _ in stream if name.endswith(".weight")]
    config.quant_config = GGUFConfig(plain)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
        poison(model)
        model.load_weights(stream)
    decoded = {}
    for prefix, module in model.named_modules():
        for name, blocks in list(module.named_parameters(recurse=False)):
            if name.endswith("qweight"):
                values = _decoded(blocks, getattr(module, f"{name}_type"))
                decoded[f"{prefix}.{name.removesuffix('qweight')}weight"] = Held(
                    values, None, False
                )
    return held_by(model) | decoded


def _decoded(blocks, types):
    """The members of a fused layer may be of several types, and are then held apart."""
    members = sorted(
        getattr(blocks, "shard_id", ()),
        key=lambda id: "qkv".find(str(id)) if isinstance(id, str) else id,
    )
    parts = [
        (blocks.data_container[blocks.shard_id_map[id]], types.shard_weight_type[id])
        for id in members
    ] or [(blocks.data, types.weight_type)]
    return torch.cat(
        [
            torch.from_numpy(
                gguf.dequantize(data.view(torch.uint8).numpy(), gguf.GGMLQuantizationType(kind))
            )
            for data, kind in parts
        ]
    )
