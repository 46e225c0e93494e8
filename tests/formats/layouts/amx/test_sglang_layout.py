import pytest
import torch
import transformers
from torch.nn.functional import pad

import weighbridge
from tests.formats.layouts.amx.saved import (
    WHOLE_BLOCKS,
    assert_same_tensors,
    config_of,
    edit,
    layout_of,
    pack,
    packed,
    restored,
    save_model,
    tensors_in,
)
from tests.models import write_llama
from tests.shared import shared_path
from weighbridge.torch import amx_ops

LAYER = "model.layers.1"


@pytest.mark.parametrize("name", ["sglang-llama-tied", "sglang-qwen2"])
def test_the_state_is_that_of_sglangs_own_load(tmp_path, name):
    case = shared_path(f"fixtures/golden/{name}")
    pack(case / "input", tmp_path / "out")
    found = tensors_in(tmp_path / "out", "model-rank-0-part-0")
    assert_same_tensors(found, tensors_in(case / "expected"))
    assert config_of(tmp_path / "out") == config_of(case / "expected")


@pytest.mark.parametrize(
    ("family", "tp", "settings"),
    [
        ("llama", 2, {"attention_bias": True, "tie_word_embeddings": True}),
        ("llama", 1, {"hidden_size": 48, "attention_bias": True}),
        ("mistral", 2, {"dtype": torch.float16}),
        ("qwen2", 3, {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}),
        ("qwen3", 2, {"head_dim": 24}),
        ("qwen3_moe", 2, {"tie_word_embeddings": True}),
        ("qwen3_moe", 1, {"num_experts": 16}),
        ("qwen3_moe", 2, {"num_experts": 20}),
    ],
)
def test_every_family_converts_back_bit_for_bit(tmp_path, family, tp, settings):
    source = save_model(tmp_path / "in", family, **settings)
    report = pack(source, tmp_path / "out", tp=tp, max_shard_size="40KB")
    assert all(tensor.exact for tensor in report.tensors)
    assert (tmp_path / f"out/model-rank-{tp - 1}-part-1.safetensors").exists()
    assert_same_tensors(restored(tmp_path / "out"), tensors_in(source))
    assert config_of(tmp_path / "out-back") == config_of(source)


def test_a_rank_holds_its_share_padded_then_fused_then_packed(tmp_path):
    source = save_model(tmp_path / "in", "qwen3_moe", attention_bias=True)
    pack(source, tmp_path / "out", tp=2)
    weights, rank = tensors_in(source), tensors_in(tmp_path / "out", "model-rank-1-*")

    def share(name, dim=0, padding=(0, 0)):
        return pad(weights[name], padding).chunk(2, dim)[1]

    def experts(part, dim, padding):
        names = [f"{LAYER}.mlp.experts.{n}.{part}_proj.weight" for n in range(4)]
        return torch.stack([share(name, dim, padding) for name in names])

    attention = f"{LAYER}.self_attn"
    qkv, bias = ([share(f"{attention}.{x}_proj.{p}") for x in "qkv"] for p in ("weight", "bias"))
    gate_up = [experts(part, 0, (0, 0, 0, 24)) for part in ("gate", "up")]
    expected = {
        f"{attention}.qkv_proj.weight": packed(torch.cat(qkv)),
        f"{attention}.qkv_proj.bias": torch.cat(bias).float(),
        f"{attention}.o_proj.weight": packed(share(f"{attention}.o_proj.weight", 1)),
        f"{attention}.o_proj.bias": weights[f"{attention}.o_proj.bias"].float(),
        f"{LAYER}.mlp.gate.weight": weights[f"{LAYER}.mlp.gate.weight"].float().T,
        f"{LAYER}.mlp.experts.w13_weight": packed(torch.cat(gate_up, 1)),
        f"{LAYER}.mlp.experts.w2_weight": packed(experts("down", 1, (0, 24))),
        "model.embed_tokens.weight": share("model.embed_tokens.weight", 0, (0, 0, 0, 28)),
        "lm_head.weight": packed(share("lm_head.weight", 0, (0, 0, 0, 28))),
    }
    assert_same_tensors({name: rank[name] for name in expected}, expected)


def stack_experts(tensors, end=""):
    for module in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{n}.{part}_proj.weight{end}") for n in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{module}.gate_up_proj{end}"] = torch.cat([gate, up], 1)
        tensors[f"{module}.down_proj{end}"] = down


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", stack_experts),
        ("llama", lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})),
        ("llama", lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")})),
    ],
)
def test_other_ways_to_save_a_model_give_the_same_ranks(tmp_path, family, change):
    source = save_model(tmp_path / "in", family, tie_word_embeddings=True)
    pack(source, tmp_path / "usual")
    edit(source / "model.safetensors", change)
    pack(source, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "usual"))
    assert_same_tensors(restored(tmp_path / "out"), tensors_in(source))


def test_float32_is_cast_and_the_config_and_report_say_so(tmp_path):
    source = save_model(tmp_path / "in", "qwen2", torch.float32)
    report = pack(source, tmp_path / "out")
    assert "cast_to_bfloat16" in {finding.code for finding in report.findings}
    assert config_of(tmp_path / "out")["dtype"] == "bfloat16"
    expected = {name: tensor.bfloat16() for name, tensor in tensors_in(source).items()}
    assert_same_tensors(restored(tmp_path / "out"), expected)


