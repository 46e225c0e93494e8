"""Our FP8 checkpoints, opened by the safetensors package and by stock transformers."""

import hashlib
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama
from weighbridge.runner.models import load_model
from weighbridge.torch.arrays import to_torch

SCALE_WEIGHT = {"format": "fp8", "layout": "scale-weight"}
LAYER = "model.layers.0"


def stored_tensors(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    files = {name: load_file(folder / name) for name in set(index["weight_map"].values())}
    tensors = {name: files[file][name] for name, file in index["weight_map"].items()}
    assert len(tensors) == sum(map(len, files.values()))
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    return tensors


def torch_codes(weight, scale):
    return (to_torch(weight).float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"granularity": "tensor", "max_shard_size": "20kB"}),
        (False, {"activations": "none", "quantize_lm_head": True}),
        (False, {"skip": ["*.layers.1", "re:.*down_proj$"]}),
    ],
)
def test_transformers_gives_the_logits_of_our_qdq_model(tmp_path, tied, options):
    source, output = write_llama(tmp_path / "source", tied=tied, shards=3), tmp_path / "out"
    weighbridge.convert(source, {"format": "fp8", **options}, output)
    stock, loading = transformers.AutoModelForCausalLM.from_pretrained(
        output, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values())
    ours = load_model(weighbridge.open_checkpoint(output), torch.device("cpu")).module
    plain = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = torch.arange(3, 51).unsqueeze(0)
    with torch.no_grad():
        stock_logits, our_logits, plain_logits = (m(tokens).logits for m in (stock, ours, plain))
    assert (our_logits - stock_logits).norm() < 0.02 * (our_logits - plain_logits).norm()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_per_channel_codes_equal_torch_s(tmp_path, dtype):
    random = np.random.default_rng(0)
    tensors = llama_tensors(dtype=dtype) | {
        "many_bands.weight": random.normal(size=(1500, 1001)).astype(dtype),
        "odd_size.weight": random.normal(size=(6, 7)).astype(dtype),
    }
    source = write_checkpoint(tmp_path / "source", tensors, llama_config())
    weighbridge.convert(source, "fp8", tmp_path / "out")
    stored = stored_tensors(tmp_path / "out")
    for name, weight in tensors.items():
        if weight.ndim == 1 or "embed" in name or "lm_head" in name:
            assert_same_bits(stored[name], to_torch(weight))
            continue
        scale = to_torch(weight).float().abs().amax(1, keepdim=True) / 448
        assert_same_bits(stored[f"{name}_scale"], scale)
        assert_same_bits(stored[name], torch_codes(weight, scale))


def test_a_fused_group_shares_its_scale_and_its_shard(llama, tmp_path):
    target = {"format": "fp8", "granularity": "tensor", "max_shard_size": 1}
    weighbridge.convert(llama, target, tmp_path / "out")
    stored, tensors = stored_tensors(tmp_path / "out"), llama_tensors()
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    for group in ([f"self_attn.{p}_proj" for p in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]):
        names = [f"{LAYER}.{member}.weight" for member in group]
        scale = max(to_torch(tensors[name]).float().abs().max() for name in names) / 448
        assert [stored[f"{name}_scale"].tolist() for name in names] == [[scale.item()]] * len(names)
        assert len({index["weight_map"][name] for name in names}) == 1


def test_scale_weight_layout(llama, tmp_path):
    weighbridge.convert(llama, SCALE_WEIGHT | {"max_shard_size": "30kB"}, tmp_path / "out")
    stored = stored_tensors(tmp_path / "out")
    scales = load_file(tmp_path / "out/scales.safetensors")
    for name, weight in llama_tensors().items():
        if weight.ndim == 1 or "embed" in name:
            assert_same_bits(stored[name], to_torch(weight))
            continue
        scale = (to_torch(weight).float().abs().max() / 224).bfloat16()
        scale_name = name.replace(".weight", ".scale_weight")
        torch.testing.assert_close(stored[scale_name], scale, rtol=0, atol=0)
        torch.testing.assert_close(scales.pop(scale_name), scale, rtol=0, atol=0)
        assert_same_bits(stored[name], torch_codes(weight, scale.float()))
    assert not scales


def test_transformers_refuses_the_scale_weight_layout_that_it_would_misread(llama, tmp_path):
    weighbridge.convert(llama, SCALE_WEIGHT, tmp_path / "out")
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("target", ["fp8", SCALE_WEIGHT])
def test_zero_rows_and_tensors_are_ordinary(tmp_path, target):
    tensors = llama_tensors()
    tensors[f"{LAYER}.mlp.down_proj.weight"][:] = 0
    tensors[f"{LAYER}.self_attn.o_proj.weight"][3] = 0
    source = write_checkpoint(tmp_path / "source", tensors, llama_config())
    report = weighbridge.convert(source, target, tmp_path / "out").report
    assert {each.code for each in report.findings if each.severity != "info"} <= {"no_runtime"}
    for name, tensor in stored_tensors(tmp_path / "out").items():
        assert tensor.float().isfinite().all()
        assert "scale" not in name or (tensor > 0).all()


def test_fp8_converts_back_to_what_compressed_tensors_decodes(llama, tmp_path):
    weighbridge.convert(llama, "fp8", tmp_path / "fp8")
    weighbridge.convert(
        tmp_path / "fp8", {"format": "torch", "dtype": "float32"}, tmp_path / "back"
    )
    decoded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "fp8",
        dtype=torch.float32,
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
    ).state_dict()
    for name, tensor in stored_tensors(tmp_path / "back").items():
        torch.testing.assert_close(tensor, decoded[name], rtol=0, atol=0)
    assert "quantization_config" not in json.loads((tmp_path / "back/config.json").read_text())


def test_the_plan_and_the_manifest_describe_the_files(llama, tmp_path):
    target = {"format": "fp8", "max_shard_size": "50kB"}
    plan = weighbridge.plan(llama, target)
    output = weighbridge.convert(llama, target, tmp_path / "out").output
    on_disk = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in on_disk.items()}
    assert {file.name: file.sha256 for file in output.files} == hashes
    assert [file.size for file in plan.files] == [len(on_disk[file.name]) for file in plan.files]
    manifest = json.loads(on_disk.pop("weighbridge-manifest.json"))
    assert {f["name"]: f["sha256"] for f in manifest["files"]} == {n: hashes[n] for n in on_disk}
    assert sum(tensor.action == "quantize" for tensor in plan.tensors) == 14


def test_any_thread_count_gives_the_same_bytes_and_imports_no_torch(tmp_path):
    large = {"large.weight": np.random.default_rng(0).normal(size=(4000, 999)).astype(np.float16)}
    source = write_checkpoint(tmp_path / "source", llama_tensors() | large, llama_config())
    script = """
import os, sys, weighbridge
for threads in "15":
    os.environ["WEIGHBRIDGE_THREADS"] = threads
    weighbridge.convert(sys.argv[1], "fp8", f"{sys.argv[2]}/{threads}")
assert not {"torch", "transformers", "boto3"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, source, tmp_path], check=True)
    one, five = ((tmp_path / threads / "model.safetensors").read_bytes() for threads in "15")
    assert one == five
