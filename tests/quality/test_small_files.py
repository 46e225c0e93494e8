"""Settings, tokenizers and side files, beside the reference's and beside each other."""

import json

import pytest
import torch
import transformers

import weighbridge
from tests.mutations.families import CHAT, VOCABULARY, write_family
from tests.quality.editing import (
    QUICK,
    WEIGHTS,
    complaints,
    copy_of,
    edit_json,
    edit_tensors,
    report_of,
    statuses,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def original(tmp_path, request):
    return write_family(tmp_path / "original", getattr(request, "param", "llama"))


@pytest.fixture
def copy(original):
    return copy_of(original)


def compared(copy, original, validation=WEIGHTS):
    return weighbridge.validate(copy, original, validation=validation)


@pytest.mark.parametrize("original", ["mistral3"], indirect=True)
def test_a_nested_setting_that_falls_back_to_its_default_is_named(original, copy):
    edit_json(
        original / "config.json",
        lambda c: c["text_config"]["rope_parameters"].update(rope_theta=9.0),
    )
    edit_json(copy / "config.json", lambda c: c["text_config"]["rope_parameters"].pop("rope_theta"))
    report = compared(copy, original)
    assert complaints(report) == {("warn", "config_differs")}
    assert "text_config.rope_parameters.rope_theta is 10000, not 9" in report.findings[0].message


def test_other_spellings_defaults_and_training_settings_are_no_difference(original, copy):
    def respell(config):
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        del config["hidden_act"], config["head_dim"]

    edit_json(
        copy / "config.json", respell, attention_dropout=0.1, use_cache=False, made_by="a tool"
    )
    report = compared(copy, original)
    assert report.verdict == "pass" and "made_by" in report.findings[0].message


def test_a_setting_that_changes_the_outputs_is_rejected_beneath_the_gates(original, copy):
    edit_json(copy / "config.json", hidden_act="tanh")
    report = compared(
        copy, original, QUICK | {"gates": {"max_kl_mean": 9, "max_perplexity_ratio": 9}}
    )
    assert ("fail", "settings_change_outputs") in complaints(report)


def test_a_setting_that_changes_no_output_only_warns(original, copy):
    edit_json(copy / "config.json", max_position_embeddings=400)
    assert complaints(compared(copy, original, QUICK)) == {("warn", "config_differs")}


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(None, "fail"), ([2], "fail"), ([2, 4, 3], "warn")],
)
def test_stop_tokens_are_compared_with_the_references(original, copy, stops, expected):
    edit_json(copy / "generation_config.json", eos_token_id=stops)
    assert complaints(compared(copy, original)) == {(expected, "stop_tokens_differ")}


def test_a_model_must_stop_where_its_template_ends_a_turn(original):
    edit_json(original / "generation_config.json", eos_token_id=2)
    report = report_of(original, "fp8")
    assert complaints(report) == {("warn", "stop_tokens_disagree")}
    assert "'<|end|>'" in report.findings[0].message


def test_a_lost_generation_config_is_named_by_its_settings(original, copy):
    edit_json(copy / "config.json", eos_token_id=[2, 4])
    (copy / "generation_config.json").unlink()
    assert "repetition_penalty is 1, not 1.2" in compared(copy, original).findings[0].message


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda t: t.update(decoder=None), ("fail", "tokenizer_differs")),
        (lambda t: t.update(normalizer={"type": "Lowercase"}), ("fail", "tokenizer_differs")),
        (lambda t: t.update(normalizer=None), ("warn", "tokenizer_differs")),
        (lambda t: t["pre_tokenizer"].update(add_prefix_space=True), ("fail", "tokenizer_differs")),
        (lambda t: t["added_tokens"].pop(), ("fail", "tokenizer_differs")),
        (lambda t: t["added_tokens"][-1].update(lstrip=True), ("warn", "tokenizer_differs")),
        (lambda t: t["post_processor"].update(special_tokens={}), ("fail", "invalid_tokenizer")),
    ],
)
def test_each_step_of_the_tokenizer_is_compared(original, copy, change, expected):
    edit_json(copy / "tokenizer.json", change)
    report = compared(copy, original)
    assert expected in complaints(report) and statuses(report)["tokenizer"] == expected[0]


