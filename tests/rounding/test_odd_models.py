"""Calibration on models whose classes, templates or sizes are out of the ordinary."""

import json

import pytest
import torch
import transformers

import weighbridge
from tests.mutations import families
from tests.rounding.jobs import CALIBRATION, codes_of, convert, hashes
from tests.rounding.test_mixed import size_at
from tests.rounding.test_rounding_jobs import INT4, changed, drift, stepped
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.rounding import scratch
from weighbridge.rounding.own_text import sample_passages
from weighbridge.runner import lazy_weights
from weighbridge.runner.models import load_model

_SHARED_KEYS = families.CAUSAL["qwen3"] | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "head_dim": 32,
    "vocab_size_per_layer_input": families.VOCABULARY,
    "hidden_size_per_layer_input": 32,
}
_FALCON = {
    "vocab_size": families.VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(family, settings):
        monkeypatch.setitem(families.FAMILIES, family, ("AutoModelForCausalLM", settings))
        return families.write_family(tmp_path / family, family)

    return write


def mix_of(source, folder):
    target = {"format": "mixed", "low": "int4", "max_size": size_at(source, 0.5)}
    return convert(source, target, folder)[0].mix


def test_blocks_that_share_keys_are_weighed(write, tmp_path):
    mix = mix_of(write("gemma4_text", _SHARED_KEYS), tmp_path)
    assert all(group.kl_saved > 0 for group in mix.groups if group.extra_bytes)


@pytest.mark.parametrize("rounding", ["weighted", "compensated"])
def test_a_cut_that_fails_counts_no_token_twice(write, tmp_path, small_tasks, rounding):
    source, target = write("gemma4_text", _SHARED_KEYS), INT4 | {"rounding": rounding}
    whole = hashes(stepped(tmp_path, source, "whole", target, calibration=CALIBRATION).finish())
    small_tasks()
    job = stepped(tmp_path, source, "parts", target, calibration=CALIBRATION)
    assert hashes(job.finish()) == whole
    assert {layer.tokens for layer in job.report().calibration.layers} == {1024}


def test_a_product_with_the_transposed_weight_is_a_linear_layer(write, tmp_path):
    source = write("falcon", _FALCON)
    assert drift(source, INT4, tmp_path) < 0.85 * drift(source, {"format": "int4"}, tmp_path)
    assert all(group.kl_saved > 0 for group in mix_of(source, tmp_path).groups)


def test_a_class_that_hides_its_products_is_not_calibrated_in_silence(write, tmp_path, monkeypatch):
    source = write("falcon", _FALCON)
    monkeypatch.delitem(lazy_weights._SHORTCUTS, torch.Tensor.T.__get__)
    report, _ = convert(source, INT4, tmp_path)
    assert ("warn", "little_calibration") in {(f.severity, f.code) for f in report.findings}
    with pytest.raises(WeighbridgeError, match="does not run its weights as linear layers"):
        mix_of(source, tmp_path)


def test_the_backward_pass_holds_little_more_than_each_blocks_inputs(llama, tmp_path, monkeypatch):
    sizes, hold = [], scratch.Scratch.hold

    def spy(self, value):
        sizes.append(value.nbytes * (value.shape[-1:] != (families.VOCABULARY,)))
        return hold(self, value)

    monkeypatch.setattr(scratch.Scratch, "hold", spy)
    mix_of(llama, tmp_path)
    of_one_state = 4 * 64 * CALIBRATION["tokens"]
    assert 3 <= sum(sizes) / of_one_state < 12


@torch.no_grad()
def test_a_long_chat_template_leaves_the_openers_apart(llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = "Always be kind. " * 40 + families.CHAT
    model = load_model(weighbridge.open_checkpoint(llama), torch.device("cpu"))
    passages = sample_passages(model, tokenizer, range(8), 128, lambda _: None)
    assert {len(passage) for passage in passages} == {128}
    assert "autumn?" in tokenizer.decode(passages[1])
    assert "night train." in tokenizer.decode(passages[4])


def test_the_model_writes_within_a_short_context(tmp_path):
    source = families.write_family(tmp_path / "opt", "opt", max_position_embeddings=128)
    target, fields = INT4 | {"format": "nvfp4"}, {"calibration": {"tokens": 1024}}
    assert convert(source, target, tmp_path, **fields)[0].calibration.tokens == 1024


def test_a_head_with_more_padding_than_the_references_is_not_damaged(llama, tmp_path):
    def pad(tensors):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = torch.cat([tensors[name], tensors[name][:64] / 100])

    source = changed(llama, tmp_path / "padded", pad)
    config = json.loads((source / "config.json").read_text())
    config["vocab_size"] += 64
    (source / "config.json").write_text(json.dumps(config))
    target, fields = INT4 | {"quantize_lm_head": True}, {"validation": {"level": "weights"}}
    report, _ = convert(source, target, tmp_path, reference=str(llama), **fields)
    assert "padding_differs" in codes_of(report)
    assert "changed_after_rounding" not in codes_of(report)
