"""Whole jobs under `device: gpu`, against the same under `cpu`."""

import hashlib
import json
import re
import sys
from unittest.mock import Mock

import pytest
import torch

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama, write_tokenizer
from weighbridge.runner import parts
from weighbridge_kernels import gpu
from weighbridge_kernels.gpu import elements, support

TARGETS = {
    "fp8 tensor": ({"format": "fp8", "granularity": "tensor"}, "fp8._quantize_kernel"),
    "fp8 channel": ({"format": "fp8", "granularity": "channel"}, "fp8._quantize_blocks_kernel"),
    "fp8 block": ({"format": "fp8", "layout": "deepseek"}, "fp8._quantize_blocks_kernel"),
    "nvfp4": ({"format": "nvfp4", "swizzled_scales": True}, "swizzle._swizzle_kernel"),
    "mxfp4": ({"format": "mxfp4"}, "fp4._mxfp4_kernel"),
}
GENERATION = {
    "level": "generation",
    "tokens": 24,
    "enforce": False,
    "prompts": ["Hi"],
    "max_new_tokens": 2,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = llama_config() | {"num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"), llama_tensors(layers=1), config)
    write_tokenizer(folder)
    return folder


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the kernels that have been started."""
    assert support.obstacle(device) is None
    names, kind = set(), type(elements.load_floats)
    run = kind.run

    def noting(kernel, *arguments, **options):
        names.add(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(kind, "run", noting)
    return names


@pytest.fixture
def without_triton(monkeypatch):
    def remove():
        monkeypatch.delattr(gpu, "fp8")
        monkeypatch.setitem(sys.modules, f"{gpu.__name__}.fp8", None)
        support._try_a_kernel.cache_clear()

    yield remove
    support._try_a_kernel.cache_clear()


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
    ],
)
def test_a_full_gpu_is_not_remembered_as_a_missing_one(monkeypatch, device, words):
    support._try_a_kernel.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(support, "upload", Mock(side_effect=RuntimeError(words)))
        with pytest.raises(RuntimeError, match=re.escape(words)):
            support.obstacle(device)
    assert support.obstacle(device) is None


def on_cpu(function, *arguments, **fields):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        return function(*arguments, device="cpu", **fields)


def hashes(folder):
    files = [
        path for path in folder.iterdir() if not path.name.startswith(("weighbridge-", "README.md"))
    ]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@pytest.mark.parametrize(("target", "kernel"), TARGETS.values(), ids=TARGETS)
def test_a_job_gives_the_files_and_figures_of_the_cpu(source, tmp_path, launched, target, kernel):
    level = {"level": "weights"}
    expected = on_cpu(weighbridge.convert, source, target, tmp_path / "cpu", validation=level)
    assert not launched
    found = weighbridge.convert(source, target, tmp_path / "gpu", validation=level, device="gpu")
    assert {kernel, "errors._error_sums_kernel"} <= launched
    assert hashes(tmp_path / "gpu") == hashes(tmp_path / "cpu")
    assert found.report.verdict == expected.report.verdict != "fail"
    figures = [[t.sqnr_db for t in result.report.tensors] for result in (found, expected)]
    assert figures[0] == pytest.approx(figures[1], abs=0.01)


def test_auto_converts_on_the_cpu(source, tmp_path, launched):
    weighbridge.convert(source, "fp8", tmp_path / "out", validation={"level": "weights"})
    assert not launched


def test_the_check_on_the_gpu_catches_a_wrong_weight(source, tmp_path, launched):
    tensors, name = llama_tensors(layers=1), "model.layers.0.mlp.up_proj.weight"
    tensors[name][5] = 0
    broken = write_checkpoint(tmp_path, tensors, json.loads((source / "config.json").read_text()))
    report = weighbridge.validate(broken, source, validation={"level": "weights"}, device="gpu")
    assert [f.tensor for f in report.findings if f.severity == "fail" and f.tensor] == [name]
    assert "errors._error_sums_kernel" in launched


@pytest.mark.parametrize(
    ("target", "memory"),
    [
        ({"format": "fp8", "activations": "static", "kv_cache": True}, "0"),
        ({"format": "nvfp4", "activations": "static"}, "1GB"),
    ],
)
def test_calibration_and_generation_agree_with_the_cpu(
    source, tmp_path, monkeypatch, launched, target, memory
):
    monkeypatch.setenv("WEIGHBRIDGE_MODEL_MEMORY", memory)
    fields = {"validation": GENERATION, "calibration": {"tokens": 24}}
    expected = on_cpu(weighbridge.convert, source, target, tmp_path / "cpu", **fields).report
    found = weighbridge.convert(source, target, tmp_path / "gpu", device="gpu", **fields).report
    decoder = "fp8" if target["format"] == "fp8" else "fp4"
    assert {f"{decoder}._dequantize_kernel", "activations._round_kernel"} <= launched
    assert "scores._exponential_sums_kernel" in launched
    assert_alike(found.generation, expected.generation)


def test_units_of_blocks_and_the_cache_agree_with_the_cpu(tmp_path, monkeypatch, launched):
    source = write_llama(tmp_path / "source", tokenizer=True)
    expected = on_cpu(weighbridge.convert, source, "fp8", tmp_path / "out", validation=GENERATION)
    monkeypatch.setattr(parts, "WEIGHTS_PER_PART", 1000)
    monkeypatch.setenv("WEIGHBRIDGE_STORE", str(tmp_path / "store"))
    for _ in range(2):
        found = weighbridge.validate(tmp_path / "out", source, validation=GENERATION)
        assert_alike(found.generation, expected.report.generation)
    assert len(list((tmp_path / "store").glob("*/*"))) == 2  # The states, and the answer.


def assert_alike(found, expected):
    """A GPU adds products in another order, which moves a few inputs to the next code."""
    assert found.streamed == expected.streamed
    assert found.reference_perplexity == pytest.approx(expected.reference_perplexity, rel=1e-4)
    assert found.kl_mean == pytest.approx(
        expected.kl_mean, rel=1e-4 if support.is_interpreting() else 0.2
    )
    assert found.samples[0].reference == expected.samples[0].reference


def test_without_triton_models_run_and_conversion_names_the_extra(
    source, tmp_path, launched, without_triton
):
    expected = on_cpu(weighbridge.convert, source, "fp8", tmp_path / "cpu", validation=GENERATION)
    without_triton()
    found = weighbridge.convert(source, "fp8", tmp_path / "auto", validation=GENERATION)
    assert_alike(found.report.generation, expected.report.generation)
    with pytest.raises(weighbridge.WeighbridgeError, match=r"Triton.*weighbridge\[gpu\]") as raised:
        weighbridge.convert(source, "fp8", tmp_path / "gpu", device="gpu")
    assert raised.value.code == "no_gpu" and not launched


def test_a_full_gpu_fails_a_conversion_clearly(source, tmp_path, launched, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("weighbridge_kernels.gpu.host.upload", full)
    with pytest.raises(weighbridge.WeighbridgeError, match="`device` to `cpu`") as raised:
        weighbridge.convert(source, "fp8", tmp_path / "out", device="gpu")
    assert raised.value.code == "out_of_gpu_memory"