def test_a_tokenizer_that_is_only_saved_again_is_the_same(original, copy):
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(
        copy, save_jinja_files=False
    )
    (copy / "chat_template.jinja").unlink()
    assert json.loads((copy / "tokenizer_config.json").read_text())["chat_template"] == CHAT
    assert compared(copy, original).verdict == "pass"


def test_a_pipeline_that_transformers_rebuilds_when_it_saves_is_the_same(original, copy):
    edit_json(original / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(copy)
    assert json.loads((copy / "tokenizer.json").read_text())["normalizer"] is None
    assert compared(copy, original).verdict == "pass"


def test_tokens_that_were_added_past_the_embedding_are_flagged(original, copy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    tokenizer.add_tokens([f"<new{n}>" for n in range(10)])
    tokenizer.save_pretrained(copy)
    assert complaints(report_of(copy, "fp8")) == {("warn", "ids_past_embedding")}
    assert ("fail", "ids_past_embedding") in complaints(compared(copy, original))


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("special_tokens_map.json", "invalid_json"),
        ("modules.json", "invalid_json"),
        ("video_preprocessor_config.json", "invalid_json"),
        ("tokenizer.json", "invalid_tokenizer"),
    ],
)
def test_a_broken_file_fails_the_candidate_but_only_warns_in_the_reference(
    original, copy, name, code
):
    (copy / name).write_text("{")
    for severity, pair in {"fail": (copy, original), "warn": (original, copy)}.items():
        assert {f.severity for f in compared(*pair).findings if f.code == code} == {severity}


def test_a_template_that_does_not_parse_is_rejected(original):
    (original / "chat_template.jinja").write_text(CHAT.replace("endfor", "end"))
    assert complaints(report_of(original, "fp8")) == {("fail", "chat_template_broken")}


@pytest.mark.parametrize(
    ("original", "name", "code"),
    [
        ("llama", "config.json", "missing_config"),
        ("llava", "preprocessor_config.json", "missing_side_file"),
        ("whisper", "preprocessor_config.json", "missing_side_file"),
        ("bert", "modules.json", "missing_side_file"),
        ("bert", "1_Pooling/config.json", "missing_side_file"),
    ],
    indirect=["original"],
)
def test_a_file_that_a_loader_needs_must_not_be_lost(original, copy, name, code):
    (copy / name).unlink()
    report = compared(copy, original)
    assert complaints(report) == {("fail", code)} and name in report.findings[0].message


@pytest.mark.parametrize("original", ["llava"], indirect=True)
def test_an_image_processor_may_move_into_the_processors_file(original, copy):
    settings = json.loads((copy / "preprocessor_config.json").read_text())
    (copy / "preprocessor_config.json").unlink()
    (copy / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert complaints(compared(copy, original, QUICK)) == set()


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [(VOCABULARY - 9, "pass"), (VOCABULARY + 64, "pass"), (VOCABULARY - 20, "fail")],
)
def test_only_padding_rows_may_be_cut_off_or_added(original, copy, rows, verdict):
    name = "model.embed_tokens.weight"
    edit_tensors(copy, lambda t: t.update({name: torch.cat([t[name], torch.zeros(64, 32)])[:rows]}))
    edit_json(copy / "config.json", vocab_size=rows)
    report = compared(copy, original, QUICK)
    assert bool(complaints(report)) == (verdict == "fail")
    assert verdict == "fail" or report.generation.kl_mean < 1e-6


@pytest.mark.parametrize("original", ["deepseek_v3"], indirect=True)
def test_a_routing_bias_keeps_its_precision(original, copy):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    for folder in (original, copy):
        edit_tensors(folder, lambda tensors: tensors[name].copy_(34.5 + torch.arange(4) / 20))
    assert report_of(original, {"format": "torch", "dtype": "bfloat16"}).verdict == "pass"
    stored = weighbridge.open_checkpoint(original.with_name("out")).tensors
    assert (stored[name].dtype.name, stored["model.norm.weight"].dtype.name) == (
        "float32",
        "bfloat16",
    )
    edit_tensors(copy, lambda tensors: tensors.update({name: tensors[name].bfloat16()}))
    assert complaints(compared(copy, original)) == {("warn", "precision_lost")}


