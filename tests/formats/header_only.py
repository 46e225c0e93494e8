"""A checkpoint of real size that takes no room: sparse files with true headers."""

import json
import math

from weighbridge.formats.containers.safetensors.header import header_bytes
from weighbridge_kernels.dtypes import BF16, E4M3, F32

DECLARED = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def write_deepseek_v3(folder, layers, shards):
    """DeepSeek-V3's tensors, in files whose data is a hole."""
    mlp = {"gate_proj": (2048, 7168), "up_proj": (2048, 7168), "down_proj": (7168, 2048)}
    experts = ["shared_experts", *(f"experts.{number}" for number in range(256))]
    linear = {f"mlp.{expert}.{name}": shape for expert in experts for name, shape in mlp.items()}
    linear |= {
        "self_attn.q_a_proj": (1536, 7168),
        "self_attn.q_b_proj": (24576, 1536),
        "self_attn.kv_a_proj_with_mqa": (576, 7168),
        "self_attn.kv_b_proj": (32768, 512),
        "self_attn.o_proj": (7168, 16384),
    }
    tensors = [
        (f"{name}.weight", BF16, (129280, 7168)) for name in ("model.embed_tokens", "lm_head")
    ]
    for layer in range(layers):
        tensors.append((f"model.layers.{layer}.mlp.gate.weight", BF16, (256, 7168)))
        for name, shape in linear.items():
            weight, grid = f"model.layers.{layer}.{name}.weight", [-(-n // 128) for n in shape]
            tensors += [(weight, E4M3, shape), (f"{weight}_scale_inv", F32, grid)]
    folder.mkdir()
    homes, step = {}, -(-len(tensors) // shards)
    for shard in range(shards):
        name, own = (
            f"model-{shard + 1:05}-of-{shards:06}.safetensors",
            tensors[shard * step :][:step],
        )
        with (folder / name).open("wb") as file:
            size = file.write(header_bytes(own, {}))
            file.truncate(size + sum(math.prod(shape) * dtype.itemsize for _, dtype, shape in own))
        homes |= {tensor: name for tensor, _, _ in own}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = {
        "model_type": "deepseek_v3",
        "num_attention_heads": 128,
        "quantization_config": DECLARED,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return len(tensors)