def test_int8_experts_have_codes_compensation_and_scales(tmp_path):
    source = save_model(tmp_path / "in", "qwen3_moe")
    report = pack(source, tmp_path / "out", tp=2, quantize="int8", skip=["*.0.self_attn"])
    assert min(tensor.sqnr_db or 99 for tensor in report.tensors) > 40
    rank = tensors_in(tmp_path / "out", "model-rank-0-*")
    codes, scales = (rank[f"{LAYER}.mlp.experts.w13_weight{end}"] for end in ("", "_scale"))
    assert (codes.dtype, codes.shape, scales.shape) == (torch.int8, (4, 64, 68), (4, 64, 1))
    up = tensors_in(source)[f"{LAYER}.mlp.experts.3.up_proj.weight"][:32].float()
    assert torch.equal(scales[3, 32:], up.abs().amax(1, keepdim=True) / 127)
    assert torch.equal(amx_ops.amx_unpack(codes)[3, 32:].float(), (up / scales[3, 32:]).round())
    declared = config_of(tmp_path / "out")["quantization_config"]
    assert declared["quant_method"] == "w8a8_int8"
    assert "model.layers.0.self_attn.qkv_proj" in declared["ignore"]
    assert rank["model.layers.0.self_attn.qkv_proj.weight"].dtype == torch.bfloat16
    assert layout_of(tmp_path / "out")["launch_command"].endswith("--quantization w8a8_int8")


@pytest.mark.parametrize(("family", "has_kv_scales"), [("llama", True), ("qwen3_moe", False)])
def test_block_fp8_keeps_its_codes_and_equals_fp8_made_on_the_way(tmp_path, family, has_kv_scales):
    source = save_model(tmp_path / "in", family, **WHOLE_BLOCKS, moe_intermediate_size=200)
    weighbridge.convert(source, {"format": "fp8", "layout": "deepseek"}, tmp_path / "fp8")
    report = pack(tmp_path / "fp8", tmp_path / "kept", tp=2)
    assert all(tensor.exact for tensor in report.tensors)
    pack(source, tmp_path / "made", tp=2, quantize="fp8")
    kept, made = (tensors_in(tmp_path / name, "model-rank-1-*") for name in ("kept", "made"))
    assert_same_tensors(kept, made)
    blocks, name = tensors_in(tmp_path / "fp8"), f"{LAYER}.self_attn.o_proj.weight"
    assert_same_tensors({name: kept[name]}, {name: packed(blocks[name][:, 256:])})
    assert torch.equal(kept[f"{name}_scale_inv"], blocks[f"{name}_scale_inv"][:, 2:])
    assert (f"{LAYER}.self_attn.attn.k_scale" in kept) == has_kv_scales
    assert config_of(tmp_path / "kept")["quantization_config"]["weight_block_size"] == [128, 128]
    assert_same_tensors(restored(tmp_path / "kept"), restored(tmp_path / "fp8"))


@pytest.mark.parametrize("layout", ["sglang", "tensors"])
def test_stacked_fp8_experts_keep_their_codes(tmp_path, layout):
    source = save_model(tmp_path / "in", "qwen3_moe", **WHOLE_BLOCKS, moe_intermediate_size=128)
    weighbridge.convert(source, {"format": "fp8", "layout": "deepseek"}, tmp_path / "fp8")

    def stack_with_scales(tensors):
        stack_experts(tensors)
        stack_experts(tensors, "_scale_inv")

    edit(tmp_path / "fp8/model.safetensors", stack_with_scales)
    (tmp_path / "fp8/model.safetensors.index.json").unlink()
    report = pack(tmp_path / "fp8", tmp_path / "out", layout=layout)
    experts = [tensor for tensor in report.tensors if ".experts." in tensor.name]
    assert {(tensor.encoding, tensor.exact) for tensor in experts} == {("fp8-block", True)}


def test_the_stored_ranks_generate_and_int8_inputs_are_rounded(tmp_path):
    source = write_llama(tmp_path / "in", tokenizer=True)
    quick = {"tokens": 64, "max_new_tokens": 2}

    def divergence(name, **options):
        target = {"format": "amx", "tp": 2, **options}
        result = weighbridge.convert(source, target, tmp_path / name, validation=quick)
        return result.report.generation.kl_mean

    assert divergence("plain") < 1e-9
    with_inputs = divergence("int8", quantize="int8")
    weights_alone = weighbridge.convert(
        tmp_path / "int8", "torch", tmp_path / "back", reference=source, validation=quick
    )
    assert 0 < 1.3 * weights_alone.report.generation.kl_mean < with_inputs < 0.01


def test_the_manifest_says_how_to_launch_and_other_loaders_stop(tmp_path):
    pack(write_llama(tmp_path / "in"), tmp_path / "out", tp=2)
    layout = layout_of(tmp_path / "out")
    assert layout["sglang_version"] == "1.0.1"
    assert "--device cpu --load-format sharded_state --tp 2" in layout["launch_command"]
    with pytest.raises(OSError, match="load-format=sharded_state"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("options", [{"tp": 2}, {"layout": "tensors"}])
def test_both_layouts_go_to_s3_and_back(tmp_path, s3_prefix, options):
    source = write_llama(tmp_path / "in")
    pack(source, s3_prefix, **options)
    weighbridge.convert(s3_prefix, "torch", tmp_path / "back")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(source))
