import numpy as np
import pytest
from safetensors.torch import load_file

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint

WEIGHT = "model.layers.1.mlp.up_proj.weight"


def weigh(tmp_path, damaged, original, target="fp8"):
    source = write_checkpoint(tmp_path / "damaged", damaged, llama_config())
    reference = write_checkpoint(tmp_path / "original", original, llama_config())
    fields = {"reference": reference, "validation": {"enforce": False}}
    return weighbridge.convert(source, target, tmp_path / "out", **fields).report


def failures(report):
    return {(f.tensor, f.code) for f in report.findings if f.severity == "fail"}


def test_the_figures_equal_those_of_plain_arithmetic(tmp_path):
    weight = np.random.default_rng(0).normal(size=(1100, 1000)).astype(np.float32)
    weight[5] *= 1e-6
    tensors = llama_tensors() | {"large.weight": weight}
    report = weigh(tmp_path, tensors, tensors, {"format": "fp8", "granularity": "tensor"})
    stored = load_file(tmp_path / "out/model.safetensors")
    restored = (stored["large.weight"].double() * stored["large.weight_scale"]).numpy()
    energy, error = (weight.astype(float) ** 2).sum(1), ((weight - restored) ** 2).sum(1)
    by_name = {tensor.name: tensor for tensor in report.tensors}
    found = by_name["large.weight"]
    assert found.sqnr_db == pytest.approx(10 * np.log10(energy.sum() / error.sum()), abs=0.002)
    worst_row = (np.maximum(energy, energy.mean()) / error).min()
    assert found.row_sqnr_db == pytest.approx(10 * np.log10(worst_row), abs=0.002)
    assert found.gain == pytest.approx((weight * restored).sum() / energy.sum(), abs=1e-5)
    assert by_name.keys() == tensors.keys()
    assert by_name["model.norm.weight"].exact
    assert report.verdict == "pass"


def test_one_zeroed_row_fails_the_row_gate_alone(tmp_path):
    weight = np.random.default_rng(0).normal(size=(4096, 64)).astype(np.float32)
    damaged = weight.copy()
    damaged[7] = 0
    report = weigh(tmp_path, *(llama_tensors() | {"tall.weight": w} for w in (damaged, weight)))
    assert failures(report) == {("tall.weight", "row_sqnr_db")}


def test_a_wrong_scale_fails_the_gain_gate(tmp_path):
    damaged = llama_tensors(dtype=np.float32)
    damaged[WEIGHT] *= 1.05
    report = weigh(tmp_path, damaged, llama_tensors(dtype=np.float32))
    assert failures(report) == {(WEIGHT, "sqnr_db")}
    gain = next(gate for gate in report.gates if gate.name == "max_gain_error")
    assert (gain.verdict, gain.tensor) == ("fail", WEIGHT)


def test_nan_in_the_reference_fails_and_stays_out_of_the_json(tmp_path):
    original = llama_tensors()
    original[WEIGHT][0, 0] = np.nan
    report = weigh(tmp_path, llama_tensors(), original)
    assert {tensor for tensor, _ in failures(report)} == {WEIGHT}
    assert "NaN," not in (tmp_path / "out/weighbridge-report.json").read_text()


def test_missing_extra_and_misshapen_tensors_fail(tmp_path):
    damaged = llama_tensors()
    damaged["model.stray"] = damaged.pop("model.norm.weight")
    damaged[WEIGHT] = damaged[WEIGHT].T
    assert failures(weigh(tmp_path, damaged, llama_tensors())) == {
        ("model.norm.weight", "missing_tensor"),
        ("model.stray", "extra_tensor"),
        (WEIGHT, "wrong_shape"),
    }
