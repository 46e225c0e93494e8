"""Files that llama.cpp's tools made, against the models that they were made from."""

import hashlib
import json

import pytest
import torch

import weighbridge
from tests.formats.containers.gguf.files import Contents, fixture
from tests.formats.layouts.llama_cpp.outputs import (
    assert_same_logits,
    assert_same_tensors,
    convert,
    logits,
    messages,
    refusal,
    stored,
)

EXACT = [
    "llama/model.gguf",
    "llama/model-fused-qkv.gguf",
    "qwen2/model.gguf",
    "qwen3_moe/model.gguf",
    "gemma2/model.gguf",
    "gemma3/model.gguf",
    "gpt2/model.gguf",
    "llama_split/",
    "llama_split/model-00002-of-00003.gguf",
    "llama_bigendian/model-bf16.gguf",
    "llama_bigendian/model.gguf",
]
QUANTIZED = [
    "llama_mixed_quant/model.gguf",
    "llama_mixed_quant/model-other-types.gguf",
    "llama_bigendian/model-q8_0.gguf",
]


def original_of(case):
    return fixture(f"{case.partition('/')[0]}/hf")


@pytest.mark.parametrize("case", EXACT)
def test_an_unquantized_file_is_the_original_again(case, tmp_path):
    """Covers permuted heads, Qwen's biases, Gemma's norms, routing, experts, BF16 and splits."""
    report = convert(fixture(case), tmp_path)
    expected = stored(original_of(case))
    if case == "llama_bigendian/model.gguf":  # All of it is float32, and stays so.
        expected = {name: tensor.float() for name, tensor in expected.items()}
    assert_same_tensors(stored(tmp_path), expected)
    assert_same_logits(tmp_path, original_of(case))
    assert report.verdict == "pass"
    assert all(tensor.exact for tensor in report.tensors)


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantized_file_has_the_values_of_ggmls_c_code(case, tmp_path):
    """Its embedding is quantized and tied, and q, k and v differ in type."""
    convert(fixture(case), tmp_path, {"dtype": "float32"})
    expected = json.loads(fixture(case).with_suffix(".expected.json").read_text())
    tensors = stored(tmp_path)
    hashes = {
        n: hashlib.sha256((t + 0.0).numpy().tobytes()).hexdigest() for n, t in tensors.items()
    }
    assert hashes == {name: entry["sha256_f32"] for name, entry in expected.items()}
    assert torch.equal(logits(tmp_path), logits_with_config(tmp_path, original_of(case)))


def logits_with_config(folder, original):
    (folder / "config.json").write_bytes((original / "config.json").read_bytes())
    return logits(folder)


@pytest.mark.parametrize("case", QUANTIZED)
@pytest.mark.parametrize("packed", [False, True])
def test_against_a_reference_each_tensor_has_its_own_types_gates(case, packed, tmp_path):
    report = convert(fixture(case), tmp_path, {"packed": packed}, reference=original_of(case))
    complaints = [each.code for each in report.findings if each.severity != "info"]
    assert complaints == (["no_runtime"] if packed else [])
    assert min(tensor.sqnr_db or 99 for tensor in report.tensors) < 46


def test_a_fine_type_fails_at_an_error_that_a_coarse_one_may_have(tmp_path):
    contents = Contents.of("llama_mixed_quant/model.gguf")
    kind, blocks = contents.tensors["token_embd.weight"]
    assert kind.name == "Q6_K"
    blocks[:, :128] &= 0xCC
    source = contents.save(tmp_path / "damaged.gguf")
    fields = {"validation": {"level": "weights", "enforce": False}}
    report = convert(source, tmp_path / "out", reference=fixture("llama_mixed_quant/hf"), **fields)
    failed = {finding.tensor for finding in report.findings if finding.severity == "fail"}
    assert failed == {"model.embed_tokens.weight"}
    sqnrs = {tensor.name: tensor.sqnr_db or 99 for tensor in report.tensors}
    assert sqnrs["model.embed_tokens.weight"] > min(sqnrs.values()) + 10


def test_the_mislabelled_file_is_refused():
    error = refusal(fixture("llama_bigendian/mislabelled-bf16.gguf"))
    assert error.code == "wrong_byte_order"
    assert "little-endian BF16" in error.message


def test_a_language_model_is_run_and_random_weights_draw_a_warning(tmp_path):
    report = convert(fixture("llama/model.gguf"), tmp_path, validation={"tokens": 64})
    assert report.level == "generation"
    assert report.generation.candidate_perplexity > 100
    assert report.verdict == "warn"
    assert "near chance" in messages(report, "near_chance")


def test_the_report_lists_inferred_values_and_config_from_replaces_them(tmp_path):
    report = convert(fixture("qwen3_moe/model.gguf"), tmp_path / "rebuilt")
    assert "norm_topk_prob is taken to be true" in messages(report, "inferred_value")
    original = fixture("qwen3_moe/hf")
    report = convert(fixture("qwen3_moe/model.gguf"), tmp_path / "given", config_from=original)
    assert not messages(report, "inferred_value")
    for name in ("config.json", "tokenizer.json"):
        found, expected = (
            json.loads((f / name).read_text()) for f in (tmp_path / "given", original)
        )
        assert found == expected


def test_another_models_config_is_refused():
    error = refusal(fixture("llama/model.gguf"), config_from=fixture("llama_mixed_quant/hf"))
    assert "hidden_size 256" in error.message


def test_a_config_with_heads_of_another_size_is_refused(tmp_path):
    config = json.loads(fixture("llama/hf/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 128}))
    assert "head_dim 128" in refusal(fixture("llama/model.gguf"), config_from=tmp_path).message


def test_a_quantized_file_converts_straight_to_fp8(tmp_path):
    report = convert(fixture("llama_mixed_quant/model.gguf"), tmp_path, {"format": "fp8"})
    assert 30 < min(tensor.sqnr_db or 99 for tensor in report.tensors) < 33
    assert stored(tmp_path)["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn


def test_a_split_model_is_read_by_ranges_from_s3(s3, s3_prefix, tmp_path):
    bucket, _, prefix = s3_prefix.removeprefix("s3://").partition("/")
    for part in fixture("llama_split").glob("*.gguf"):
        s3.put_object(Bucket=bucket, Key=f"{prefix}/{part.name}", Body=part.read_bytes())
    convert(s3_prefix, tmp_path)
    assert_same_tensors(stored(tmp_path), stored(fixture("llama_split/hf")))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3", "gpt2", "qwen2"])
def test_a_file_passes_against_the_checkpoint_that_it_was_made_from(family):
    source, original = fixture(f"{family}/model.gguf"), fixture(f"{family}/hf")
    report = weighbridge.validate(source, original, validation={"level": "weights"})
    assert [each for each in report.findings if each.severity != "info"] == []
