"""The many forms that one model may be stored in, and files that are not quite a model."""

import json
from itertools import pairwise

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import weighbridge
from tests.formats.containers.gguf.files import Contents, Type, fixture, relabel, tiny_llama
from tests.formats.layouts.llama_cpp.converters import stand_in
from tests.formats.layouts.llama_cpp.outputs import (
    assert_same_tensors,
    convert,
    messages,
    refusal,
    stored,
)
from tests.formats.layouts.llama_cpp.test_families import write_original
from weighbridge.formats.containers.gguf.types import TYPES
from weighbridge.torch.loading import load_state_dict


def floats_of(path):
    return load_state_dict(path, dtype=torch.float32)


@pytest.fixture
def plain(tmp_path):
    return floats_of(tiny_llama().save(tmp_path / "plain.gguf"))


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_any_alignment_and_version_2_and_any_file_name(alignment, plain, tmp_path):
    path = tiny_llama().save(tmp_path / "sha256-5eed", alignment)
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert_same_tensors(floats_of(path), plain)


def test_a_folder_of_quantizations_lists_them_and_companions_do_not_count(plain, tmp_path):
    folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    tiny_llama().save(folder / "Q8_0/m-Q8_0.gguf", split_max_tensors=4)
    for name in ("mmproj-F16.gguf", "imatrix_unsloth.gguf"):
        (folder / name).write_bytes(b"not a model")
    assert_same_tensors(floats_of(folder), plain)
    tiny_llama().save(folder / "m-Q4_K_M.gguf")
    error = refusal(folder)
    assert error.code == "ambiguous_source"
    assert error.message.endswith(": Q8_0/m-Q8_0-00001-of-00003.gguf, m-Q4_K_M.gguf")


@pytest.mark.parametrize("form", ["whole", "both", "draft layer"])
def test_every_form_of_deepseeks_attention_gives_the_same_model(form, tmp_path):
    original = write_original("deepseek v3", tmp_path / "original")
    contents = Contents.at(stand_in(original).save(tmp_path / "split.gguf"))
    if form == "draft layer":
        contents.metadata |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
        contents.put("blk.2.nextn.eh_proj.weight", np.ones((4, 4)))
    for layer in range(0 if form == "draft layer" else 2):
        whole = stored(original)[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        contents.put(f"blk.{layer}.attn_kv_b.weight", whole.float().numpy(), Type.BF16)
        if form == "whole":
            del contents.tensors[f"blk.{layer}.attn_k_b.weight"]
            del contents.tensors[f"blk.{layer}.attn_v_b.weight"]
    for key in ("key", "value") if form == "whole" else ():
        key = f"deepseek2.attention.{key}_length"
        contents.metadata[key] = contents.metadata.pop(f"{key}_mla")
    assert_same_tensors(load_state_dict(contents.save(tmp_path / "m.gguf")), stored(original))


def test_early_mixtral_files_have_a_tensor_for_each_expert(tmp_path):
    original = write_original("mixtral", tmp_path / "original")
    contents = Contents.at(stand_in(original).save(tmp_path / "stacked.gguf"))
    for name in [name for name in contents.tensors if "_exps" in name]:
        kind, experts = contents.tensors.pop(name)
        for index, blocks in enumerate(experts):
            contents.tensors[name.replace("_exps", f".{index}")] = kind, blocks
    assert_same_tensors(load_state_dict(contents.save(tmp_path / "m.gguf")), stored(original))


def test_fused_experts_are_cut_apart_and_each_has_its_own_scale(tmp_path):
    contents = Contents.of("qwen3_moe/model.gguf")
    contents.metadata = {k: v for k, v in contents.metadata.items() if "tokenizer" not in k}
    names = [f"blk.1.ffn_{part}_exps.weight" for part in ("gate", "up")]
    fused = np.concatenate([contents.values(name) for name in names], axis=1)
    contents.tensors = {n: tensor for n, tensor in contents.tensors.items() if n not in names}
    scales = np.float32([1, 2, 0.5, 8])
    contents.put("blk.1.ffn_gate_up_exps.weight", fused / scales[:, None, None], Type.BF16)
    contents.put("blk.1.ffn_gate_up_exps.scale", scales)
    found = load_state_dict(contents.save(tmp_path / "model.gguf"))
    assert_same_tensors(found, stored(fixture("qwen3_moe/hf")))


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3", "Q2_0"])
def test_newer_types_are_decoded_with_their_sibling_scales(kind, tmp_path):
    contents, name = tiny_llama(), "blk.0.attn_q.weight"
    random = np.random.default_rng(0)
    if kind == "NVFP4":
        contents.tensors[name] = Type.NVFP4, random.integers(0, 127, (64, 36), np.uint8)
        values = contents.values(name)
    elif kind == "F8_E4M3":
        codes = random.normal(0, 50, (64, 64)).astype(ml_dtypes.float8_e4m3fn)
        contents.tensors[name], values = (Type.I8, codes.view(np.int8)), codes.astype(np.float32)
    else:
        blocks = np.tile(np.uint8([0x00, 0x38, *[0b11100100] * 16]), (64, 1))
        values = np.tile(np.float32([-0.5, 0, 0.5, 1]), (64, 16))
        contents.tensors[name] = Type.I8, blocks.view(np.int8)
    expected = tiny_llama()
    expected.put(name, values * np.float32(0.003))
    contents.put("blk.0.attn_q.scale", [0.003])
    contents.put("blk.0.attn_q.input_scale", [7])
    path = contents.save(tmp_path / "model.gguf")
    relabel(path, name, {"NVFP4": 40, "Q2_0": 42, "F8_E4M3": 43}[kind], row_length=64)
    report = convert(path, tmp_path / "out", {"dtype": "float32"})
    assert_same_tensors(stored(tmp_path / "out"), floats_of(expected.save(tmp_path / "f32.gguf")))
    assert "input_scale" in messages(report, "tensors_set_aside")


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K, Type.F16])
def test_blocks_that_the_gguf_package_swapped_decode_as_before(kind, tmp_path, monkeypatch):
    from gguf.scripts import gguf_convert_endian

    contents = tiny_llama(256)
    if kind in (Type.Q4_K, Type.Q6_K):
        known = Contents.of("llama_mixed_quant/model.gguf").tensors.values()
        blocks = next(data for found, data in known if found == kind)
        contents.tensors["blk.0.attn_k.weight"] = kind, np.resize(blocks, (128, blocks.shape[1]))
    else:
        contents.put("blk.0.attn_k.weight", contents.values("blk.0.attn_k.weight"), kind)
    expected = floats_of(path := contents.save(tmp_path / "model.gguf"))
    monkeypatch.setattr("sys.argv", ["swap", str(path), "big"])
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    gguf_convert_endian.main()
    assert gguf.GGUFReader(path).endianess == gguf.GGUFEndian.BIG
    assert_same_tensors(floats_of(path), expected)


