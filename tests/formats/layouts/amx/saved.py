"""Tiny models as transformers saves them, and what the tests do with converted folders."""

import json

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weighbridge
from weighbridge.torch.arrays import to_numpy, to_torch
from weighbridge_kernels.reference import amx

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 100,
    "pad_token_id": None,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
WHOLE_BLOCKS = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 200}


def save_model(folder, family, dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    settings = SIZES | (MOE if family == "qwen3_moe" else {}) | settings
    settings = {key: value for key, value in settings.items() if value != "unset"}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.05)
    model.to(dtype).save_pretrained(folder)
    return folder


def tensors_in(folder, pattern="*"):
    paths = folder.glob(f"{pattern}.safetensors")
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


def edit(path, change):
    """Rewrites a weight file after `change(tensors)`, with its metadata."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata)


def edit_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | settings))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def layout_of(folder):
    return json.loads((folder / "weighbridge-manifest.json").read_text())["layout"]


def packed(weight):
    return to_torch(amx.pack(to_numpy(weight)))


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert to_numpy(found[name]).tobytes() == to_numpy(tensor).tobytes(), name


def pack(source, folder, **options):
    report = weighbridge.convert(source, {"format": "amx", **options}, folder).report
    expected = {"no_runtime", "vllm_misreads"} if options.get("layout") == "tensors" else set()
    assert {each.code for each in report.findings if each.severity != "info"} <= expected
    return report


def restored(folder, **options):
    back = folder.with_name(f"{folder.name}-back")
    weighbridge.convert(folder, {"format": "torch", **options}, back)
    return tensors_in(back)
