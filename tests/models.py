"""Tiny checkpoints, written with the `safetensors` package and without torch."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import TensorSpec, serialize_file

HIDDEN, INTERMEDIATE, LAYERS, VOCABULARY = 64, 128, 2, 256
ABOUT_THE_JOB = ("weighbridge-", "README.md")
"""The report, the manifest and the card start so. They differ between jobs of equal weights."""


def save_tensors(path, tensors):
    arrays = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    specs = {
        name: TensorSpec(
            dtype=array.dtype.name,
            shape=array.shape,
            data_ptr=array.ctypes.data,
            data_len=array.nbytes,
        )
        for name, array in arrays.items()
    }
    serialize_file(specs, str(path), metadata={"format": "pt"})


def llama_config(tied=False):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 256,
        "tie_word_embeddings": tied,
    }


def llama_tensors(tied=False, dtype=ml_dtypes.bfloat16, seed=0, layers=LAYERS):
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    if not tied:
        shapes["lm_head"] = (VOCABULARY, HIDDEN)
    layer = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (HIDDEN // 2, HIDDEN),
        "self_attn.v_proj": (HIDDEN // 2, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    }
    for index in range(layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.08, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def write_checkpoint(folder, tensors, config, shards=1):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_tensors(folder / "model.safetensors", tensors)
        return folder
    # Dealt out in turn, so that every fused group is split over shards.
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    homes = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        save_tensors(folder / file, {n: t for n, t in tensors.items() if homes[n] == file})
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": homes})
    )
    return folder


def write_tokenizer(folder):
    """One token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_llama(folder, *, tied=False, shards=1, tokenizer=False):
    folder = write_checkpoint(folder, llama_tensors(tied), llama_config(tied), shards)
    if tokenizer:
        write_tokenizer(folder)
    return folder
