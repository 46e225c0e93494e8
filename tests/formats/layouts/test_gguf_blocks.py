"""Blocks kept as `qweight`: in a stored output, and from `iter_weights`."""

import json
import subprocess
import sys

import gguf
import pytest
import torch
import transformers
from torch import nn

import weighbridge
from tests.formats.containers.gguf.files import Contents, Type, fixture, relabel, tiny_llama
from tests.formats.layouts.llama_cpp.outputs import assert_same_tensors, convert, refusal, stored
from tests.models import write_llama
from weighbridge.checkpoint.views import Reshaped
from weighbridge.formats.layouts import gguf_blocks as packed
from weighbridge.torch.loading import iter_weights, load_state_dict

MIXED = "llama_mixed_quant/model.gguf"


def decoded_by_gguf(tensors):
    plain = {}
    for name, tensor in tensors.items():
        if name.endswith(".qweight"):
            kind = Type(int(tensors[f"{name}_type"]))
            values = gguf.dequantize(tensor.view(torch.uint8).numpy(), kind)
            plain[name.removesuffix("qweight") + "weight"] = torch.from_numpy(values)
        elif not name.endswith(".qweight_type"):
            plain[name] = tensor.float()
    return plain


def assert_types_come_first(names):
    is_type = [name.endswith(".qweight_type") for name in names]
    assert is_type[0]
    assert is_type == sorted(is_type, reverse=True)


@pytest.mark.parametrize("container", ["safetensors", "pt"])
@pytest.mark.parametrize("case", [MIXED, "qwen3_moe/model.gguf", "llama_bigendian/model-q8_0.gguf"])
def test_packed_blocks_are_the_models_weights(case, container, tmp_path):
    report = convert(fixture(case), tmp_path, {"packed": True, "container": container})
    assert all(tensor.exact for tensor in report.tensors)
    if container == "pt":
        tensors = torch.load(tmp_path / "model.pt", weights_only=True, mmap=True)
        assert_types_come_first(tensors)
    else:
        tensors = stored(tmp_path)
    expected = load_state_dict(fixture(case), dtype=torch.float32)
    assert_same_tensors(decoded_by_gguf(tensors), expected)
    assert_same_tensors(load_state_dict(tmp_path, dtype=torch.float32), expected)
    assert_same_tensors(dict(iter_weights(fixture(case), packed=True)), tensors)


def test_a_packed_model_is_run_and_transformers_does_not_take_it_for_a_plain_one(tmp_path):
    report = convert(fixture(MIXED), tmp_path, {"packed": True}, validation={"tokens": 32})
    assert report.generation.kl_mean == 0
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_packed_blocks_that_differ_at_all_are_rejected(tmp_path, monkeypatch):
    class OneBitOff(Reshaped):
        def _read(self, start, stop, dtype):
            blocks = super()._read(start, stop, dtype).copy()
            blocks[0, 5] ^= 1
            return blocks

    monkeypatch.setattr(
        packed, "packed_data", lambda t: OneBitOff(t.name, t.blocks.shape, t.blocks)
    )
    with pytest.raises(weighbridge.RejectedError, match="should hold the reference's values"):
        convert(tiny_llama().save(tmp_path / "model.gguf"), tmp_path / "out", {"packed": True})
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_only_the_suffix_is_renamed(tmp_path):
    contents = Contents()
    for name in ("weight_net.weight", "x_pad_token"):
        contents.put(name, torch.randn(2, 32).numpy(), Type.Q8_0)
    convert(
        contents.save(tmp_path / "m.gguf"), tmp_path / "out", {"packed": True, "names": "stored"}
    )
    names = {"weight_net.qweight", "weight_net.qweight_type", "x_pad_token"}
    assert set(stored(tmp_path / "out")) == names


@pytest.mark.parametrize("option", [{"packed": True}, {"names": "stored"}])
def test_ggufs_options_are_refused_for_other_sources(option, tmp_path):
    assert "this is for GGUF" in refusal(write_llama(tmp_path), target=option).message


def module_with(names):
    root = nn.Module()
    for name in names:
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(torch.zeros(1)))
    return root


