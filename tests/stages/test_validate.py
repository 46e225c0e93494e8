"""Jobs with no target, on checkpoints as other tools save them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, fake_quantize

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.contract.errors import RequestError
from weighbridge.torch.qdq import QdqLinear

WEIGHTS = {"validation": {"level": "weights"}}
QUICK = {"tokens": 300, "max_new_tokens": 4}
WEIGHT = "model.layers.1.mlp.up_proj.weight"


def faults(report):
    return [(f.code, f.tensor) for f in report.findings if f.severity == "fail"]


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.fixture
def original(tmp_path):
    return write_llama(tmp_path / "original", tokenizer=True)


@pytest.fixture
def quantized(original, tmp_path):
    """As if another tool had made it: there is no manifest."""
    weighbridge.convert(original, "fp8", tmp_path / "fp8", **WEIGHTS)
    (tmp_path / "fp8/weighbridge-manifest.json").unlink()
    return tmp_path / "fp8"


def test_a_limit_on_memory_that_is_no_size_is_named(original, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_MODEL_MEMORY", "plenty")
    with pytest.raises(weighbridge.WeighbridgeError, match="MODEL_MEMORY is 'plenty'") as raised:
        weighbridge.validate(original, validation=QUICK)
    assert raised.value.code == "invalid_setting"


def test_streaming_gives_the_resident_figures_and_samples_on_request(
    original, quantized, monkeypatch
):
    resident = weighbridge.validate(quantized, original, validation=QUICK).generation
    monkeypatch.setenv("WEIGHBRIDGE_MODEL_MEMORY", "1kB")
    streamed = weighbridge.validate(quantized, original, validation=QUICK).generation
    assert (resident.streamed, streamed.streamed, streamed.samples) == (False, True, [])
    differing = {"streamed", "samples"}
    assert streamed.model_dump(exclude=differing) == resident.model_dump(exclude=differing)
    asked = weighbridge.validate(quantized, original, validation=QUICK | {"prompts": ["Hi, who"]})
    assert asked.generation.samples == resident.samples[:1]
    assert 0 < resident.kl_percentiles["p50"] < resident.kl_percentiles["p99"]
    assert 0 < resident.kl_standard_error < resident.kl_mean


def test_drift_begins_at_the_layer_that_differs(original, tmp_path):
    tensors = llama_tensors()
    tensors[WEIGHT] *= 2
    changed = write_checkpoint(tmp_path / "changed", tensors, llama_config())
    report = weighbridge.validate(changed, original, validation=QUICK | {"enforce": False})
    assert [layer.relative_error > 0 for layer in report.generation.drift] == [False, True]
    assert report.worst_tensors == [WEIGHT]


def test_alone_a_model_is_run_and_its_manifest_is_checked(original, tmp_path):
    output = tmp_path / "out"
    weighbridge.convert(original, "fp8", output, **WEIGHTS)
    report = weighbridge.validate(output, validation=QUICK)
    assert (faults(report), report.generation.kl_mean) == ([], None)
    assert report.generation.candidate_perplexity > 100
    assert report.generation.samples[0].reference is None
    assert "near_chance" in {finding.code for finding in report.findings}

    content = bytearray((output / "model.safetensors").read_bytes())
    content[-3] ^= 1
    (output / "model.safetensors").write_bytes(content)
    assert faults(weighbridge.validate(output)) == [("manifest_mismatch", None)]


def test_nan_is_found_alone_and_where_the_reference_has_it_too(tmp_path):
    tensors = llama_tensors()
    tensors[WEIGHT][3, 3] = np.nan
    broken = write_checkpoint(tmp_path / "broken", tensors, llama_config())
    for reference in (None, broken):
        assert faults(weighbridge.validate(broken, reference)) == [("non_finite", WEIGHT)]


def test_a_config_that_contradicts_the_tensors_is_rejected(original, quantized):
    module = WEIGHT.removesuffix(".weight")
    edit_json(
        quantized / "config.json", lambda c: c["quantization_config"]["ignore"].append(module)
    )
    report = weighbridge.validate(quantized, original)
    assert faults(report) == [("config_mismatch", WEIGHT)]


def test_a_config_that_changes_the_model_fails_the_models_gates(original, tmp_path):
    changed = shutil.copytree(original, tmp_path / "changed")
    edit_json(changed / "config.json", lambda config: config.update(rms_norm_eps=100.0))
    assert ("kl_mean", None) in faults(weighbridge.validate(changed, original, validation=QUICK))


def test_tokenizers_are_compared_by_their_tokens(original, quantized):
    truncation = {"direction": "Right", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    edit_json(quantized / "tokenizer.json", lambda t: t.update(truncation=truncation))
    [finding] = weighbridge.validate(quantized, original, **WEIGHTS).findings
    assert (finding.severity, finding.code) == ("warn", "tokenizer_truncates")
    edit_json(quantized / "tokenizer.json", lambda t: t["model"]["vocab"].update(a=65, b=64))
    assert faults(weighbridge.validate(quantized, original)) == [("tokenizer_differs", None)]


def test_a_chat_template_may_move_but_not_vanish(original, quantized):
    edit_json(
        original / "tokenizer_config.json", lambda t: t.update(chat_template="{{ messages }}")
    )
    assert faults(weighbridge.validate(quantized, original)) == [("chat_template_missing", None)]
    (quantized / "chat_template.jinja").write_text("{{ messages }}\n")
    assert weighbridge.validate(quantized, original, **WEIGHTS).verdict == "pass"


def test_renamed_and_fused_tensors_are_matched_both_ways(tmp_path):
    separate = llama_tensors(dtype=np.float32)
    for part, size in {"q": 64, "k": 32, "v": 32}.items():
        separate[f"model.layers.0.self_attn.{part}_proj.bias"] = np.arange(size, dtype=np.float32)
    fused = {name.removeprefix("model."): tensor for name, tensor in separate.items()}
    for kind in ("weight", "bias"):
        parts = [fused.pop(f"layers.0.self_attn.{part}_proj.{kind}") for part in "qkv"]
        fused[f"layers.0.self_attn.qkv_proj.{kind}"] = np.concatenate(parts)
    # With no config, as no one class would load both.
    one = write_checkpoint(tmp_path / "one", separate, None)
    other = write_checkpoint(tmp_path / "other", fused, None)
    for pair in ((one, other), (other, one)):
        report = weighbridge.validate(*pair)
        assert (report.verdict, len(report.tensors)) == ("pass", len(separate))
    fused["layers.0.self_attn.qkv_proj.weight"][64:96] *= 2
    [(_, named)] = faults(weighbridge.validate(write_checkpoint(other, fused, None), one))
    assert "qkv_proj" in named
    assert "k_proj" in named


def test_stacked_experts_are_matched_with_separate_ones(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 256}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, head_dim=8))
    model.save_pretrained(tmp_path / "separate")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert weighbridge.validate(tmp_path / "stacked", tmp_path / "separate").verdict == "pass"
    model.model.layers[0].mlp.experts.down_proj.data[5] = 0
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    finding = weighbridge.validate(tmp_path / "separate", tmp_path / "stacked").findings[0]
    assert (finding.severity, ".experts.5." in finding.tensor) == ("fail", True)


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "one two"}\n\n{"text": "three", "id": 3}',
        '[\n {"text": "one two"},\n {"text": "three"}\n]\n',
        '{"messages": [{"role": "user", "content": [{"type": "text", "text": "one two"}]}]}\n'
        '{"conversations": [{"from": "human", "value": "three"}]}\n',
    ],
)
def test_json_lines_score_like_the_text_that_they_hold(original, tmp_path, content):
    (original / "chat_template.jinja").write_text("{{ messages[0].content + '\\n\\n' }}")
    (tmp_path / "a.jsonl").write_text(content, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "a.txt").write_text("one two\n\nthree\n\n")
    records, plain = (
        weighbridge.validate(original, validation={"text_uri": tmp_path / name, "prompts": []})
        for name in ("a.jsonl", "a.txt")
    )
    assert records.generation == plain.generation


@pytest.mark.parametrize("second", ['{"text": "cut', '{"prompt": "x"}', '{"messages": ["hi"]}'])
def test_a_faulty_record_is_named_by_its_line(original, tmp_path, second):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n' + second)
    with pytest.raises(RequestError, match=r"a\.jsonl has a faulty record at line 2"):
        weighbridge.validate(original, validation={"text_uri": tmp_path / "a.jsonl"})


def test_a_qdq_layer_rounds_its_input_as_compressed_tensors_does():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(32, 8), torch.randn(5, 32)
    arguments = QuantizationArgs(num_bits=8, type="float", strategy="channel")
    rounded = fake_quantize(inputs, inputs.abs().amax(1, keepdim=True) / 448, None, arguments)
    assert torch.equal(QdqLinear(linear, InputQuantization("token"))(inputs), linear(rounded))
