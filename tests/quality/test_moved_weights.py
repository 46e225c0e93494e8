"""Models whose weights were moved on purpose, and which still compute the same function."""

import numpy as np
import pytest

import weighbridge
from tests.models import HIDDEN, llama_config, llama_tensors, write_checkpoint, write_tokenizer

LAYERS = 6
CONFIG = llama_config() | {"num_hidden_layers": LAYERS}
READERS = {
    "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
}
NORMS = {
    f"model.layers.{n}.{norm}.weight": [f"model.layers.{n}.{reader}.weight" for reader in readers]
    for n in range(LAYERS)
    for norm, readers in READERS.items()
}
VICTIM = "model.layers.3.mlp.gate_proj.weight"


def original():
    return llama_tensors(dtype=np.float32, layers=LAYERS)


def smoothed():
    tensors, random = original(), np.random.default_rng(1)
    for norm, readers in NORMS.items():
        factors = np.exp(random.normal(0, 0.7, HIDDEN)).astype(np.float32)
        tensors[norm] /= factors
        for reader in readers:
            tensors[reader] *= factors
    return tensors


def rotated():
    tensors = original()
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(HIDDEN, HIDDEN)))[0]
    for norm, readers in (NORMS | {"model.norm.weight": ["lm_head.weight"]}).items():
        for reader in readers:
            tensors[reader] = tensors[reader] * tensors[norm] @ rotation
        tensors[norm] = np.ones(HIDDEN)
    for name in tensors:
        if "o_proj" in name or "down_proj" in name:
            tensors[name] = rotation.T @ tensors[name]
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] @ rotation
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def nudged(size=0.002):
    """As GPTQ leaves them: every matrix further from the original than rounding puts it."""
    random = np.random.default_rng(1)
    return {
        name: tensor + random.normal(0, size * ("proj" in name), tensor.shape).astype(np.float32)
        for name, tensor in original().items()
    }


def weigh(tmp_path, tensors, **validation):
    reference = write_checkpoint(tmp_path / "reference", original(), CONFIG)
    write_tokenizer(reference)
    candidate = write_checkpoint(tmp_path / "candidate", tensors, CONFIG)
    validation = {"tokens": 256, "prompts": [], **validation}
    report = weighbridge.validate(candidate, reference, validation=validation)
    return report, [(f.code, f.tensor) for f in report.findings if f.severity == "fail"]


@pytest.mark.parametrize("move", [smoothed, rotated, nudged])
def test_the_models_figures_decide(tmp_path, move):
    report, failures = weigh(tmp_path, move())
    assert not failures
    assert report.level == "generation"
    assert "weights_moved" in {finding.code for finding in report.findings}
    assert all(gate.verdict != "fail" for gate in report.gates)


def test_weights_that_moved_too_far_fail_on_the_models_figures(tmp_path):
    assert ("kl_mean", None) in weigh(tmp_path, nudged(0.08))[1]


@pytest.mark.parametrize("move", [smoothed, rotated, nudged])
@pytest.mark.parametrize("factor", [0, 8])
def test_damage_stands_out_among_moved_weights(tmp_path, move, factor):
    tensors = move()
    tensors[VICTIM] *= factor
    report, _ = weigh(tmp_path, tensors)
    assert (report.verdict, report.findings[0].tensor) == ("fail", VICTIM)


def test_without_running_it_nothing_vouches_for_an_unrelated_model(tmp_path):
    unrelated = llama_tensors(dtype=np.float32, layers=LAYERS, seed=9)
    assert weigh(tmp_path, unrelated, level="weights")[1] == [("weights_moved", None)]
    assert weigh(tmp_path, nudged(), level="weights")[0].verdict == "warn"


def test_a_limit_in_the_request_is_kept_strictly(tmp_path):
    assert weigh(tmp_path, nudged(), gates={"min_sqnr_db": 40})[0].verdict == "fail"


def smoothed_throughout():
    """As AWQ leaves them: each `down_proj` also hands factors to the rows of its `up_proj`."""
    tensors, random = smoothed(), np.random.default_rng(2)
    for n in range(LAYERS):
        up, down = (tensors[f"model.layers.{n}.mlp.{name}_proj.weight"] for name in ("up", "down"))
        factors = np.exp(random.normal(0, 0.1, len(up))).astype(np.float32)
        factors[-1] = 9
        factors /= np.sqrt(factors.max() * factors.min())
        up /= factors[:, None]
        down *= factors
    return tensors


def test_factors_that_cancel_along_a_chain_pass(tmp_path):
    assert weigh(tmp_path, smoothed_throughout())[1] == []


@pytest.mark.parametrize("factor", [0.75, 1.25])
@pytest.mark.parametrize(
    "layer",
    ["self_attn.k_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
)
def test_a_factor_that_nothing_cancels_is_named(tmp_path, layer, factor):
    tensors, victim = smoothed_throughout(), f"model.layers.3.{layer}.weight"
    tensors[victim] *= factor
    _, failures = weigh(tmp_path, tensors, level="weights")
    assert {name for _, name in failures} == {victim}
