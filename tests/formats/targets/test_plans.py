"""What a plan says of real models' shapes, from headers alone."""

import pytest
import torch
import transformers

import weighbridge
from tests.families.meta_models import headers, saved_state
from tests.formats.tiny import codes_of, convert, rewrite, stored_tensors
from weighbridge.contract.parsing import parse_request
from weighbridge.formats.registry import design_output

BLOCK = {"format": "fp8", "granularity": "block"}
DEEPSEEK = {"format": "fp8", "layout": "deepseek"}
SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
V3 = {"n_routed_experts": 2, "first_k_dense_replace": 1}


def designed(family, settings, target):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    source = headers(saved_state(model), config.to_dict())
    return design_output(source, parse_request({"source": "/", "target": target}).target)


@pytest.mark.parametrize(
    ("family", "settings", "target", "sizes"),
    [
        ("deepseek_v3", V3, DEEPSEEK, [1, 2, 4, 8, 16]),  # 18432 / 32 is 4.5 blocks
        ("deepseek_v3", V3, {"format": "fp8"}, [1, 2, 4, 8, 16, 32, 64, 128]),
        ("qwen3_moe", {"num_experts": 2}, BLOCK, [1, 2]),  # experts of 768, KV heads of 64
        ("qwen3_moe", {"num_experts": 2, "moe_intermediate_size": 320}, BLOCK, []),
        (
            "qwen3_moe",
            {"num_experts": 2, "moe_intermediate_size": 320},
            {"format": "nvfp4"},
            [1, 2, 4],
        ),
        ("llama", SMOLLM2, {"format": "fp8"}, [1, 3]),
        ("llama", SMOLLM2, BLOCK, []),
        ("phi3", {}, BLOCK, [1, 2, 4, 8]),  # already fused
        ("mamba", {}, BLOCK, None),
    ],
)
def test_tensor_parallel_sizes(family, settings, target, sizes):
    assert designed(family, settings, target).tensor_parallel_sizes == sizes


def test_sizes_lost_to_blocks_come_with_the_cure():
    (finding,) = [f for f in designed("deepseek_v3", V3, DEEPSEEK).findings if f.severity == "info"]
    assert "[32, 64, 128]" in finding.message
    assert "granularity: channel" in finding.message


def test_the_share_and_the_size_are_those_of_the_output(saved, tmp_path):
    source = saved("qwen3_moe", original_format=False)
    plan, output = weighbridge.plan(source, "nvfp4"), convert(source, "nvfp4", tmp_path / "out")
    before, after = stored_tensors(source), stored_tensors(output)
    changed = sum(tensor.nbytes for name, tensor in before.items() if name not in after)
    assert plan.quantized_share == round(changed / sum(t.nbytes for t in before.values()), 4)
    assert plan.output_bytes == (output / "model.safetensors").stat().st_size
    assert weighbridge.plan(source, "torch").quantized_share == 0


def test_an_unknown_family_gets_the_general_rules_and_a_warning(tmp_path):
    names = ["lookup", "blocks.0.mix.project", "blocks.0.moe.router", "blocks.0.q_norm"]
    tensors = {f"net.{name}.weight": torch.ones(32, 32) for name in names}
    tensors["net.blocks.0.filter.weight"] = torch.ones(32, 32, 3)
    plan = weighbridge.plan(rewrite(tmp_path / "source", tensors, {"model_type": "novel"}), "fp8")
    assert codes_of(plan.findings) == {"unknown_family", "no_runtime"}
    quantized = [fate.name for fate in plan.tensors if fate.action == "quantize"]
    assert quantized == ["net.blocks.0.mix.project.weight"]


def test_a_diffusion_transformer_comes_back_into_diffusers(tmp_path):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 64, "num_layers": 1}
    model = WanTransformer3DModel(**sizes, text_dim=32, freq_dim=32)
    model.save_pretrained(tmp_path / "wan")
    report = weighbridge.convert(tmp_path / "wan", "nvfp4", tmp_path / "nvfp4").report
    assert codes_of(report.findings) == {"no_runtime"}
    stored = stored_tensors(tmp_path / "nvfp4")
    assert len({float(stored[f"blocks.0.attn1.to_{x}.weight_global_scale"]) for x in "qkv"}) == 1
    with pytest.raises(ValueError, match="compressed-tensors"):
        WanTransformer3DModel.from_pretrained(tmp_path / "nvfp4")
    plain = convert(tmp_path / "nvfp4", "torch", tmp_path / "plain")
    for name, weight in WanTransformer3DModel.from_pretrained(plain).state_dict().items():
        assert (weight - model.state_dict()[name]).norm() <= 0.1 * weight.norm()
