import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from tests.formats.layouts.amx.saved import WHOLE_BLOCKS, edit, edit_config, pack, save_model
from tests.models import write_llama
from weighbridge.formats.layouts.amx import packing
from weighbridge_kernels import amx

RANK_1 = "model-rank-1-part-0.safetensors"
LAYER = "model.layers.0"


def refusal(source, tmp_path, target="amx", **options):
    with pytest.raises(weighbridge.WeighbridgeError) as raised:
        weighbridge.convert(source, {"format": target, **options}, tmp_path / "refused")
    assert not (tmp_path / "refused/config.json").exists()
    return f"{raised.value.code}: {raised.value.message}"


@pytest.mark.parametrize(
    ("family", "settings", "options", "text"),
    [
        ("llama", {}, {"tp": 4}, "2 key-value heads; those that do are 1, 2"),
        ("llama", WHOLE_BLOCKS | {"head_dim": 64}, {"tp": 2, "quantize": "fp8"}, "that do are 1"),
        ("llama", {}, {"quantize": "fp8"}, "whole FP8 blocks"),
        ("llama", {"hidden_size": 48}, {"quantize": "int8"}, "run only packed"),
        ("qwen3_moe", {"hidden_size": 48}, {}, "half packed"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {}, "no dense layers"),
        ("qwen3_moe", {}, {"quantize": "int8", "skip": ["*.experts"]}, "do not skip experts"),
        ("llama", {"mlp_bias": True}, {}, "has no model.layers.0.mlp.down_proj.bias"),
        ("llama", {}, {"quantize": "int8", "skip": ["*.k_proj"]}, "skip all of that or none"),
        ("llama", {}, {"quantize": "int8", "skip": ["model"]}, "nothing_to_quantize"),
        ("gemma", {}, {}, "use the layout `tensors`"),
    ],
)
def test_what_sglang_cannot_run_is_refused(tmp_path, family, settings, options, text):
    assert text in refusal(save_model(tmp_path / "in", family, **settings), tmp_path, **options)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"model_type": "deepseek_v3", "kv_lora_rank": 32}, "(MLA); use the layout `tensors`"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a LlamaForCausalLM"),
        ({"vocab_size": 300}, "wrong_shape: config.json calls for model.embed_tokens.weight"),
        ({"num_hidden_layers": 3}, "missing_tensor"),
        ({"num_hidden_layers": 10**7}, "too few tensors"),
        ({"num_attention_heads": "4"}, "`num_attention_heads`"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, settings, text):
    source = write_llama(tmp_path / "in")
    edit_config(source, **settings)
    assert text in refusal(source, tmp_path)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_nan_is_refused_under_its_own_name(tmp_path, quantize):
    source, name = write_llama(tmp_path / "in"), f"{LAYER}.self_attn.k_proj.weight"
    edit(source / "model.safetensors", lambda tensors: tensors[name][3].fill_(torch.nan))
    assert f"non_finite_weight: {name}" in refusal(source, tmp_path, quantize=quantize)


@pytest.mark.parametrize("layout", ["sglang", "tensors"])
def test_nothing_is_packed_twice(tmp_path, layout):
    pack(write_llama(tmp_path / "in"), tmp_path / "out", layout=layout)
    for source in (tmp_path / "out", next((tmp_path / "out").glob("*.safetensors"))):
        assert "already_packed" in refusal(source, tmp_path)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    pack(save_model(folder / "in", "qwen2"), folder / "out", tp=2, quantize="int8")
    return folder / "out"


def flip(name, index):
    def change(tensors):
        tensors[name].view(torch.uint8).view(-1)[index] ^= 1

    return lambda folder: edit(folder / RANK_1, change)


def strip_metadata(folder):
    save_file({n: t.clone() for n, t in load_file(folder / RANK_1).items()}, folder / RANK_1)


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda folder: (folder / RANK_1).unlink(), f"missing_shard: {RANK_1}"),
        (lambda f: shutil.copy(f / RANK_1.replace("1", "0"), f / RANK_1), "renamed"),
        (strip_metadata, "does not say whether"),
        (lambda folder: edit_config(folder, quantization_config=None), "should be bfloat16"),
        (lambda folder: edit_config(folder, num_hidden_layers=1), "not what config.json calls"),
        (flip(f"{LAYER}.mlp.down_proj.weight", -1), "compensation"),
        (flip(f"{LAYER}.input_layernorm.weight", 0), "copies differ"),
        (flip(f"{LAYER}.self_attn.qkv_proj.bias", 0), "no bfloat16"),
        (flip("model.embed_tokens.weight", -1), "padding is not zeros"),
    ],
)
def test_damaged_ranks_are_refused(tmp_path, intact, damage, text):
    damage(shutil.copytree(intact, tmp_path / "ranks"))
    assert text in refusal(tmp_path / "ranks", tmp_path, "torch")


@pytest.mark.parametrize(
    ("quantize", "code"), [("none", "not_equal"), ("int8", "inconsistent_checkpoint")]
)
def test_a_faulty_packer_is_caught_before_publishing(tmp_path, monkeypatch, quantize, code):
    real = amx.pack
    monkeypatch.setattr(amx, "pack", lambda weight: real(weight)[:, ::-1])
    with pytest.raises(weighbridge.RejectedError) as raised:
        pack(write_llama(tmp_path / "in"), tmp_path / "out", quantize=quantize)
    assert code in {finding.code for finding in raised.value.report.findings}


def test_kept_codes_must_be_equal_and_not_merely_close(tmp_path, monkeypatch):
    source = save_model(tmp_path / "in", "llama", **WHOLE_BLOCKS, num_hidden_layers=1)
    weighbridge.convert(source, {"format": "fp8", "layout": "deepseek"}, tmp_path / "fp8")
    real = packing.KeptScales.read
    monkeypatch.setattr(packing.KeptScales, "read", lambda *arguments: real(*arguments) * 1.0001)
    with pytest.raises(weighbridge.RejectedError, match="should hold the reference's values"):
        pack(tmp_path / "fp8", tmp_path / "out")
