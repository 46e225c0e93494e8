"""Faults that no weight shows, and ways in which a model could escape being weighed."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

import weighbridge
from tests.models import llama_config, write_llama
from weighbridge.quality.probes import causal
from weighbridge.runner.faults import CannotRun

WEIGHTS = {"validation": {"level": "weights"}}
QUICK = {"validation": {"tokens": 64, "max_new_tokens": 2}}


def found(report, severity="fail"):
    return [(f.code, f.tensor) for f in report.findings if f.severity == severity]


@pytest.fixture
def original(tmp_path):
    return write_llama(tmp_path / "original", tokenizer=True)


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(llama_config() | settings))


@pytest.mark.parametrize(
    ("scale", "named"),
    [("mlp.up_proj.input_scale", "mlp.up_proj.weight"), ("self_attn.k_scale", "self_attn.k_scale")],
)
def test_a_calibrated_scale_must_be_positive_and_finite(original, tmp_path, scale, named):
    target, output = {"format": "fp8", "activations": "static", "kv_cache": True}, tmp_path / "out"
    weighbridge.convert(original, target, output, calibration={"tokens": 16}, **WEIGHTS)
    (output / "weighbridge-manifest.json").unlink()
    tensors = {name: t.clone() for name, t in load_file(output / "model.safetensors").items()}
    for value in (np.nan, np.inf, 0, -1):
        tensors[f"model.layers.1.{scale}"].fill_(value)
        save_file(tensors, output / "model.safetensors")
        for reference in (original, None):
            report = weighbridge.validate(output, reference, **WEIGHTS)
            assert found(report) == [("unusable_scale", f"model.layers.1.{named}")]


@pytest.mark.parametrize("layers", [1, 3])
def test_the_config_must_count_the_layers_that_are_stored(copy, layers):
    configure(copy, num_hidden_layers=layers)
    assert found(weighbridge.validate(copy, **WEIGHTS)) == [("config_mismatch", None)]


def test_layers_for_multi_token_prediction_are_not_counted(copy):
    configure(copy, num_hidden_layers=1, num_nextn_predict_layers=1)
    assert weighbridge.validate(copy, **WEIGHTS).verdict == "pass"


def test_a_changed_setting_is_named_without_running_the_model(original, copy):
    configure(original, rope_theta=500000)
    configure(copy, rope_parameters={"rope_theta": 500000.0})
    assert weighbridge.validate(copy, original, **WEIGHTS).verdict == "pass"
    configure(copy, rope_parameters={"rope_theta": 10000.0})
    [finding] = weighbridge.validate(copy, original, **WEIGHTS).findings
    assert (finding.severity, finding.code) == ("warn", "config_differs")
    assert "rope_theta is 10000, not 500000" in finding.message


def test_a_lost_special_token_is_rejected(original, copy):
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|end_of_turn|>"])
    tokenizer.save(str(original / "tokenizer.json"))
    assert found(weighbridge.validate(copy, original, **WEIGHTS)) == [("tokenizer_differs", None)]


def test_a_lost_first_token_is_warned_of(original, copy):
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("! $A", special_tokens=[("!", 0)])
    tokenizer.save(str(original / "tokenizer.json"))
    report = weighbridge.validate(copy, original, **WEIGHTS)
    assert found(report, "warn") == [("tokenizer_differs", None)]


def test_a_tokenizer_that_loads_only_in_the_reference_is_rejected(original, copy):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": 7}
    (copy / "tokenizer_config.json").write_text(json.dumps(settings))
    assert found(weighbridge.validate(copy, original, **QUICK)) == [("does_not_run", None)]


def test_the_figures_count_even_if_no_prompt_can_be_continued(original, copy, monkeypatch):
    def refuse(*_):
        raise CannotRun("its class does not generate")

    monkeypatch.setattr(causal, "continue_prompts", refuse)
    configure(copy, rms_norm_eps=100.0)
    report = weighbridge.validate(copy, original, **QUICK)
    assert ("kl_mean", None) in found(report)
    assert ("no_samples", None) in found(report, "warn")


def test_running_out_of_memory_is_no_verdict_on_the_model(original, monkeypatch):
    monkeypatch.setattr(causal, "run_body", lambda *_: torch.empty(1 << 58))
    with pytest.raises(MemoryError):
        weighbridge.validate(original, original, **QUICK)
