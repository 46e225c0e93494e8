import json

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

import weighbridge
from tests.formats.containers.gguf.files import Contents, Type, fixture
from tests.formats.layouts.llama_cpp.outputs import (
    assert_same_tensors,
    convert,
    messages,
    refusal,
    stored,
)
from weighbridge.torch.loading import load_state_dict


@torch.no_grad()
def prediction(folder):
    class_name = json.loads((folder / "config.json").read_text())["_class_name"]
    model, loading = getattr(diffusers, class_name).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values()), loading
    config, step = model.float().config, torch.tensor([0.5])
    torch.manual_seed(0)
    if class_name.startswith("ZImage"):
        image, text = torch.randn(config.in_channels, 1, 8, 8), torch.randn(5, config.cap_feat_dim)
        return model([image], step, [text])[0][0]
    inputs = {
        "hidden_states": torch.randn(1, 16, config.in_channels),
        "encoder_hidden_states": torch.randn(1, 5, config.joint_attention_dim),
        "timestep": step,
    }
    if class_name.startswith("Qwen"):
        return model(**inputs, img_shapes=[[(1, 4, 4)]])[0]
    axes = len(config.axes_dims_rope)
    if config.guidance_embeds:
        inputs |= {"guidance": step, "pooled_projections": torch.randn(1, 24)}
    return model(**inputs, img_ids=9 * torch.rand(16, axes), txt_ids=9 * torch.rand(5, axes))[0]


def assert_same_model(folder, original):
    assert_same_tensors(stored(folder), stored(original))
    assert torch.equal(prediction(folder), prediction(original))


def test_flux2_gets_its_widths_from_its_tensors(tmp_path):
    report = convert(fixture("dit_flux2/model.gguf"), tmp_path, validation={})
    assert report.verdict == "pass"
    assert "axes_dims_rope" in messages(report, "inferred_value")
    assert_same_model(tmp_path, fixture("dit_flux2/diffusers"))


@pytest.mark.parametrize("case", ["dit_qwen_image", "dit_z_image"])
def test_a_config_that_shapes_leave_open_must_be_given(case, tmp_path):
    source, original = fixture(f"{case}/model.gguf"), fixture(f"{case}/diffusers")
    report = convert(source, tmp_path / "bare")
    assert report.verdict == "warn"
    assert "`config_from` is needed" in messages(report, "missing_config")
    assert not (tmp_path / "bare/config.json").exists()
    assert (tmp_path / "bare/diffusion_pytorch_model.safetensors").exists()
    assert_same_tensors(stored(tmp_path / "bare"), stored(original))
    assert convert(source, tmp_path / "given", config_from=original).verdict == "pass"
    assert_same_model(tmp_path / "given", original)


def random_model(class_name, folder, **config):
    torch.manual_seed(0)
    model = getattr(diffusers, class_name)(**config).to(torch.bfloat16)
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.1)
    model.save_pretrained(folder)
    return model.state_dict()


def saved(tensors, path):
    contents = Contents()
    for name, tensor in tensors.items():
        contents.put(name, tensor.float().numpy(), Type.BF16 if tensor.ndim > 1 else Type.F32)
    return contents.save(path)


def test_qwen_image_with_the_published_head_size_needs_no_config(tmp_path):
    sizes = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 24}
    tensors = random_model("QwenImageTransformer2DModel", tmp_path / "original", **sizes)
    convert(saved(tensors, tmp_path / "model.gguf"), tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "original")


def test_z_image_with_the_published_head_size_needs_no_config(tmp_path):
    sizes = {"dim": 128, "n_heads": 1, "n_kv_heads": 1, "n_layers": 2, "cap_feat_dim": 24}
    tensors = {}
    for name, tensor in random_model("ZImageTransformer2DModel", tmp_path / "hf", **sizes).items():
        name = name.removeprefix("all_").replace(".2-1", "").replace("to_out.0", "out")
        name = name.replace("norm_q", "q_norm").replace("norm_k", "k_norm")
        for part in ("to_q", "to_k", "to_v"):
            name = name.replace(part, "qkv")
        tensors[name] = torch.cat([tensors[name], tensor]) if name in tensors else tensor
    tensors["norm_final.weight"] = torch.ones(128)
    convert(saved(tensors, tmp_path / "model.gguf"), tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "hf")


