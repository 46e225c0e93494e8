"""At level `weights` and with no reference, names and shapes are held to the model's class."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import weighbridge
from scripts.class_facts.__main__ import serialized
from scripts.class_facts.learning import learn
from tests.families.meta_models import build, headers, saved_state
from tests.mutations.families import FAMILIES, write_family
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
from weighbridge.families.class_facts import facts_of
from weighbridge.quality.names_and_shapes import check_names_and_shapes

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = ["qwen3_moe", "qwen2_5_vl", "t5", "whisper", "bert", "vit", "FluxTransformer2DModel"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {family: write_family(tmp_path_factory.mktemp("saved"), family) for family in KINDS}


@pytest.fixture(params=KINDS)
def model(request, saved, tmp_path):
    return copy_of(saved[request.param], tmp_path.name + "-model")


def alone(folder):
    return weighbridge.validate(folder, validation=WEIGHTS)


def largest_in_a_layer(tensors):
    inside = [
        name
        for name in tensors
        if ".0." in name and "experts" not in name and tensors[name].ndim == 2
    ]
    return max(sorted(inside), key=lambda name: tensors[name].numel())


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "policy.net."])
def test_a_stray_prefix_is_named(model, prefix):
    edit_tensors(model, lambda tensors: {prefix + name: t for name, t in tensors.items()})
    first = alone(model).findings[0]
    assert (first.severity, first.code) == ("fail", "wrapped_names")
    assert prefix in first.message


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda tensors, name: tensors.pop(name), "missing_tensor"),
        (lambda tensors, name: tensors.update({name: torch.empty(0)}), "wrong_shape"),
        (lambda tensors, name: tensors.update({name: tensors[name][1:]}), "wrong_shape"),
        (
            lambda t, name: t.update({name.replace(".weight", ".base_layer.weight"): t.pop(name)}),
            "wrapped_names",
        ),
    ],
)
def test_a_tensor_that_the_class_cannot_load_is_named(model, damage, code):
    edit_tensors(model, lambda tensors: damage(tensors, largest_in_a_layer(tensors)))
    report = alone(model)
    assert complaints(report) == {("fail", code)}
    assert statuses(report)["structure"] == "fail"


def test_the_class_itself_overrules_a_fact_that_does_not_hold(tmp_path):
    odd = {"hidden_size": 32, "num_attention_heads": 3, "intermediate_size": 48, "vocab_size": 320}
    folder = write_family(tmp_path, "llama")
    config = transformers.Olmo2Config(num_hidden_layers=1, eos_token_id=[2, 4], **odd)
    transformers.Olmo2ForCausalLM(config).save_pretrained(folder)
    assert complaints(alone(folder)) == {("fail", "wrong_shape")}
    report = weighbridge.validate(folder, validation=QUICK)
    assert statuses(report)["structure"] == statuses(report)["loading"] == "pass"
    assert report.verdict != "fail"


def test_our_own_output_is_held_to_its_class_too(tmp_path):
    source = write_family(tmp_path / "source", "qwen2_5_vl")
    edit_tensors(source, lambda tensors: {n: t for n, t in tensors.items() if "visual" not in n})
    report = report_of(source, "fp8")
    assert report.verdict == "fail" and "visual" in report.findings[0].message


def test_an_expert_that_is_missing_is_noticed(tmp_path):
    source = write_family(tmp_path / "source", "mixtral")
    edit_tensors(
        source,
        lambda tensors: {
            n: t for n, t in tensors.items() if "1.block_sparse_moe.experts.2." not in n
        },
    )
    assert "experts.2" in alone(source).findings[0].message


def test_a_head_may_be_left_out_only_if_it_is_tied(tmp_path):
    source = write_family(tmp_path / "source", "llama")
    assert alone(source).verdict == "pass"
    edit_json(source / "config.json", tie_word_embeddings=False)
    assert [f.tensor for f in alone(source).findings] == ["lm_head.weight"]


def test_a_head_that_is_said_to_be_tied_must_be(tmp_path):
    original = write_family(tmp_path / "original", "qwen3")
    copy = copy_of(original)
    edit_json(copy / "config.json", tie_word_embeddings=True)
    assert complaints(alone(copy)) == {("warn", "head_not_tied")}
    edit_tensors(copy, lambda tensors: tensors.pop("lm_head.weight"))
    report = weighbridge.validate(copy, original, validation=WEIGHTS)
    assert (report.verdict, report.findings[0].tensor) == ("fail", "lm_head.weight")


def test_a_tied_head_may_be_stored_on_either_side(tmp_path):
    original = write_family(tmp_path / "original", "llama")
    copy = copy_of(original)
    edit_tensors(copy, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    for pair in ((copy, original), (original, copy)):
        assert weighbridge.validate(*pair, validation=WEIGHTS).verdict == "pass"


def test_a_model_with_its_own_code_is_not_rejected_for_differing_from_the_stock_class(tmp_path):
    source = write_family(tmp_path / "source", "llama")
    edit_json(source / "config.json", auto_map={"AutoModel": "own.Own"})
    (source / "own.py").touch()
    edit_tensors(source, lambda tensors: tensors.pop("model.norm.weight"))
    report = report_of(source, "fp8", QUICK)
    assert (report.verdict, statuses(report)["model"]) == ("warn", "not_run")


@pytest.mark.parametrize(
    "settings",
    [
        {"vocab_size": 12_000_000},
        {"num_hidden_layers": 10**9},
        {"num_hidden_layers": 50_000},
        {"num_local_experts": 90_000},
    ],
)
@pytest.mark.parametrize("saved_by", ["5.0.0", "99.0.0"])
def test_a_config_that_asks_for_far_too_much_is_rejected_unbuilt(tmp_path, settings, saved_by):
    """For a checkpoint from a newer library, only building the class on the meta device decides."""
    source = write_family(tmp_path / "source", "mixtral")
    edit_json(source / "config.json", transformers_version=saved_by, **settings)
    report = report_of(source, "fp8", QUICK)
    assert (report.verdict, statuses(report)["model"]) == ("fail", "not_run")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_stored_facts_are_those_of_the_installed_classes(family):
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
    stored = facts_of(headers({}, {"model_type": family}))
    learned = json.loads(serialized(learn(model_class)))
    assert learned == json.loads(serialized(stored)), "run `python -m scripts.class_facts`"


def test_no_healthy_causal_model_contradicts_the_facts():
    """These configs differ from the studied ones in depth, experts and tying."""
    wrong = {}
    for family in sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)[
        ::5
    ]:
        model = build(family)
        config = model.config.to_dict() | {"architectures": [type(model).__name__]}
        if findings := check_names_and_shapes(headers(saved_state(model), config)):
            wrong[family] = findings[0].message
    assert wrong == {}


def test_level_weights_imports_no_torch_even_to_compare_configs_and_tokenizers(tmp_path):
    original = write_family(tmp_path / "original", "llava")
    copy = copy_of(original)
    edit_json(
        copy / "config.json",
        lambda config: (
            config["vision_config"].pop("hidden_act") and config.update(projector_hidden_act="relu")
        ),
    )
    edit_json(copy / "tokenizer.json", normalizer=None)
    edit_json(copy / "preprocessor_config.json", do_normalize=False)
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    program = (
        "import sys, weighbridge\n"
        "report = weighbridge.validate(*sys.argv[1:], validation={'level': 'weights'})\n"
        "print(*sorted(f.code for f in report.findings), 'transformers' in sys.modules)"
    )
    command = [sys.executable, "-c", program, copy, original]
    done = subprocess.run(
        command, capture_output=True, text=True, env={"PYTHONPATH": str(tmp_path)}
    )
    assert done.stdout == "config_differs processor_differs tokenizer_differs False\n", done.stderr


def test_every_family_of_the_mutation_test_has_facts():
    for family in FAMILIES:
        key = "_class_name" if family[0].isupper() else "model_type"
        assert facts_of(headers({}, {key: family})), family


def without(word):
    return lambda tensors: {name: t for name, t in tensors.items() if word not in name}


@pytest.mark.parametrize(
    ("family", "settings", "lost"),
    [
        ("roberta", {}, "classifier"),
        ("vit", {}, "classifier"),
        ("qwen3_moe", {}, "layers.0.mlp.experts"),
        ("deepseek_v3", {}, "shared_experts"),
        ("deepseek_v3", {}, "correction_bias"),
        ("granite", {"mlp_bias": True}, "proj.bias"),
        ("wav2vec2", {}, "layers.1.feed_forward"),
        ("FluxTransformer2DModel", {}, "ff.net.2"),
    ],
)
def test_a_loss_in_a_head_or_in_a_part_that_few_layers_have_is_named(
    tmp_path, family, settings, lost
):
    folder = write_family(tmp_path, family, **settings)
    assert complaints(alone(folder)) == set()
    edit_tensors(folder, without(lost))
    report = alone(folder)
    assert complaints(report) == {("fail", "missing_tensor")}
    assert lost in report.findings[0].tensor


def test_experts_under_two_prefixes_are_warned_of(tmp_path):
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    folder = write_family(tmp_path, "qwen3_moe")
    edit_tensors(folder, lambda tensors: tensors.update({f"model.{name}": tensors.pop(name)}))
    assert complaints(alone(folder)) == {("warn", "wrapped_names")}


def test_a_head_is_held_to_the_number_of_labels(tmp_path):
    folder = write_family(tmp_path, "roberta", num_labels=4)
    edit_json(folder / "config.json", id2label={"0": "no", "1": "maybe", "2": "yes"}, label2id={})
    assert complaints(alone(folder)) == {("fail", "wrong_shape")}


@pytest.mark.parametrize(
    ("family", "settings", "said"),
    [
        ("granite", {"mlp_bias": True}, {"mlp_bias": False}),
        ("qwen3", {}, {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
    ],
)
def test_a_tensor_that_the_config_leaves_no_place_for_is_warned_of(
    tmp_path, family, settings, said
):
    folder = write_family(tmp_path, family, **settings)
    edit_json(folder / "config.json", **said)
    _, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    report = alone(folder)
    assert complaints(report) == {("warn", "unused_tensors")}
    assert report.findings[0].tensor in loading["unexpected_keys"]


def test_the_heads_of_pretraining_may_be_dropped(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 50}
    original, copy = tmp_path / "original", tmp_path / "copy"
    transformers.BertForPreTraining(transformers.BertConfig(**sizes)).save_pretrained(original)
    edit_json(original / "config.json", architectures=["BertForMaskedLM"])
    transformers.AutoModelForMaskedLM.from_pretrained(original).save_pretrained(copy)
    report = weighbridge.validate(copy, original, validation=WEIGHTS)
    assert report.verdict == "pass" and "pooler" in report.findings[0].message


@pytest.mark.parametrize(("family", "head"), [("gemma2", "lm_head"), ("whisper", "proj_out")])
def test_a_head_that_is_tied_by_default_must_not_differ(tmp_path, family, head):
    folder = write_family(tmp_path, family)
    edit_json(folder / "config.json", lambda config: config.pop("tie_word_embeddings"))
    edit_tensors(folder, lambda tensors: tensors | {f"{head}.weight": torch.ones(320, 32)})
    assert complaints(alone(folder)) == {("warn", "head_not_tied")}


def test_a_t5_whose_head_is_its_own_must_store_it(tmp_path):
    folder = write_family(tmp_path, "t5")
    edit_json(folder / "config.json", tie_word_embeddings=False)
    assert complaints(alone(folder)) == {("warn", "missing_tensor")}