@pytest.mark.parametrize("original", ["llava"], indirect=True)
def test_a_language_model_alone_is_compared_with_that_part_of_the_reference(original, tmp_path):
    whole = transformers.AutoModelForImageTextToText.from_pretrained(original)
    alone = transformers.LlamaForCausalLM(whole.config.text_config)
    alone.model, alone.lm_head = whole.model.language_model, whole.lm_head
    alone.generation_config = whole.generation_config
    alone.save_pretrained(tmp_path / "alone")
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(tmp_path / "alone")
    report = compared(tmp_path / "alone", original, QUICK)
    assert complaints(report) == {("warn", "language_model_only")}
    assert report.generation.kl_mean == 0


@pytest.mark.parametrize("original", ["qwen2"], indirect=True)
def test_stop_tokens_that_fall_back_to_none_are_rejected(original, copy):
    (copy / "generation_config.json").unlink()
    edit_json(copy / "config.json", lambda config: config.pop("eos_token_id"))
    model = transformers.AutoModelForCausalLM.from_pretrained(copy)
    assert model.generation_config.eos_token_id is None
    assert ("fail", "stop_tokens_differ") in complaints(compared(copy, original))


@pytest.mark.parametrize(
    "name",
    ["additional_chat_templates/rag.jinja", "qformer_tokenizer/vocab.txt", "spk_dict.pt", "x.spm"],
)
def test_a_further_file_that_loaders_look_for_must_not_be_lost(original, copy, name):
    (original / name).parent.mkdir(exist_ok=True)
    (original / name).write_text("content")
    (original / "notes.md").write_text("Nothing reads this.")
    [found] = compared(copy, original).findings
    assert (found.severity, found.code, name in found.message) == (
        "warn",
        "missing_side_file",
        True,
    )
    report_of(original, "torch")
    assert (original.with_name("out") / name).exists()


@pytest.mark.parametrize("lost", ["own_model.py", "own_layers.py", "own_words.py"])
def test_code_that_is_named_or_imported_must_be_there(original, lost):
    edit_json(original / "config.json", model_type="own", auto_map={"AutoModel": "own_model.Own"})
    edit_json(original / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own_words.T"]})
    (original / "own_model.py").write_text("from .own_layers import Layer\n")
    (original / "own_layers.py").write_text("from .own_model import Own\n")
    (original / "own_words.py").write_text("")
    assert complaints(compared(original, None)) == set()
    (original / lost).unlink()
    [found] = compared(original, None).findings
    assert (found.severity, lost in found.message) == ("fail", True)


@pytest.mark.parametrize("original", ["bert"], indirect=True)
def test_an_embedder_that_is_saved_again_is_the_same_until_it_gains_a_prompt(original, tmp_path):
    from sentence_transformers import SentenceTransformer

    settings = "config_sentence_transformers.json"
    (original / settings).write_text(json.dumps({"prompts": {"query": "q: "}}))
    saved = tmp_path / "saved"
    SentenceTransformer(str(original)).save(str(saved), create_model_card=False)
    assert complaints(compared(saved, original)) == set()
    edit_json(saved / settings, default_prompt_name="query")
    assert complaints(compared(saved, original)) == {("warn", "side_file_differs")}


def test_an_end_token_at_which_a_model_pools_takes_effect(tmp_path):
    original = write_family(tmp_path / "original", "bert")
    for name in ("modules.json", "model.safetensors"):
        (original / name).unlink()
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.CLIPTextConfig(vocab_size=VOCABULARY, eos_token_id=40, **sizes)
    transformers.CLIPTextModel(config).save_pretrained(original)
    copy = copy_of(original)
    edit_json(copy / "config.json", eos_token_id=2)
    assert ("fail", "settings_change_outputs") in complaints(compared(copy, original, QUICK))
