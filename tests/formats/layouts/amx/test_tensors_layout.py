import pytest
import torch
import transformers

import weighbridge
from tests.formats.layouts.amx.saved import (
    assert_same_tensors,
    edit,
    layout_of,
    pack,
    packed,
    restored,
    save_model,
    tensors_in,
)
from tests.models import llama_tensors, write_checkpoint, write_llama
from tests.stages.stepping import SteppedJob
from weighbridge.torch.arrays import to_numpy

ATTENTION = "model.layers.0.self_attn"
DEEPSEEK = {
    "head_dim": "unset",
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


def write(folder, shapes, config=None):
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    write_checkpoint(folder, {name: to_numpy(tensor) for name, tensor in tensors.items()}, config)
    return tensors


def test_each_module_is_packed_or_left_with_its_reason(tmp_path):
    shapes = {"tail": (48, 32), "narrow": (32, 48), "small": (8, 32), "embed_tokens": (32, 32)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    tensors = write(tmp_path / "in", shapes | {"tail.bias": (48,), "narrow.bias": (32,)})
    pack(tmp_path / "in", tmp_path / "out", layout="tensors")
    changed = {
        "tail.weight": packed(tensors["tail.weight"]),
        "tail.bias": tensors["tail.bias"].float(),
    }
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors | changed)
    assert_same_tensors(restored(tmp_path / "out"), tensors)
    modules = layout_of(tmp_path / "out")["modules"]
    assert {n: m["packed"] for n, m in modules.items()} == {
        "tail": True,
        "narrow": False,
        "small": False,
    }
    assert "48 input channels" in modules["narrow"]["reason"]
    plan = weighbridge.plan(tmp_path / "in", {"format": "amx", "layout": "tensors"})
    assert {t.name: t.reason for t in plan.tensors}["small.weight"] == modules["small"]["reason"]


def test_a_layers_experts_are_packed_together_or_not_at_all(tmp_path):
    source = save_model(tmp_path / "in", "qwen3_moe", moe_intermediate_size=48)
    report = pack(source, tmp_path / "out", layout="tensors")
    assert "module_not_packed" in {finding.code for finding in report.findings}
    name = "model.layers.0.mlp.experts.0.gate_proj.weight"
    assert torch.equal(tensors_in(tmp_path / "out")[name], tensors_in(source)[name])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_are_packed_whichever_way_round_they_lie(tmp_path, is_transposed):
    shapes = {"experts.gate_up_proj": (3, 64, 96), "experts.down_proj": (3, 96, 32)}
    shapes = {n: (e, k, r) if is_transposed else (e, r, k) for n, (e, r, k) in shapes.items()}
    tensors = write(tmp_path / "in", shapes | {"experts.down_proj_bias": (3, 96)})
    pack(tmp_path / "in", tmp_path / "out", layout="tensors")
    expected = {n: packed(tensors[n].mT if is_transposed else tensors[n]) for n in shapes}
    expected["experts.down_proj_bias"] = tensors["experts.down_proj_bias"].float()
    assert_same_tensors(tensors_in(tmp_path / "out"), expected)
    assert_same_tensors(restored(tmp_path / "out"), tensors)
    for method in ("int8", "fp8"):
        report = pack(tmp_path / "in", tmp_path / method, layout="tensors", quantize=method)
        assert sum(tensor.encoding.startswith(method) for tensor in report.tensors) == 2


def test_conv1d_weights_are_transposed_first(tmp_path):
    name = "h.0.mlp.c_fc.weight"
    tensors = write(tmp_path / "in", {name: (1024, 1104)}, {"model_type": "gpt2"})
    pack(tmp_path / "in", tmp_path / "out", layout="tensors")
    assert_same_tensors(tensors_in(tmp_path / "out"), {name: packed(tensors[name].T)})
    assert_same_tensors(restored(tmp_path / "out"), tensors)


def test_w_kc_and_w_vc_are_derived_and_checked(tmp_path):
    source = save_model(tmp_path / "in", "deepseek_v3", **DEEPSEEK)
    pack(source, tmp_path / "out", layout="tensors", max_shard_size="1MB")
    heads = tensors_in(source)[f"{ATTENTION}.kv_b_proj.weight"].view(4, 48, 64)
    expected = {f"{ATTENTION}.w_kc": heads[:, :32].mT, f"{ATTENTION}.w_vc": heads[:, 32:]}
    found = tensors_in(tmp_path / "out")
    assert_same_tensors(
        {n: found[n] for n in expected}, {n: packed(w) for n, w in expected.items()}
    )
    assert layout_of(tmp_path / "out")["modules"][ATTENTION]["packed"]
    assert_same_tensors(restored(tmp_path / "out"), tensors_in(source))
    edit(tmp_path / "out/model.safetensors", lambda t: t[f"{ATTENTION}.w_kc"][3, 5].mul_(2))
    with pytest.raises(weighbridge.WeighbridgeError, match="w_kc and w_vc do not hold"):
        weighbridge.convert(tmp_path / "out", "torch", tmp_path / "refused")


def test_a_block_fp8_deepseek_keeps_its_codes(tmp_path):
    source = save_model(tmp_path / "in", "deepseek_v3", **DEEPSEEK | {"intermediate_size": 160})
    weighbridge.convert(source, {"format": "fp8", "layout": "deepseek"}, tmp_path / "fp8")
    pack(tmp_path / "fp8", tmp_path / "out", layout="tensors")
    blocks, found = tensors_in(tmp_path / "fp8"), tensors_in(tmp_path / "out")
    name = "model.layers.0.mlp.up_proj.weight"
    expected = {name: packed(blocks[name]), f"{name}_scale_inv": blocks[f"{name}_scale_inv"]}
    assert_same_tensors({key: found[key] for key in expected}, expected)
    assert found[f"{ATTENTION}.w_kc"].dtype == torch.bfloat16


def test_skip_and_the_head_choose_what_is_quantized(tmp_path):
    options = {"quantize": "int8", "skip": ["*.o_proj"], "quantize_lm_head": True}
    pack(write_llama(tmp_path / "in"), tmp_path / "out", layout="tensors", **options)
    found = tensors_in(tmp_path / "out")
    assert found["lm_head.weight"].dtype == found[f"{ATTENTION}.q_proj.weight"].dtype == torch.int8
    assert found[f"{ATTENTION}.o_proj.weight"].dtype == torch.bfloat16


def test_float32_weights_are_cast_and_the_report_says_so(tmp_path):
    source = write_checkpoint(tmp_path / "in", llama_tensors(dtype="float32"), None)
    report = pack(source, tmp_path / "out", layout="tensors")
    assert "cast_to_bfloat16" in {finding.code for finding in report.findings}
    assert tensors_in(tmp_path / "out")["lm_head.weight"].dtype == torch.bfloat16


def test_files_are_hidden_until_the_verdict_and_transformers_refuses_them(tmp_path):
    target = {"format": "amx", "layout": "tensors"}
    job = SteppedJob(tmp_path, write_llama(tmp_path / "in"), tmp_path / "out", target)
    job.run_until("publish")
    assert not tensors_in(tmp_path / "out")
    assert job.finish().status == "succeeded"
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_a_model_with_nothing_to_pack_is_refused(tmp_path):
    write(tmp_path / "in", {"layer.weight": (20, 20)})
    with pytest.raises(weighbridge.WeighbridgeError, match="20 output channels"):
        pack(tmp_path / "in", tmp_path / "out", layout="tensors")
