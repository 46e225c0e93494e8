"""Checkpoints that others quantized, as sources."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import weighbridge
from tests.formats.tiny import (
    codes_of,
    convert,
    distance,
    logits,
    our_model,
    read_config,
    rewrite,
    stock_model,
    stored_tensors,
    tiny_model,
)
from tests.models import write_tokenizer
from weighbridge.contract.errors import CheckpointError

MODULE = "model.layers.0.mlp.down_proj"
INPUT_AMAX = torch.tensor([2.0])  # low enough to clip some inputs
FP8_ARGS = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


def by_compressed_tensors(folder, presets, kv_cache=None):
    """Its own quantizer and compressor, given plain minima and maxima."""
    model = tiny_model("qwen3")
    groups = {name: preset_name_to_scheme(name, [targets]) for name, targets in presets.items()}
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], kv_cache_scheme=kv_cache)
    apply_quantization_config(model, config)
    for module in model.modules():
        for name in ("input_scale", "k_scale", "v_scale"):
            if hasattr(module, name):
                getattr(module, name).data.copy_(INPUT_AMAX / 448)
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.copy_(generate_gparam(-INPUT_AMAX, INPUT_AMAX))
        if hasattr(module, "weight_scale"):
            weight, arguments = module.weight.float(), module.quantization_scheme.weights
            if hasattr(module, "weight_global_scale"):
                module.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
            groups = weight.reshape(*module.weight_scale.shape, -1)
            overall = getattr(module, "weight_global_scale", None)
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
            module.weight_scale.data.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    ("presets", "kv_cache"),
    [
        ({"FP8": "Linear"}, None),
        ({"FP8": "Linear"}, FP8_ARGS),
        ({"NVFP4": "Linear"}, None),
        ({"MXFP4": "Linear"}, None),
        ({"FP8_DYNAMIC": r"re:.*self_attn\..*proj", "NVFP4A16": r"re:.*mlp\..*proj"}, None),
    ],
)
def test_each_layer_computes_as_in_compressed_tensors(tmp_path, presets, kv_cache):
    source = by_compressed_tensors(tmp_path / "source", presets, kv_cache)
    stock, ours = stock_model(source, dtype=torch.bfloat16), our_model(source)
    logits(stock)  # it decompresses on its first pass
    inputs = torch.randn(1, 64, 256, generator=torch.Generator().manual_seed(0))
    for name in ("model.layers.1.self_attn.o_proj", "model.layers.0.mlp.up_proj"):
        theirs, layer = stock.get_submodule(name), ours.get_submodule(name)
        torch.testing.assert_close(layer.weight, theirs.weight.float(), rtol=2**-7, atol=0)
        arguments = theirs.quantization_scheme.input_activations
        rounded = forward_quantize(theirs, inputs, "input", arguments) if arguments else inputs
        assert distance(layer(inputs[0]), rounded[0].float() @ layer.weight.T) < 0.004  # bfloat16
    report = weighbridge.convert(source, "torch", tmp_path / "out").report
    assert ("kv_scales_dropped" in codes_of(report.findings, "info")) == bool(kv_cache)
    assert stored_tensors(tmp_path / "out").keys() == tiny_model("qwen3").state_dict().keys()


@pytest.mark.parametrize("in_config", [True, False])
@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_modelopt_exports_read_as_their_twins_in_compressed_tensors(tmp_path, algorithm, in_config):
    twin = by_compressed_tensors(tmp_path / "twin", {algorithm: "Linear"})
    renames = {"weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}
    tensors = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)}
    for name, tensor in stored_tensors(twin).items():
        module, _, last = name.removesuffix("_packed").rpartition(".")
        value = tensor.float().reshape(()) if tensor.numel() == 1 else tensor
        tensors[f"{module}.{renames.get(last, last)}"] = 1 / value if last in renames else value
    config = read_config(twin)
    declared = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    config["quantization_config"] = declared if in_config else None
    source = rewrite(tmp_path / "source", tensors, config)
    beside = {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_*"]}}
    (source / "hf_quant_config.json").write_text(json.dumps(beside))

    checkpoint = weighbridge.open_checkpoint(source)
    assert (checkpoint.format, [f.code for f in checkpoint.findings]) == (
        "modelopt",
        ["kv_scales_dropped"],
    )
    inputs = torch.randn(64, 384, generator=torch.Generator().manual_seed(0))
    found, expected = (our_model(f).get_submodule(MODULE)(inputs) for f in (source, twin))
    assert distance(found, expected) < 1e-4
    assert not (convert(source, "fp8", tmp_path / "out") / "hf_quant_config.json").exists()


def test_a_reference_with_4_bit_inputs_does_not_fail_its_own_weights(saved, tmp_path):
    source = by_compressed_tensors(tmp_path / "source", {"NVFP4": "Linear"})
    validation = {"level": "generation", "tokens": 64, "prompts": []}
    result = weighbridge.convert(
        source, "torch", tmp_path / "out", config_from=saved("qwen3"), validation=validation
    )
    assert next(g.fail_at for g in result.report.gates if g.name == "max_kl_mean") == 0.9


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_block_fp8_by_transformers_with_stacked_experts(tmp_path, scale_format):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    declared = transformers.FineGrainedFP8Config(scale_fmt=scale_format)
    quantize = Fp8Quantize(type("Quantizer", (), {"quantization_config": declared}))
    model, tensors = tiny_model("qwen3_moe"), {}
    for name, weight in model.state_dict().items():
        tensors |= quantize.convert({name: [weight]}) if "proj" in name else {name: weight}
    assert tensors["model.layers.0.mlp.experts.down_proj_scale_inv"].shape == (4, 2, 1)
    config = model.config.to_dict() | {"quantization_config": declared.to_dict()}
    source = rewrite(tmp_path / "source", tensors, config)
    decoded = stored_tensors(convert(source, "torch", tmp_path / "bf16"))
    assert decoded.keys() == model.state_dict().keys()
    for name, weight in model.state_dict().items():
        assert (decoded[name] - weight).float().norm() <= 0.03 * weight.float().norm()
    assert "model.layers.1.mlp.experts.3.up_proj.weight_scale" in stored_tensors(
        convert(source, "fp8", tmp_path / "channels")
    )


@pytest.mark.parametrize(
    ("declared", "suffixes", "named"),
    [
        ({"quant_method": "gptq"}, [], "GPTQ"),
        (None, ["qweight", "qzeros", "g_idx"], "GPTQ"),
        ({"quant_method": "awq"}, [], "AWQ"),
        (None, ["qweight", "qzeros"], "AWQ"),
        ({"quant_method": "bitsandbytes"}, [], "bitsandbytes"),
        ({"load_in_8bit": True}, ["SCB"], "bitsandbytes"),
        (None, ["weight.absmax"], "bitsandbytes"),
        (None, ["scales", "biases"], "MLX"),
        (None, ["lora_A.weight", "lora_B.weight"], "LoRA adapter"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, [], "AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, ["pre_quant_scale"], "AWQ"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"all": {"weights": {"type": "int", "num_bits": 16}}},
            },
            [],
            "INT16",
        ),
        ({"quant_method": "compressed-tensors", "transform_config": {"u": 1}}, [], "rotated"),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, declared, suffixes, named):
    tensors = {f"{MODULE}.{name}": torch.ones(8, 8) for name in ["bias", *suffixes]}
    text = {"model_type": "llama", "quantization_config": declared}
    for kind, config in {"plain": text, "multimodal": {"text_config": text}}.items():
        with pytest.raises(CheckpointError, match=named):
            weighbridge.plan(rewrite(tmp_path / kind, tensors, config), "torch")


@pytest.mark.parametrize(
    ("target", "name", "damage", "problem"),
    [
        ({"layout": "deepseek"}, "weight_scale_inv", None, "weight_scale_inv is missing"),
        ({"layout": "deepseek"}, "weight_scale_inv", lambda t: t.T, r"should be \[2, 3\] floats"),
        ({"layout": "deepseek"}, "weight", lambda t: t.bfloat16(), "belongs to no quantized"),
        ({}, "weight_scale", lambda t: t[:1], "should be 256 floats"),
        ({"format": "nvfp4"}, "weight_global_scale", None, "weight_global_scale is missing"),
        ({"format": "nvfp4"}, "weight_scale", lambda t: t.flatten(), "not swizzled"),
        ({"format": "nvfp4"}, "weight_packed", lambda t: t[:, 1:], "whole blocks"),
        ({"format": "mxfp4"}, "weight_scale", lambda t: t.float(), "should be uint8"),
    ],
)
def test_scales_that_do_not_fit_are_named(saved, tmp_path, target, name, damage, problem):
    sound = convert(saved("qwen3"), {"format": "fp8"} | target, tmp_path / "sound")
    tensors = stored_tensors(sound)
    tensor = tensors.pop(f"{MODULE}.{name}")
    tensors |= {f"{MODULE}.{name}": damage(tensor)} if damage else {}
    with pytest.raises(CheckpointError, match=f"{MODULE}.*{problem}"):
        weighbridge.plan(rewrite(tmp_path / "source", tensors, read_config(sound)), "torch")


def test_fp8_codes_with_no_config_are_not_taken_for_weights(saved, tmp_path):
    tensors = stored_tensors(convert(saved("qwen3"), "fp8", tmp_path / "sound"))
    source = rewrite(tmp_path / "source", tensors, read_config(saved("qwen3")))
    with pytest.raises(CheckpointError, match="float8_e4m3fn with no declared scale"):
        weighbridge.plan(source, "nvfp4")


def test_a_leftover_quantization_config_is_dropped(saved, tmp_path):
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = read_config(saved("qwen3")) | {"quantization_config": declared}
    source = rewrite(tmp_path / "source", stored_tensors(saved("qwen3")), config)
    report = weighbridge.convert(source, "torch", tmp_path / "out").report
    assert (report.verdict, "config_mismatch" in codes_of(report.findings, "info")) == (
        "pass",
        True,
    )
    assert read_config(tmp_path / "out") == read_config(saved("qwen3"))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_the_fp8_method_may_have_a_scale_per_channel(saved, tmp_path, shape):
    twin = convert(saved("qwen3"), "fp8", tmp_path / "twin")
    tensors = {n: t.reshape(shape) if "scale" in n else t for n, t in stored_tensors(twin).items()}
    config = read_config(twin) | {"quantization_config": {"quant_method": "fp8"}}
    source = rewrite(tmp_path / "source", tensors, config)
    found = stored_tensors(convert(source, "torch", tmp_path / "out"))[f"{MODULE}.weight"]
    scales = tensors[f"{MODULE}.weight_scale"].reshape(-1, 1)
    assert torch.equal(found, (tensors[f"{MODULE}.weight"].float() * scales).bfloat16())


def test_config_from_brings_no_quantization_from_any_of_its_places(saved, tmp_path):
    config, declared = read_config(saved("llava")), {"quant_method": "gptq"}
    inner = config["text_config"] | {"quantization_config": declared}
    donor = config | {"text_config": inner, "compression_config": declared}
    config_from = rewrite(tmp_path / "donor", {}, donor)
    output = convert(saved("llava"), "torch", tmp_path / "out", config_from=config_from)
    assert read_config(output) == config


def test_a_llama_4_that_lacks_part_of_an_expert_fails_validation(saved, tmp_path):
    sound = convert(saved("llama4_text"), "fp8", tmp_path / "sound")
    tensors = {n: t for n, t in stored_tensors(sound).items() if ".experts.0.up_proj" not in n}
    source = rewrite(tmp_path / "source", tensors, read_config(sound))
    write_tokenizer(source)
    validation = {"level": "generation", "tokens": 64, "prompts": []}
    assert weighbridge.validate(source, validation=validation).verdict == "fail"


@pytest.mark.parametrize("layout", ["deepseek", "compressed-tensors"])
def test_input_scales_that_the_config_does_not_call_for_are_not_carried(saved, tmp_path, layout):
    sound = convert(saved("qwen3"), {"format": "fp8", "layout": layout}, tmp_path / "sound")
    tensors = stored_tensors(sound) | {f"{MODULE}.input_scale": torch.ones(())}
    source = rewrite(tmp_path / "source", tensors, read_config(sound))
    output = convert(source, "torch", tmp_path / "out")
    assert stored_tensors(output).keys() == stored_tensors(saved("qwen3")).keys()
