"""With no reference, a checkpoint's files are held to each other."""

import pytest
import torch

import weighbridge
from tests.mutations.families import CHAT, write_family
from tests.quality.editing import QUICK, WEIGHTS, complaints, edit_json, edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore")

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
FIXED = {"strategy": {"Fixed": 32}, "direction": "Left", "pad_id": 0, "pad_token": "<pad>"}
FIXED |= {"pad_to_multiple_of": None, "pad_type_id": 0}
ENDS_LAST_TURN_OTHERWISE = (
    "{% for m in messages %}{{ m.content }}{{ '</s>' if loop.last else '<eoi>' }}{% endfor %}"
)


def found_in(folder, validation=WEIGHTS):
    return complaints(weighbridge.validate(folder, validation=validation))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("config.json", {"dtype": "float8_e5m2"}, ("warn", "invalid_config")),
        ("config.json", {"architectures": ["FSDPQwen2ForCausalLM"]}, ("warn", "invalid_config")),
        ("config.json", {"model_type": None}, ("warn", "invalid_config")),
        ("config.json", {"rope_parameters": {"rope_type": "yarn"}}, ("fail", "invalid_config")),
        (
            "generation_config.json",
            {"do_sample": True, "temperature": 0},
            ("warn", "invalid_config"),
        ),
        ("tokenizer.json", {"padding": FIXED}, ("warn", "tokenizer_differs")),
    ],
    ids=str,
)
def test_a_setting_that_stops_a_loader_is_named(tmp_path, name, values, expected):
    folder = write_family(tmp_path, "qwen2")
    edit_json(folder / name, **values)
    assert found_in(folder) == {expected}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "chat_template.jinja",
            CHAT.replace("<|end|>", "<|eot|>").replace("<|turn|>", ""),
            {"chat_template_broken"},
        ),
        ("chat_template.jinja", "{{ sep_token + '' }}" + CHAT, {"chat_template_broken"}),
        ("chat_template.jinja", ENDS_LAST_TURN_OTHERWISE, set()),
        ("tokenizer.model", POINTER, {"lfs_pointer"}),
        ("adapter_config.json", "{}", {"transformers_misreads"}),
    ],
    ids=range(5),
)
def test_a_file_must_fit_the_others(tmp_path, name, content, expected):
    folder = write_family(tmp_path, "qwen2")
    (folder / name).write_text(content)
    assert {code for _, code in found_in(folder)} == expected


def test_a_tokenizer_s_settings_need_their_vocabulary(tmp_path):
    (write_family(tmp_path, "qwen2") / "tokenizer.json").unlink()
    assert found_in(tmp_path) == {("warn", "tokenizer_missing")}


def test_a_token_that_only_the_settings_name_needs_a_row(tmp_path):
    folder = write_family(tmp_path, "qwen2", vocab_size=311)
    assert found_in(folder) == set()
    edit_json(folder / "tokenizer_config.json", pad_token="[PAD]")
    assert found_in(folder) == {("warn", "ids_past_embedding")}


def test_the_image_token_is_the_same_in_config_and_tokenizer(tmp_path):
    folder = write_family(tmp_path, "llava")
    edit_json(folder / "tokenizer_config.json", image_token="<image>")
    assert found_in(folder) == set()
    edit_json(folder / "config.json", image_token_index=6)
    assert found_in(folder) == {("warn", "config_mismatch")}


def test_a_tower_that_cannot_take_its_processor_s_pictures_is_warned_of(tmp_path):
    folder = write_family(tmp_path, "llava")
    edit_json(folder / "preprocessor_config.json", crop_size={"height": 42, "width": 42})
    assert found_in(folder, QUICK) == {("warn", "tower_not_run")}


def test_a_head_of_zeros_is_warned_of(tmp_path):
    edit_tensors(write_family(tmp_path, "qwen2"), lambda tensors: tensors["lm_head.weight"].zero_())
    assert found_in(tmp_path) == {("warn", "zeroed_head")}


@pytest.mark.parametrize(("mean", "expected"), [(40, {("warn", "precision_lost")}), (0, set())])
def test_a_narrow_routing_bias_is_warned_of_if_its_values_ran_together(tmp_path, mean, expected):
    folder = write_family(tmp_path, "deepseek_v3", n_routed_experts=16)
    bias = (mean + torch.linspace(-0.1, 0.1, 16)).bfloat16()
    edit_tensors(folder, lambda t: t | {"model.layers.1.mlp.gate.e_score_correction_bias": bias})
    assert found_in(folder) == expected