def flux1_tensors(width):
    """Under Black Forest Labs' names. Inputs are 384 wide, as in Flux.1 Fill."""
    layers = {"img_in": (1, 384), "txt_in": (1, 32), "time_in.in_layer": (1, 256)}
    layers |= {"guidance_in.in_layer": (1, 256), "vector_in.in_layer": (1, 24)}
    layers |= {f"{name}_in.out_layer": (1, width) for name in ("time", "guidance", "vector")}
    layers |= {
        "final_layer.adaLN_modulation.1": (2, width),
        "final_layer.linear": (64 / width, width),
    }
    single = {"modulation.lin": (3, width), "linear1": (7, width), "linear2": (1, 5 * width)}
    layers |= {f"single_blocks.0.{name}": shape for name, shape in single.items()}
    double = {"mod.lin": (6, width), "attn.qkv": (3, width), "attn.proj": (1, width)}
    double |= {"mlp.0": (4, width), "mlp.2": (1, 4 * width)}
    norms = ["single_blocks.0"]
    for stream in ("img", "txt"):
        layers |= {f"double_blocks.0.{stream}_{name}": shape for name, shape in double.items()}
        norms.append(f"double_blocks.0.{stream}_attn")
    shapes = {f"{n}.norm.{part}_norm.scale": (128,) for n in norms for part in ("query", "key")}
    for name, (rows, columns) in layers.items():
        shapes[f"{name}.bias"] = (int(rows * width),)
        shapes[f"{name}.weight"] = (int(rows * width), columns)
    torch.manual_seed(0)
    return {name: (0.1 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}


def test_flux1_has_the_tensors_that_diffusers_own_converter_gives(tmp_path, monkeypatch):
    tensors = flux1_tensors(256)
    convert(saved(tensors, tmp_path / "model.gguf"), tmp_path / "out")
    # The converter cuts `linear1` at multiples of the published width, 3072.
    split = torch.split
    monkeypatch.setattr(
        torch, "split", lambda t, sizes, dim: split(t, [s // 12 for s in sizes], dim)
    )
    expected = convert_flux_transformer_checkpoint_to_diffusers(tensors)
    monkeypatch.undo()
    assert_same_tensors(stored(tmp_path / "out"), expected)
    assert prediction(tmp_path / "out").shape == (1, 16, 64)


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "net."])
def test_a_prefix_is_stripped_and_other_parts_are_set_aside(prefix, tmp_path):
    contents = Contents.of("dit_flux2/model.gguf")
    contents.tensors = {prefix + name: tensor for name, tensor in contents.tensors.items()}
    contents.put("vae.decoder.conv.weight", np.ones((2, 2, 2, 3, 3)))
    report = convert(contents.save(tmp_path / "model.gguf"), tmp_path / "out")
    assert_same_tensors(stored(tmp_path / "out"), stored(fixture("dit_flux2/diffusers")))
    assert "vae.decoder.conv.weight" in messages(report, "tensors_set_aside")


def test_lost_axes_of_size_one_are_restored_and_no_other_mismatch_is(tmp_path):
    contents = Contents.of("dit_z_image/model.gguf")
    for name in ("x_pad_token", "cap_pad_token"):
        contents.put(name, contents.values(name)[0])
    found = load_state_dict(contents.save(tmp_path / "flat.gguf"))
    assert_same_tensors(found, stored(fixture("dit_z_image/diffusers")))
    contents.put("x_pad_token", contents.values("x_pad_token").reshape(2, 16))
    error = refusal(contents.save(tmp_path / "wrong.gguf"))
    assert error.code == "wrong_shape"
    assert "x_pad_token is [2, 16]" in error.message


@pytest.mark.parametrize("packed", [False, True])
def test_orig_shape_is_applied_before_rows_are_cut(packed, tmp_path):
    contents = Contents.of("dit_flux2/model.gguf")
    names = ["double_blocks.0.img_attn.qkv.weight", "final_layer.adaLN_modulation.1.weight"]
    flat = Contents.of("dit_flux2/model.gguf")
    for name, kind in zip(names, (Type.TQ2_0, Type.Q4_0), strict=True):
        shape = contents.values(name).shape
        flat.put(name, contents.values(name).reshape(-1, 256), kind)
        flat.metadata[f"comfy.gguf.orig_shape.{name}"] = list(shape)
        contents.put(name, flat.values(name).reshape(shape))
    convert(
        flat.save(tmp_path / "flat.gguf"), tmp_path / "out", {"packed": packed, "dtype": "float32"}
    )
    expected = load_state_dict(contents.save(tmp_path / "plain.gguf"), dtype=torch.float32)
    assert_same_tensors(load_state_dict(tmp_path / "out", dtype=torch.float32), expected)
    assert ("norm_out.linear.qweight" in stored(tmp_path / "out")) == packed


def test_a_missing_block_is_named(tmp_path):
    contents = Contents.of("dit_flux2/model.gguf")
    contents.tensors = {
        name.replace("single_blocks.0", "single_blocks.1"): t
        for name, t in contents.tensors.items()
    }
    with pytest.raises(weighbridge.WeighbridgeError, match=r"lacks single_blocks\.0\.linear1"):
        weighbridge.open_checkpoint(contents.save(tmp_path / "model.gguf"))
