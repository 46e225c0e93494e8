"""The benchmarks' checkpoints, made or fetched once and kept."""

import json
import math
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from benchmarks.processes import WORK

_HIDDEN, _INTERMEDIATE, _VOCABULARY = 2048, 8192, 32000
_WIDE = {"hidden_size": 4096, "intermediate_size": 14336}
_LAYERS_PER_SHARD = 8


def llama_checkpoint(layers: int = 23, with_tokenizer: bool = False, is_wide: bool = False) -> Path:
    """bfloat16, in shards of about 1 GB. 23 layers make 3.06 GB. The tokenizer is SmolLM2's.

    A wide one has the blocks of an 8B model.
    """
    folder = WORK / f"llama-{layers}{'-tokenizer' * with_tokenizer}{'-wide' * is_wide}"
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        vocabulary = _VOCABULARY
        if with_tokenizer:
            vocabulary = json.loads((smollm2() / "config.json").read_text())["vocab_size"]
            for name in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copyfile(smollm2() / name, folder / name)
        config = _config(layers, vocabulary) | (_WIDE if is_wide else {})
        _write_weights(folder, config)
        (folder / "config.json").write_text(json.dumps(config))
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
        # As a Llama, it would be rejected for its missing tensors.
        (folder / "config.json").write_text(json.dumps({"model_type": "one_matrix"}))
    return folder


def smollm2() -> Path:
    files = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def _write_weights(folder: Path, config: dict) -> None:
    layers, vocabulary = config["num_hidden_layers"], config["vocab_size"]
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    of_layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden // 4, hidden),
        "self_attn.v_proj": (hidden // 4, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    shards: list[dict[str, tuple[int, ...]]] = [{} for _ in range(-(-layers // _LAYERS_PER_SHARD))]
    for layer in range(layers):
        shapes = {f"model.layers.{layer}.{name}": shape for name, shape in of_layer.items()}
        shards[layer // _LAYERS_PER_SHARD] |= shapes
    table = (vocabulary, hidden)
    shards[-1] |= {"model.embed_tokens": table, "model.norm": (hidden,), "lm_head": table}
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
