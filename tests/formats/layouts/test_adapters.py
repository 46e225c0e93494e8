"""Merges against the adapted models of PEFT itself."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, snapshot_download
from safetensors.torch import load_file, save_file

import weighbridge
from tests.conformance.models import write_model
from tests.families import releases, vocabularies
from tests.formats import tiny
from tests.formats.layouts.llama_cpp.outputs import messages
from tests.makers.packages import PEFT, call, install
from tests.models import write_tokenizer
from weighbridge.contract.file_names import MANIFEST_NAME

IDS = torch.arange(48).mul(7).remainder(250)[None]
WITH_TOWER = {"auto_class": "AutoModelForImageTextToText"}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ALL = {"target_modules": "all-linear"}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TIED = "llama+ragged"

CASES = {
    "plain": ("llama", ALL),
    "pickled": ("llama", ATTENTION | {"as_pickle": True}),
    "rslora": ("llama", ATTENTION | {"use_rslora": True}),
    "patterns": (
        "llama",
        ALL
        | {"rank_pattern": {r"layers\.1\..*q_proj": 2, "q_proj": 8, "proj": 1}}
        | {"alpha_pattern": {"down_proj": 20, "^model.layers.0.self_attn.q_proj": 1}},
    ),
    "some layers": ("llama", ATTENTION | {"layers_to_transform": [1]}),
    "dora": ("llama", ALL | {"use_dora": True}),
    "biases": ("qwen2", ATTENTION | {"lora_bias": True}),
    "trained biases": ("qwen2", ATTENTION | {"bias": "all"}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "embeddings with dora": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": (TIED, {"target_modules": ["lm_head"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": ("llama", ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved tied embedding": (TIED, ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "grown": ("llama", ATTENTION | {"grow": 5, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "grown and tied": (TIED, ATTENTION | {"grow": 5}),
    "grown, one saved": (TIED, ATTENTION | {"grow": 5, "modules_to_save": ["embed_tokens"]}),
    "tokens": (TIED, ATTENTION | {"trainable_token_indices": [7, 0, 21]}),
    "grown tokens": (TIED, ATTENTION | {"grow": 2, "trainable_token_indices": [7, 300, 301]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "single experts": ("qwen3_moe", STACKS | {"rank_pattern": {"gate_up_proj": 2}}),
    "stacked experts": ("qwen3_moe+stacked", STACKS),
    "numbered experts": ("mixtral", STACKS | ATTENTION),
    "experts and router": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "gate"]}),
    "experts after a dense block": ("deepseek_v3", ALL),
    "names that the class lacks": ("minimax_m3_vl", {"target_modules": USUAL} | WITH_TOWER),
    "transposed experts": ("gpt_oss", STACKS),
    "square experts": ("gpt_oss", STACKS | {"target_parameters": ["experts.down_proj"]}),
    "undeclared transposed experts": ("llama4_text", STACKS),
    "experts stored otherwise": ("qwen3_vl_moe", STACKS | WITH_TOWER),
    "experts in three stacks": ("step3p7", STACKS | WITH_TOWER),
    "renamed on loading": ("mistral3", ALL | WITH_TOWER),
    "convolution": ("mistral3", {"target_modules": ["patch_conv", "o_proj"]} | WITH_TOWER),
    "fused on loading": ("minimax_m3_vl", {"target_modules": ["gate_up_proj"]} | WITH_TOWER),
    "language model alone": ("qwen3_5", ALL),
}


def peft(function, *arguments, **options):
    return call(install("peft", *PEFT), f"tests.makers.with_peft.{function}", *arguments, **options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    config = transformers.GPT2Config(
        n_embd=64, n_layer=2, n_head=2, vocab_size=256, bos_token_id=1, eos_token_id=1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(root / "gpt2")
    return lambda name: root / name if (root / name).exists() else write_model(root / name, name)


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    peft("adapt", base("llama"), folder, IDS, **ATTENTION)
    return folder


def merged(source, adapter, folder, target=None, **fields):
    fields = {"validation": tiny.WEIGHTS_ONLY, "adapter": adapter} | fields
    target = target or {"format": "torch", "dtype": "float32"}
    return weighbridge.convert(source, target, folder, **fields).report


@pytest.mark.parametrize("case", CASES)
def test_a_merge_gives_the_logits_of_peft(case, base, tmp_path):
    name, options = CASES[case]
    expected, before = peft("adapt", base(name), tmp_path / "adapter", IDS, **options)
    assert (expected - before).abs().max() > 0.01
    report = merged(base(name), tmp_path / "adapter", tmp_path / "out")
    assert tiny.codes_of(report.findings) <= ({"tokenizer_missing"} if "grow" in options else set())
    auto_class = getattr(transformers, options.get("auto_class", "AutoModelForCausalLM"))
    model, loading = auto_class.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not loading["missing_keys"]
    with torch.no_grad():
        torch.testing.assert_close(model(input_ids=IDS).logits, expected, rtol=1e-3, atol=2e-4)
    if name == TIED:
        stays_tied = case in ("kept tied", "grown and tied", "tokens", "grown tokens")
        assert tiny.read_config(tmp_path / "out")["tie_word_embeddings"] == stays_tied
    if case == "convolution":
        [conv] = (n for n in tiny.stored_tensors(base(name)) if "patch_conv" in n)
        a, b = (
            t for n, t in sorted(load_file(_weights(tmp_path / "adapter")).items()) if "conv" in n
        )
        wanted = tiny.stored_tensors(base(name))[conv] + 1.5 * torch.tensordot(b[..., 0, 0], a, 1)
        torch.testing.assert_close(tiny.stored_tensors(tmp_path / "out")[conv], wanted)


def _weights(folder):
    return folder / "adapter_model.safetensors"


def test_the_result_keeps_the_base_s_dtype_and_pins_the_adapter(base, plain, tmp_path):
    report = merged(base("llama"), plain, tmp_path, "torch", validation={"tokens": 64})
    assert {tensor.dtype for tensor in tiny.stored_tensors(tmp_path).values()} == {torch.bfloat16}
    assert report.generation.kl_mean < report.without_adapter.kl_mean / 50
    assert "the base model" in messages(report, "adapter_effect")
    pinned = json.loads((tmp_path / MANIFEST_NAME).read_text())["adapter"]
    assert pinned["uri"] == str(plain)
    sizes = {file.name: file.stat().st_size for file in plain.glob("adapter_*")}
    assert {file["name"]: file["size"] for file in pinned["files"]} == sizes


def test_a_grown_vocabulary_comes_with_its_tokenizer(base, tmp_path):
    peft("adapt", base(TIED), adapter := tmp_path / "adapter", IDS, grow=180, **ATTENTION)
    vocabularies.write_vocabulary(adapter, "qwen2")
    validation = {"tokens": 64, "prompts": [], "enforce": False}
    report = merged(base(TIED), adapter, tmp_path / "out", "fp8", validation=validation)
    assert report.without_adapter.kl_mean > 0 and not messages(report, "tokenizer_missing")
    assert tiny.read_config(tmp_path / "out")["vocab_size"] == vocabularies.SIZE
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == vocabularies.SIZE


def test_a_quantized_base_keeps_the_codes_that_the_adapter_leaves(base, tmp_path):
    source = shutil.copytree(base("gpt_oss"), tmp_path / "source")
    peft("adapt", source, tmp_path / "adapter", IDS, **ATTENTION)
    releases.gpt_oss_mxfp4(source)
    merged(source, tmp_path / "adapter", tmp_path / "out", "mxfp4")
    before, after = map(tiny.stored_tensors, (source, tmp_path / "out"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed == {"q_proj", "v_proj"}


def test_rounding_that_outweighs_the_fine_tune_warns_on_the_user_s_text(base, tmp_path):
    peft("adapt", base("llama"), tmp_path / "adapter", IDS, lora_alpha=0.01, **ATTENTION)
    (tmp_path / "task.txt").write_text("What the adapter was trained on. " * 9)
    validation = {"text_uri": str(tmp_path / "task.txt"), "prompts": [], "enforce": False}
    report = merged(
        base("llama"), tmp_path / "adapter", tmp_path / "out", "int4", validation=validation
    )
    assert "adapter_effect" in tiny.codes_of(report.findings)


def refusal(source, **fields):
    with pytest.raises(weighbridge.WeighbridgeError) as caught:
        weighbridge.plan(source, "fp8", **fields)
    return caught.value


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"peft_type": "IA3"}, "invalid_adapter", "IA3"),
        ({"alora_invocation_tokens": [1]}, "invalid_adapter", "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "invalid_adapter", "layer_replication"),
        ({"use_qalora": True}, "invalid_adapter", "use_qalora"),
        ({"arrow_config": {"top_k": 2}}, "invalid_adapter", "arrow_config"),
        ({"use_tomorrow": True}, "invalid_adapter", "use_tomorrow"),
        ({"init_lora_weights": "pissa"}, "invalid_adapter", "path_initial_model"),
        ({"use_dora": True}, "invalid_adapter", "use_dora"),
        ({"r": "four"}, "invalid_adapter", "`r`"),
        ({"rank_pattern": {"(": 2}}, "invalid_adapter", "pattern"),
        ({"r": 8}, "wrong_base_model", "rank of 8"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused(settings, code, words, base, plain, tmp_path):
    file = shutil.copytree(plain, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    error = refusal(base("llama"), adapter=file.parent)
    assert (error.code, words in error.message) == (code, True), error.message


@pytest.mark.parametrize(
    "name", ["model.layers.9.mlp.up_proj.lora_A.weight", "score.weight", "model.norm.lora_E"]
)
def test_an_unused_tensor_is_named(name, base, plain, tmp_path):
    file = _weights(shutil.copytree(plain, tmp_path / "adapter"))
    save_file(load_file(_weights(plain)) | {f"base_model.model.{name}": torch.ones(4, 256)}, file)
    assert name in refusal(base("llama"), adapter=file.parent).message


@pytest.mark.parametrize(
    "changes", [{"hidden_size": 128}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}]
)
def test_another_base_is_refused(changes, base, plain, tmp_path):
    error = refusal(write_model(tmp_path, "llama", **changes), adapter=plain)
    assert error.code == "wrong_base_model" and str(base("llama")) in error.message


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r".*\.(q|v)_proj"},
        {"target_modules": ["self_attn.q_proj"]},
        ATTENTION | {"exclude_modules": ["layers.0.self_attn.q_proj"]},
        ATTENTION | {"exclude_modules": r".*\.0\..*"},
    ],
    ids=str,
)
def test_a_deeper_base_is_refused_however_the_layers_were_chosen(options, base, tmp_path):
    peft("adapt", base("llama"), adapter := tmp_path / "adapter", IDS, **options)
    assert weighbridge.plan(base("llama"), "fp8", adapter=adapter).quantized_share > 0.5
    error = refusal(write_model(tmp_path / "deep", "llama", num_hidden_layers=3), adapter=adapter)
    assert error.code == "wrong_base_model" and "layers.2." in error.message


@pytest.mark.parametrize("lost", ["v_proj", "lm_head", "layers.1.self_attn.q_proj"])
def test_an_incomplete_adapter_is_refused(lost, base, tmp_path):
    peft("adapt", base("llama"), tmp_path, IDS, modules_to_save=["lm_head"], **ATTENTION)
    kept = {
        name: t.clone() for name, t in load_file(_weights(tmp_path)).items() if lost not in name
    }
    save_file(kept, _weights(tmp_path))
    assert lost in refusal(base("llama"), adapter=tmp_path).message


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (TIED, {"trainable_token_indices": {"embed_tokens": [0], "lm_head": [9]}}, "tied"),
        (
            TIED,
            {"target_modules": ["embed_tokens"], "use_dora": True, "ensure_weight_tying": True},
            "tied",
        ),
        (
            "llama",
            {"auto_class": "AutoModelForTokenClassification", "task_type": "TOKEN_CLS"},
            "has a head",
        ),
        ("step3p7", WITH_TOWER, "cuts out of"),
    ],
)
def test_what_no_merge_would_reproduce_is_refused(name, options, words, base, tmp_path):
    peft("adapt", base(name), tmp_path, IDS, **ATTENTION | options)
    error = refusal(base(name), adapter=tmp_path)
    assert (error.code, words in error.message) == ("invalid_adapter", True), error.message


def test_a_diverged_adapter_is_blamed_and_not_its_base(base, plain, tmp_path):
    file = _weights(shutil.copytree(plain, tmp_path / "adapter"))
    save_file({name: t * torch.nan for name, t in load_file(_weights(plain)).items()}, file)
    with pytest.raises(weighbridge.WeighbridgeError, match=r"adapter: .*lora_A.* diverged"):
        merged(base("llama"), file.parent, tmp_path / "out", "fp8")


def test_an_adapter_is_not_merged_twice(base, plain, tmp_path):
    merged(base("llama"), plain, tmp_path, "torch")
    assert "already" in refusal(tmp_path, adapter=plain).message


def test_no_effect_is_stated_against_another_reference(base, plain, tmp_path):
    fields = {"reference": base("llama"), "validation": {"tokens": 64, "enforce": False}}
    report = merged(base("llama"), plain, tmp_path, "torch", **fields)
    assert report.generation.kl_mean > 0
    assert not report.without_adapter and not messages(report, "adapter_effect")


@pytest.mark.parametrize("of_adapter", [None, "file", "config"])
@pytest.mark.parametrize("of_base", ["file", "config"])
@pytest.mark.parametrize("has_vocabulary", [True, False])
def test_the_chat_template_is_the_adapter_s_or_else_the_base_s(
    has_vocabulary, of_base, of_adapter, base, plain, tmp_path
):
    source = shutil.copytree(base("llama"), tmp_path / "base")
    adapter = shutil.copytree(plain, tmp_path / "adapter")
    for folder, place in ((source, of_base), (adapter, of_adapter)):
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        write_tokenizer(folder)
        if place == "file":
            (folder / "chat_template.jinja").write_text(folder.name)
        elif place:
            file = folder / "tokenizer_config.json"
            file.write_text(
                json.dumps(json.loads(file.read_text()) | {"chat_template": folder.name})
            )
    if not has_vocabulary:
        (adapter / "tokenizer.json").unlink()
    merged(source, adapter, tmp_path / "out")
    template = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert template == ("adapter" if of_adapter else "base")


def test_the_adapter_s_licence_is_carried_over(base, plain, tmp_path):
    source = shutil.copytree(base("llama"), tmp_path / "base")
    adapter = shutil.copytree(plain, tmp_path / "adapter")
    shutil.copy(adapter / "adapter_config.json", source)
    for folder, licence in ((source, "apache-2.0"), (adapter, "cc-by-nc-4.0")):
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
        (folder / "LICENSE").write_text(licence)
    merged(source, adapter, out := tmp_path / "out")
    card = ModelCard.load(out / "README.md")
    assert card.data.license == "cc-by-nc-4.0" and "apache-2.0" in card.text
    assert {file.read_text() for file in out.glob("LICENSE*")} == {"apache-2.0", "cc-by-nc-4.0"}
    assert not (out / "adapter_config.json").exists()


def test_an_adapter_as_the_source_gets_the_request_that_works(plain):
    request = json.JSONDecoder().raw_decode("{" + refusal(plain).message.partition("{")[2])[0]
    assert weighbridge.plan(target="fp8", **request).quantized_share > 0.5


def test_a_folder_without_an_adapter_names_those_inside(base, plain, tmp_path):
    shutil.copytree(plain, tmp_path / "checkpoint-500")
    assert "checkpoint-500" in refusal(base("llama"), adapter=tmp_path).message


def test_a_trained_lora_keeps_what_it_learned_in_fp8(tmp_path):
    prompt, answer = "The weighbridge at Quarrington closes at", " seventeen minutes past teatime."
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    losses = peft("teach", source, tmp_path / "adapter", prompt + answer, 12)
    assert losses[-1] < losses[0] / 4
    validation = {"tokens": 128, "prompts": [prompt], "max_new_tokens": 8}
    report = merged(source, tmp_path / "adapter", tmp_path / "out", "fp8", validation=validation)
    assert report.verdict == "pass"
    assert report.generation.kl_mean < report.without_adapter.kl_mean / 3
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    tokens = stock.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.decode(tokens[0]).startswith(prompt + answer)
