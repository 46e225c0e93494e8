"""Static scales, against hooks on a plain transformers model and against its loader."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import weighbridge
from tests.formats.tiny import write_model
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama, write_tokenizer
from weighbridge.contract.errors import RequestError
from weighbridge.families.experts import unstack_experts
from weighbridge.runner.models import load_model
from weighbridge.runner.texts import calibration_text, evaluation_text

TEXT = "A short text, with 12 digits and CAPITALS, to calibrate on. " * 3
STATIC = {"format": "fp8", "activations": "static"}
NVFP4 = {"format": "nvfp4", "activations": "static"}
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("source"), tokenizer=True)
    (folder.parent / "calibration.txt").write_text(TEXT)
    return folder


@pytest.fixture(scope="module")
def peaks(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: found.update({name: inputs[0].abs().max().item()})
            )
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        cached = model(tokens[:, :-1]).past_key_values.layers[1]
    return found | {"k": cached.keys.abs().max().item(), "v": cached.values.abs().max().item()}


def convert(source, target, output, level="weights"):
    calibration = {"text_uri": source.parent / "calibration.txt"}
    validation = {"level": level, "tokens": 200, "max_new_tokens": 3, "enforce": False}
    result = weighbridge.convert(
        source, target, output, calibration=calibration, validation=validation
    )
    assert not [f for f in result.report.findings if f.severity == "fail"]
    return load_file(output / "model.safetensors"), result.report


@pytest.mark.parametrize(
    ("target", "name", "shape", "formula"),
    [
        (STATIC, "input_scale", [1], lambda peak: peak / 448),
        (STATIC | {"hardware": "gaudi2"}, "input_scale", [1], lambda peak: peak / 60),
        (STATIC | {"input_backoff": 0.5}, "input_scale", [1], lambda peak: peak / 224),
        ({"format": "fp8", "layout": "modelopt"}, "input_scale", [], lambda peak: peak / 448),
        (STATIC | {"layout": "scale-weight"}, "scale_input", [], lambda peak: peak / 112),
        (NVFP4, "input_global_scale", [1], lambda peak: 2688 / peak),
        (NVFP4 | {"layout": "modelopt"}, "input_scale", [], lambda peak: peak / 2688),
    ],
)
def test_input_scales_follow_the_peaks(source, peaks, tmp_path, target, name, shape, formula):
    stored, _ = convert(source, target, tmp_path / "out")
    scales = {n.removesuffix(f".{name}"): t for n, t in stored.items() if n.endswith(name)}
    is_gaudi_layout = target.get("layout") == "scale-weight"
    assert len(scales) == 14 + is_gaudi_layout
    for module, scale in scales.items():
        assert list(scale.shape) == shape
        assert scale.item() == pytest.approx(
            formula(peaks[module]), rel=torch.finfo(scale.dtype).eps + 1e-5
        )
    if is_gaudi_layout:
        beside = load_file(tmp_path / "out/scales.safetensors")
        assert {n: t for n, t in stored.items() if "scale_" in n} == beside
    layer = weighbridge.open_checkpoint(tmp_path / "out").tensors[f"{ATTENTION}.o_proj.weight"]
    assert layer.encoding.inputs.static_scale


@pytest.mark.parametrize(
    ("layout", "pattern"), [("compressed-tensors", "{}_scale"), ("modelopt", "{0}_proj.{0}_scale")]
)
def test_kv_scales_follow_the_cache_and_are_used(source, peaks, tmp_path, layout, pattern):
    target = STATIC | {"layout": layout}
    stored, report = convert(source, target | {"kv_cache": True}, tmp_path / "kv", "generation")
    for part in "kv":
        scale = stored[f"{ATTENTION}.{pattern.format(part)}"]
        assert scale.item() == pytest.approx(peaks[part] / 448, rel=1e-5)
    declared = json.loads((tmp_path / "kv/config.json").read_text())["quantization_config"]
    assert declared["kv_cache_scheme"]["num_bits"] == 8
    _, without = convert(source, target, tmp_path / "plain", "generation")
    assert report.generation.drift[0].relative_error > without.generation.drift[0].relative_error


@pytest.mark.parametrize("target", [STATIC, STATIC | {"kv_cache": True}])
@torch.no_grad()
def test_transformers_gives_our_logits_with_static_scales(source, tmp_path, target):
    convert(source, target, tmp_path / "out")
    stock, loading = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values())
    plain = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ours = load_model(weighbridge.open_checkpoint(tmp_path / "out"), torch.device("cpu"))
    tokens = torch.arange(40, 88).unsqueeze(0)
    logits = ours.module(tokens, **ours.cache_options(keeps_states=False)).logits
    gap = (logits - stock(tokens).logits).norm() / (logits - plain(tokens).logits).norm()
    assert gap < 0.05


@torch.no_grad()
def test_transformers_rounds_inputs_to_nvfp4_as_we_do(source, tmp_path):
    """Layer by layer: it decodes NVFP4 to bfloat16, whose noise moves later layers' 4-bit codes."""
    convert(source, NVFP4, tmp_path / "out")
    stock, loading = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(loading.values())
    stock(torch.tensor([[1, 2]]))
    ours = load_model(weighbridge.open_checkpoint(tmp_path / "out"), torch.device("cpu")).module
    inputs = torch.randn(1, 50, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    layer = ours.get_submodule(f"{ATTENTION}.q_proj")
    rounded, unrounded = layer(inputs.float()), inputs.float() @ layer.weight.clone().T
    # In bfloat16 it would round the quotients too, and so move some codes.
    theirs = stock.get_submodule(f"{ATTENTION}.q_proj").float()(inputs.float())
    assert (theirs - rounded).norm() < 0.1 * (unrounded - rounded).norm()


def test_experts_that_no_token_reached_borrow_a_scale_and_are_named(tmp_path):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_experts=40,
        num_experts_per_tok=1,
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(tmp_path / "moe")
    write_tokenizer(tmp_path / "moe")
    (tmp_path / "calibration.txt").write_text("only a few tokens")
    stored, report = convert(tmp_path / "moe", STATIC, tmp_path / "out")
    [warning] = [finding for finding in report.findings if finding.code == "not_calibrated"]
    kind = warning.tensor.split(".")[-2]
    peers = [scale.item() for name, scale in stored.items() if f"{kind}.input_scale" in name]
    assert (
        stored[warning.tensor.replace(".weight", ".input_scale")].item() == max(peers) > min(peers)
    )
    assert warning.severity == "warn"


@pytest.mark.parametrize(
    ("target", "fields", "named"),
    [
        (STATIC, {}, "has no tokenizer"),
        (
            {"format": "fp8"},
            {"calibration": {"tokens": 100}},
            "calibration: only .*`activations: static`",
        ),
        ({"format": "fp8", "input_backoff": 0.5}, {}, "is for `activations: static`"),
        ({"format": "fp8", "layout": "deepseek", "kv_cache": True}, {}, "no KV-cache scales"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_by_the_plan(tmp_path, target, fields, named):
    with pytest.raises(RequestError, match=named):
        weighbridge.plan(write_llama(tmp_path), target, **fields)


def test_our_calibration_text_shares_no_sentence_with_our_evaluation_text():
    lines = [line for line in calibration_text().splitlines() if len(line) > 30]
    assert lines
    assert not [line for line in lines if line in evaluation_text()]


def test_llama_4_s_experts_are_calibrated_and_run_one_by_one(source, tmp_path):
    model = write_model(source.parent / "llama4", "llama4_text", num_hidden_layers=1)
    stored, report = convert(model, STATIC, tmp_path / "out", "generation")
    scales = [t.item() for n, t in stored.items() if ".experts." in n and "down_proj.input" in n]
    assert len(set(scales)) == 2
    assert not {"inputs_not_rounded", "not_calibrated"} & {f.code for f in report.findings}

    tokens = torch.arange(3, 51).unsqueeze(0)
    plain = weighbridge.open_checkpoint(model)
    with torch.no_grad():
        stacked, single = (
            load_model(checkpoint, torch.device("cpu"), resident=False).module(tokens).logits
            for checkpoint in (plain, unstack_experts(plain))
        )
    torch.testing.assert_close(single, stacked)


def test_a_narrow_linear_layer_is_calibrated(source, tmp_path):
    model = write_model(source.parent / "narrow", "llama", intermediate_size=4, num_hidden_layers=1)
    assert "model.layers.0.mlp.up_proj.input_scale" in convert(model, STATIC, tmp_path / "out")[0]


def test_a_vision_tower_gets_no_kv_scales(source, tmp_path):
    tower = "vision_tower.vision_model.encoder.layers.0.self_attn.k_proj.weight"
    tensors = llama_tensors()
    tensors[tower] = tensors[f"{ATTENTION}.k_proj.weight"]
    model = write_checkpoint(source.parent / "seeing", tensors, llama_config())
    write_tokenizer(model)
    stored, _ = convert(model, {"format": "fp8", "kv_cache": True}, tmp_path / "out")
    assert {name.partition(".")[0] for name in stored if name.endswith("k_scale")} == {"model"}
