"""Mistral's own folders. vLLM, which loads both forms, is the judge of names and rows."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weighbridge
from tests.conformance import environments
from tests.conformance.models import write_model
from tests.conformance.parameters import EXACT, Output
from tests.families import releases
from tests.families.vocabularies import SAMPLE
from tests.formats import tiny
from tests.formats.layouts.llama_cpp.outputs import assert_same_tensors, messages
from weighbridge.runner.texts import evaluation_text

_NAMES = """
    language_model.  -  model.embed_tokens tok_embeddings  lm_head output  model. -
    input_layernorm attention_norm  post_attention_layernorm ffn_norm  self_attn attention
    q_a_proj wq_a  q_b_proj wq_b  kv_a_proj_with_mqa wkv_a_with_mqa  kv_b_proj wkv_b
    _a_layernorm _a_norm  q_proj wq  k_proj wk  v_proj wv  o_proj wo  gate_proj w1  down_proj w2
    up_proj w3  mlp.gate. gate.  mlp.experts experts  mlp.shared shared  mlp feed_forward
    block_sparse_moe feed_forward  vision_tower vision_encoder
    multi_modal_projector.linear_1 vision_language_adapter.w_in
    multi_modal_projector.linear_2 vision_language_adapter.w_out
    multi_modal_projector.patch patch  multi_modal_projector.norm pre_mm_projector_norm
"""
_PARAMS = {"dim": 256, "n_layers": 2, "head_dim": 128, "hidden_dim": 512, "vocab_size": 512}
_PARAMS |= {"n_heads": 2, "n_kv_heads": 2, "norm_eps": 1e-6, "rope_theta": 1e4}
_VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "image_size": 1024}
_VISION |= {
    "num_attention_heads": 2,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "adapter_bias": False,
}
_VISION |= {"mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True}


def _stretched(factor, context):
    yarn = {"factor": factor, "original_max_position_embeddings": context, "apply_scale": False}
    return {
        "yarn": yarn,
        "llama_4_scaling": {"original_max_position_embeddings": context, "beta": 0.1},
    }


_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_shared_experts": 1}
_EXPERTS |= {"expert_hidden_dim": 256, "first_k_dense_replace": 1}
CASES = {
    "mistral": {"sliding_window": 4096},
    "mixtral": {
        "moe": {"num_experts": 3, "num_experts_per_tok": 2},
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    "ministral3": _stretched(16, 16384) | {"norm_eps": 1e-5, "rope_theta": 1e6},
    "mistral3+ministral": _stretched(16, 16384)
    | {"norm_eps": 1e-5, "rope_theta": 1e6, "vision_encoder": _VISION},
    "mistral3+small4": _stretched(128, 8192)
    | _LATENT
    | {"v_head_dim": 64, "moe": _EXPERTS, "vision_encoder": _VISION},
}


def write_native(original, folder, params):
    words, tensors = _NAMES.split(), {}
    for name, tensor in tiny.stored_tensors(original).items():
        if tensor.ndim == 3:  # A stack has the gate's rows, and then the up's.
            layers = ["down_proj"] if name.endswith("down_proj") else ["gate_proj", "up_proj"]
            for expert, matrix in enumerate(tensor):
                for layer, rows in zip(layers, matrix.chunk(len(layers)), strict=True):
                    tensors[f"{name.rpartition('.')[0]}.{expert}.{layer}.weight"] = rows
        elif name.endswith((".q_proj.weight", ".k_proj.weight")):
            tensors[name] = tensor.unflatten(0, (2, 2, -1)).transpose(1, 2).flatten(0, 2)
        else:
            tensors[name] = tensor
    for old, new in zip(words[::2], words[1::2], strict=True):
        tensors = {name.replace(old, new.strip("-")): t.clone() for name, t in tensors.items()}
    folder.mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(_PARAMS | params))
    return folder


def logits(folder):
    is_whole = "vision_config" in tiny.read_config(folder)
    auto_class = getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_whole else 'CausalLM'}"
    )
    return tiny.logits(tiny.stock_model(folder, auto_class))


@pytest.mark.parametrize("name", CASES)
def test_a_native_folder_becomes_the_model_that_it_was_made_from(name, tmp_path):
    original = write_model(tmp_path / "original", name)
    native = write_native(original, tmp_path / "native", CASES[name])
    report = weighbridge.convert(
        native, "torch", tmp_path / "out", validation=tiny.WEIGHTS_ONLY
    ).report
    assert not tiny.codes_of(report.findings) and not (tmp_path / "out/params.json").exists()
    assert_same_tensors(*map(tiny.stored_tensors, (tmp_path / "out", original)))
    torch.testing.assert_close(logits(tmp_path / "out"), logits(original))


def test_vllm_holds_the_same_weights_of_both_forms(tmp_path):
    native = write_native(write_model(tmp_path / "original", "mistral"), tmp_path / "native", {})
    result = tiny.convert(native, "torch", tmp_path / "out")
    assert environments.judge("vllm", Output(native, result, EXACT, "")).status == "loads"


@pytest.fixture
def native(tmp_path):
    return write_native(write_model(tmp_path / "original", "mistral"), tmp_path / "native", {})


def change_params(folder, **params):
    file = folder / "params.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | params))


def test_its_own_fp8_is_decoded(native, tmp_path):
    tensors = load_file(file := native / "consolidated.safetensors")
    for name in [name for name in tensors if ".w" in name.removesuffix(".weight")]:
        codes, scale = releases.in_blocks(tensors[name], *tensors[name].shape)
        module = name.removesuffix(".weight")
        tensors |= {name: codes.contiguous(), f"{module}.qscale_weight": scale.reshape(())}
        tensors[f"{module}.qscale_act"] = torch.tensor(0.05)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    change_params(native, quantization={"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"})
    report = weighbridge.validate(native, tmp_path / "original", validation=tiny.WEIGHTS_ONLY)
    assert report.verdict != "fail"
    assert sum(each.encoding == "fp8-tensor" for each in report.tensors) == 14


def test_tekken_serves_as_the_tokenizer(tmp_path):
    original = write_model(
        tmp_path / "original", "mistral", vocab_size=131072, tie_word_embeddings=True
    )
    native = write_native(
        original, tmp_path / "native", {"vocab_size": 131072, "tied_embeddings": True}
    )
    published = environments.packages_of("vllm") / "mistral_common/data/tekken_240911.json"
    shutil.copyfile(published, native / "tekken.json")
    validation = {"tokens": 32, "prompts": [], "enforce": False}
    assert weighbridge.convert(
        native, "fp8", tmp_path / "out", validation=validation
    ).report.generation
    texts = [SAMPLE, *evaluation_text().splitlines()]
    ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert ours(texts).input_ids == environments.ask("vllm", "encode_with_tekken", published, texts)


def test_a_setting_that_the_config_cannot_hold_warns(native):
    change_params(native, attention_sinks=4)
    assert "attention_sinks" in messages(
        plan := weighbridge.plan(native, "fp8"), "from_native_files"
    )
    assert "from_native_files" in tiny.codes_of(plan.findings)


@pytest.mark.parametrize(
    ("params", "words"), [({"dim": "wide"}, "`dim`"), ({"head_dim": 96}, "heads of 96")]
)
def test_wrong_params_are_named(params, words, native):
    change_params(native, **params)
    with pytest.raises(weighbridge.WeighbridgeError, match=words):
        weighbridge.plan(native, "fp8")