@pytest.mark.parametrize("case", ["gpt2", "llama", "qwen3_moe", "dit_flux2"])
def test_a_band_may_start_at_any_row(case):
    for tensor in weighbridge.open_checkpoint(fixture(f"{case}/model.gguf")).tensors.values():
        cuts = [0, *(cut for cut in (3, 3, 21, 37) if cut < tensor.rows), tensor.rows]
        bands = [tensor.read(start, stop) for start, stop in pairwise(cuts)]
        assert np.concatenate(bands).tobytes() == tensor.read().tobytes(), tensor.name


def test_a_float32_tensor_that_needs_its_precision_keeps_it(tmp_path):
    contents = tiny_llama()
    contents.put("output_norm.weight", np.linspace(0.9, 1.1, 64))
    tensors = load_state_dict(contents.save(tmp_path / "model.gguf"))
    assert [name for name, t in tensors.items() if t.dtype != torch.bfloat16] == [
        "model.norm.weight"
    ]


def test_an_unknown_family_is_refused_by_name_but_its_tensors_can_be_had(tmp_path):
    contents = tiny_llama()
    contents.metadata["general.architecture"] = "qwen3next"
    path = contents.save(tmp_path / "model.gguf")
    error = refusal(path)
    assert error.code == "unsupported_family"
    assert "'qwen3next'" in error.message
    convert(path, tmp_path / "out", {"names": "stored", "dtype": "float32"})
    expected = {name: torch.from_numpy(contents.values(name)) for name in contents.tensors}
    assert_same_tensors(stored(tmp_path / "out"), expected)
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(
    ("keys", "tensors", "code", "cause"),
    [
        ({}, {"blk.0.ffn_up.weight": None}, "missing_tensor", "lacks blk.0.ffn_up.weight"),
        ({}, {"blk.0.attn_sinks.weight": (4,)}, "unused_tensor", "blk.0.attn_sinks.weight"),
        ({}, {"blk.0.attn_q.bias": (64,)}, "missing_tensor", "lacks blk.0.attn_k.bias"),
        ({}, {"rope_factors_long.weight": (8,)}, "missing_config", "config_from"),
        ({"llama.block_count": 2**31 - 1}, {}, "missing_tensor", "blk.1.attn_norm"),
        ({"llama.attention.head_count_kv": 4}, {}, "wrong_shape", "blk.0.attn_k.weight"),
        ({"llama.attention.head_count": 0}, {}, "invalid_metadata", "head_count"),
        ({"llama.attention.head_count": [4, 8]}, {}, "invalid_metadata", "one integer"),
        ({"llama.rope.scaling.type": "new"}, {}, "missing_config", "'new'"),
        ({"llama.rope.dimension_count": 8}, {}, "missing_config", "part of a head"),
        ({"prism.hadamard.size": 64}, {}, "unsupported_family", "rotated"),
    ],
)
def test_a_file_that_is_not_quite_its_family_is_refused(keys, tensors, code, cause, tmp_path):
    contents = tiny_llama()
    contents.metadata |= keys
    for name, shape in tensors.items():
        contents.put(name, np.ones(shape)) if shape else contents.tensors.pop(name)
    error = refusal(contents.save(tmp_path / "model.gguf"))
    assert (error.code, cause in error.message) == (code, True), error.message


def test_a_setting_that_the_config_cannot_hold_draws_a_warning(tmp_path):
    contents = tiny_llama()
    contents.metadata |= {"llama.attention.causal": False, "llama.rope.scaling.factor": 2.0}
    report = convert(contents.save(tmp_path / "model.gguf"), tmp_path / "out")
    assert "llama.attention.causal" in messages(report, "unused_metadata")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
    assert config["rms_norm_eps"] == 1e-5


def test_block_sizes_are_those_of_the_gguf_package():
    theirs = {int(kind): (kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    theirs[9] = ("Q8_1", 32, 36)  # gguf 0.19 has 40, from when its two floats were wider.
    ours = {kind.id: (kind.name, kind.block_elements, kind.block_bytes) for kind in TYPES.values()}
    assert theirs.items() <= ours.items()