def fused_like_vllm(names):
    """Attention and feed-forward layers are fused and take blocks; all others are plain."""
    fused = {"to_q": "to_qkv", "to_k": "to_qkv", "to_v": "to_qkv", "w1": "w13", "w3": "w13"}
    fused |= {f"add_{part}_proj": "add_kv_proj" for part in "qkv"} | {"to_out.0": "to_out"}
    for name in names:
        part = next((part for part in fused if f".{part}." in name), None)
        name = name.replace(f".{part}.", f".{fused.get(part)}.")
        if part and name.endswith(".weight"):
            yield from (name.removesuffix("weight") + end for end in ("qweight", "qweight_type"))
        else:
            yield name


@pytest.mark.parametrize("case", ["dit_flux2", "dit_z_image", "dit_qwen_image"])
def test_a_fused_module_gets_blocks_only_where_it_has_a_qweight(case):
    original = stored(fixture(f"{case}/diffusers"))
    pipeline = module_with(f"transformer.{name}" for name in fused_like_vllm(original))
    found = dict(iter_weights(fixture(f"{case}/model.gguf"), pipeline, True, prefix="transformer."))
    assert_types_come_first(found)
    layers = {name.split(".")[-2] for name in found if name.endswith(".qweight")}
    assert {"to_q", "to_k", "to_v", "to_out"} <= layers
    assert layers - {"to_q", "to_k", "to_v", "to_out"} in (
        {"w1", "w3"},
        {"add_q_proj", "add_k_proj", "add_v_proj"},
    )
    expected = {name.replace("to_out.0", "to_out"): t.float() for name, t in original.items()}
    assert_same_tensors(decoded_by_gguf(found), expected)


def test_a_stock_module_gets_decoded_weights_even_for_its_embedding():
    config = transformers.AutoConfig.from_pretrained(fixture("llama_mixed_quant/hf"))
    model = transformers.AutoModelForCausalLM.from_config(config)
    found = dict(iter_weights(fixture(MIXED), model, packed=True, dtype=torch.float32))
    assert_same_tensors(found, load_state_dict(fixture(MIXED), dtype=torch.float32))
    assert model.load_state_dict(found, strict=False) == (["lm_head.weight"], [])


def test_a_module_that_does_not_match_is_an_error_unless_that_is_waived(tmp_path):
    source = tiny_llama().save(tmp_path / "model.gguf")
    names = list(load_state_dict(source))
    with pytest.raises(weighbridge.WeighbridgeError, match=f"no place for .*{names[0]}"):
        iter_weights(source, module_with(names[1:]))
    with pytest.raises(weighbridge.WeighbridgeError, match=r"nothing for .*extra\.weight"):
        iter_weights(source, module_with([*names, "extra.weight"]))
    with pytest.raises(weighbridge.WeighbridgeError, match="prefix"):
        iter_weights(source, module_with(names), prefix="absent")
    module = module_with(names[2:])
    module.model.add_module("norm", nn.Module())
    module.model.norm.register_buffer("weight", torch.zeros(1))
    assert [name for name, _ in iter_weights(source, module, strict=False)] == names[1:]


def run_command(*words):
    script = "from weighbridge_service.cli import main; import sys; status = main()\n"
    script += "assert not {'torch', 'transformers'} & set(sys.modules); sys.exit(status)"
    return subprocess.check_output([sys.executable, "-c", script, *map(str, words)], text=True)


def test_inspect_describes_even_a_file_with_an_unknown_type(tmp_path):
    path = relabel(tiny_llama().save(tmp_path / "model.gguf"), "blk.0.ffn_up.weight", 99)
    found = json.loads(run_command("inspect", path, "--json"))
    assert (found["format"], found["family"], found["parameters"]) == ("gguf", "llama", 30912)
    assert found["types"][0] == {"type": "Q8_0", "tensors": 7, "parameters": 26624, "bytes": 28288}
    assert found["metadata"]["llama.attention.layer_norm_rms_epsilon"] == 1e-5
    assert "blk.0.ffn_up.weight has the ggml type 99" in found["obstacle"]


def test_inspect_describes_safetensors_for_people(tmp_path):
    shown = run_command("inspect", write_llama(tmp_path), "--tensors")
    for word in ("safetensors", "llama", "bfloat16", "16.00", "model.norm.weight"):
        assert word in shown


def test_a_gguf_is_converted_and_checked_without_torch(tmp_path):
    script = "import sys, weighbridge; weighbridge.convert(sys.argv[1], 'torch', sys.argv[2])\n"
    script += "assert not {'torch', 'transformers'} & set(sys.modules)"
    source = tiny_llama().save(tmp_path / "model.gguf")
    subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"], check=True)
