"""Our layouts in stock transformers: it gives our logits, or the plan has said that it will not."""

from dataclasses import replace

import pytest
import torch
import transformers

import weighbridge
from tests.formats.tiny import (
    assert_same_bytes,
    codes_of,
    convert,
    distance,
    logits,
    our_model,
    read_config,
    stock_model,
    stored_tensors,
)
from weighbridge.runner.models import load_model

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

BLOCK = {"format": "fp8", "granularity": "block"}
DEEPSEEK = {"format": "fp8", "layout": "deepseek"}
NVFP4, MXFP4 = {"format": "nvfp4"}, {"format": "mxfp4"}


def label(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else None


def decoded_logits(output):
    """Ours, with no rounding of inputs."""
    plain = {"format": "torch", "dtype": "float32"}
    return logits(our_model(convert(output, plain, output.with_name("decoded"))))


def warnings_for_transformers(source, target):
    codes = codes_of(weighbridge.plan(source, target).findings)
    return {code for code in codes if code.startswith("transformers")}


def assert_far_nearer_than_the_source(stock, ours, source, share):
    assert distance(stock, ours) < share * distance(logits(our_model(source)), ours)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize(
    "target",
    [
        BLOCK,
        BLOCK | {"activations": "none", "power_of_two_scales": True},
        {"format": "fp8", "hardware": "gaudi2", "granularity": "tensor", "activations": "none"},
        {"format": "fp8", "power_of_two_scales": True},
    ],
    ids=label,
)
def test_compressed_tensors_fp8(saved, tmp_path, family, target):
    output = convert(saved(family), target, tmp_path / "out")
    warned = warnings_for_transformers(saved(family), target)
    if family == "qwen3_moe" and target.get("granularity") == "block":
        assert warned == {"transformers_refuses"}
        with pytest.raises(RuntimeError, match="conversion"):
            stock_model(output)
        return
    assert not warned
    checkpoint = weighbridge.open_checkpoint(output)
    for name, tensor in checkpoint.tensors.items():
        if ".experts." in name:  # vLLM rounds their inputs, as we do, but transformers does not
            tensor.encoding = replace(tensor.encoding, inputs=None)
    ours = logits(load_model(checkpoint, torch.device("cpu")).module)
    assert_far_nearer_than_the_source(logits(stock_model(output)), ours, saved(family), 0.02)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_deepseek(saved, tmp_path, family, power_of_two):
    target = DEEPSEEK | {"power_of_two_scales": power_of_two}
    output = convert(saved(family), target, tmp_path / "out")
    assert distance(logits(stock_model(output)), decoded_logits(output)) < 1e-5


@pytest.mark.parametrize(
    ("family", "target"),
    [("qwen3", NVFP4), ("phi3", NVFP4), ("qwen3", MXFP4), ("qwen3_moe", MXFP4)],
    ids=label,
)
def test_fp4(saved, tmp_path, family, target):
    assert not warnings_for_transformers(saved(family), target)
    output = convert(saved(family), target, tmp_path / "out")
    # compressed-tensors decodes FP4 to bfloat16, and to nothing else.
    stock = logits(stock_model(output, dtype=torch.bfloat16))
    ours = stock_model(convert(output, "torch", tmp_path / "decoded"), dtype=torch.bfloat16)
    assert_far_nearer_than_the_source(stock, logits(ours), saved(family), 0.01)


@pytest.mark.parametrize("target", [BLOCK, DEEPSEEK, NVFP4], ids=label)
def test_a_tied_head_stays_the_embedding(saved, tmp_path, target):
    source = saved("qwen3", tie_word_embeddings=True)
    stock = stock_model(convert(source, target, tmp_path / "out"), dtype=torch.bfloat16)
    assert distance(logits(stock), logits(our_model(source))) < 0.25
    assert torch.equal(stock.lm_head.weight, stored_tensors(source)["model.embed_tokens.weight"])


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_stacked_experts_are_written_as_single_ones_would_be(saved, tmp_path, family):
    stacked = saved(family, original_format=False)
    assert any(tensor.dim() == 3 for tensor in stored_tensors(stacked).values())
    found = stored_tensors(convert(stacked, NVFP4, tmp_path / "from-stacks"))
    expected = stored_tensors(convert(saved(family), NVFP4, tmp_path / "from-singles"))
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert_same_bytes(tensor, expected[name])


def test_transposed_stacks_are_turned(saved, tmp_path):
    source, stack = saved("llama4_text"), "model.layers.1.feed_forward.experts"
    validation = {"level": "generation", "tokens": 64, "prompts": []}
    report = weighbridge.convert(source, "fp8", tmp_path / "out", validation=validation).report
    assert 0 < report.generation.kl_mean < 0.01
    assert "transformers_misreads" in codes_of(report.findings)
    found, stacks = stored_tensors(tmp_path / "out"), stored_tensors(source)
    gate, up = stacks[f"{stack}.gate_up_proj"][1].chunk(2, dim=-1)
    for name, weight in {"gate": gate, "up": up, "down": stacks[f"{stack}.down_proj"][1]}.items():
        module = f"{stack}.1.{name}_proj"
        decoded = found[f"{module}.weight"].float() * found[f"{module}.weight_scale"]
        assert distance(decoded, weight.T.float()) < 0.04
    assert distance(logits(our_model(source)), logits(stock_model(source))) < 1e-5


@pytest.mark.parametrize("target", [{"format": "fp8"}, DEEPSEEK], ids=label)
def test_a_multimodal_model_loads_under_its_renamed_prefixes(saved, tmp_path, target):
    skipping = target | {"skip": ["*.layers.1.mlp"]}
    source, output = saved("llava"), convert(saved("llava"), skipping, tmp_path / "out")
    before, after = stored_tensors(source), stored_tensors(output)
    changed = {name for name in before if after[name].dtype != before[name].dtype}
    assert len(changed) == 11
    assert all(name.startswith("language_model.model.layers.") for name in changed)
    stock, plain = (
        stock_model(f, transformers.AutoModelForImageTextToText) for f in (output, source)
    )
    assert 0 < distance(logits(stock), logits(plain)) < 0.1
    pixels = torch.randn(1, 3, 28, 28)
    towers = [model.model.vision_tower(pixels).last_hidden_state for model in (stock, plain)]
    assert torch.equal(*towers)


def test_nvfp4_experts_are_misread_as_the_plan_says(saved, tmp_path):
    source = saved("qwen3_moe")
    assert codes_of(weighbridge.plan(source, NVFP4).findings) == {"transformers_misreads"}
    output = convert(source, NVFP4, tmp_path / "out")
    stock = transformers.AutoModelForCausalLM.from_pretrained(output)
    assert distance(logits(our_model(output)), logits(our_model(source))) < 0.3
    assert distance(logits(stock), logits(our_model(source))) > 1


def test_partial_blocks_fail_or_are_misread_as_the_plan_says(saved, tmp_path):
    def outcome(target, width):
        source = saved("qwen3", intermediate_size=width)
        output = convert(source, target, tmp_path / f"{label(target)}-{width}")
        return output, warnings_for_transformers(source, target)

    output, warned = outcome(DEEPSEEK, 192)
    assert warned == {"transformers_misreads"}
    assert distance(logits(stock_model(output)), decoded_logits(output)) > 0.01

    output, warned = outcome(DEEPSEEK, 320)
    assert warned == {"transformers_refuses"}
    with pytest.raises(RuntimeError, match="conversion"):
        stock_model(output)

    output, warned = outcome(BLOCK, 320)
    assert not warned  # Its snippet has the argument below.
    with pytest.raises(RuntimeError, match="unflatten"):
        logits(stock_model(output))
    config = transformers.CompressedTensorsConfig(dequantize=True)
    stock = logits(stock_model(output, quantization_config=config))
    plain = convert(output, {"format": "torch", "dtype": "float32"}, tmp_path / "plain")
    assert distance(stock, logits(our_model(plain))) < 1e-5


def test_transformers_refuses_the_modelopt_layout(saved, tmp_path):
    output = convert(saved("qwen3"), NVFP4 | {"layout": "modelopt"}, tmp_path / "out")
    assert read_config(output)["quantization_config"]["quant_algo"] == "W4A16_NVFP4"
    with pytest.raises(RuntimeError, match="mismatch"):
        stock_model(output)
