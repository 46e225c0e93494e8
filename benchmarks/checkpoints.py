"""The benchmarks' checkpoints, made or fetched once and kept."""

import json
import math
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from benchmarks.processes import WORK

_HIDDEN, _INTERMEDIATE, _KV, _VOCABULARY = 2048, 8192, 512, 32000
_LAYERS_PER_SHARD = 8
_LAYER = {
    "input_layernorm": (_HIDDEN,),
    "post_attention_layernorm": (_HIDDEN,),
    "self_attn.q_proj": (_HIDDEN, _HIDDEN),
    "self_attn.k_proj": (_KV, _HIDDEN),
    "self_attn.v_proj": (_KV, _HIDDEN),
    "self_attn.o_proj": (_HIDDEN, _HIDDEN),
    "mlp.gate_proj": (_INTERMEDIATE, _HIDDEN),
    "mlp.up_proj": (_INTERMEDIATE, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
}


def llama_checkpoint(layers: int = 23, with_tokenizer: bool = False) -> Path:
    """bfloat16, in shards of about 1 GB. 23 layers make 3.06 GB. The tokenizer is SmolLM2's."""
    folder = WORK / f"llama-{layers}{'-tokenizer' * with_tokenizer}"
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        vocabulary = _VOCABULARY
        if with_tokenizer:
            vocabulary = json.loads((smollm2() / "config.json").read_text())["vocab_size"]
            for name in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copyfile(smollm2() / name, folder / name)
        _write_weights(folder, layers, vocabulary)
        (folder / "config.json").write_text(json.dumps(_config(layers, vocabulary)))
    return folder


def one_matrix_checkpoint(gigabytes: float) -> Path:
    """A single linear layer's weight, whose rows repeat."""
    folder = WORK / f"matrix-{gigabytes:g}"
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        rows = torch.empty(1024, _INTERMEDIATE).normal_(0, 0.02).bfloat16()
        weight = rows.repeat(math.ceil(gigabytes * 1e9 / rows.nbytes), 1)
        save_file({"model.layers.0.mlp.down_proj.weight": weight}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(_config(1, _VOCABULARY)))
    return folder


def smollm2() -> Path:
    files = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def _write_weights(folder: Path, layers: int, vocabulary: int) -> None:
    shards: list[dict[str, tuple[int, ...]]] = [{} for _ in range(-(-layers // _LAYERS_PER_SHARD))]
    for layer in range(layers):
        shapes = {f"model.layers.{layer}.{name}": shape for name, shape in _LAYER.items()}
        shards[layer // _LAYERS_PER_SHARD] |= shapes
    table = (vocabulary, _HIDDEN)
    shards[-1] |= {"model.embed_tokens": table, "model.norm": (_HIDDEN,), "lm_head": table}
    torch.manual_seed(0)
    homes = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {
            f"{name}.weight": torch.empty(shape).normal_(len(shape) == 1, 0.02).bfloat16()
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _config(layers: int, vocabulary: int) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": _HIDDEN,
        "intermediate_size": _INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": vocabulary,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }
