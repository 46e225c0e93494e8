"""Embedders, rerankers, towers and real vocabularies, from llama.cpp's own converter."""

import json
import shutil
from unicodedata import is_normalized

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

import weighbridge
from tests.conformance.models import write_model
from tests.families import vocabularies
from tests.families.leading import TINY, write_plain
from tests.formats import tiny
from tests.formats.containers.gguf.files import Contents
from tests.formats.layouts.llama_cpp.converters import to_gguf
from tests.formats.layouts.llama_cpp.outputs import assert_same_logits, convert, messages, stored
from tests.makers.packages import llama_cpp
from weighbridge.formats.containers.gguf.header import read_header
from weighbridge.formats.layouts.llama_cpp.tokenizer_files import TokenizerMetadata
from weighbridge.storage.snapshot import take_snapshot

REAL_VOCABULARIES = (
    "deepseek-coder deepseek-llm gemma-4 llama-bpe mpt qwen2 qwen35 refact starcoder"
)
TEXTS = ["A weighbridge weighs lorries.", "Naïve CAFÉS, 1234 of them, unweighed!", "東京"]


@pytest.mark.parametrize("name", REAL_VOCABULARIES.split())
def test_a_real_vocabulary_gives_the_ids_of_its_makers_tokenizer(name):
    path = llama_cpp() / f"models/ggml-vocab-{name}.gguf"
    values = read_header(take_snapshot("source", str(path)).files[path.name]).metadata
    files = TokenizerMetadata(path.name, values, len(values["tokenizer.ggml.tokens"])).files()
    ours = Tokenizer.from_str(files["tokenizer.json"].read_all().decode())
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    # llama.cpp does not compose accents, as Qwen's own tokenizer does.
    for text, line in (
        pair for pair in zip(texts, lines, strict=False) if is_normalized("NFC", pair[0])
    ):
        assert ours.encode(text, add_special_tokens=False).ids == list(map(int, line.split())), text


def test_a_real_embedder_gives_its_embeddings(tmp_path):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    original = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted)
    file = to_gguf(original, tmp_path / "model.gguf", "bert-bge", "--outtype", "f32")
    report = convert(file, tmp_path / "out", validation={})
    assert (report.verdict, report.outputs.kind) == ("pass", "embedding")
    ours, theirs = (SentenceTransformer(str(f), device="cpu") for f in (tmp_path / "out", original))
    torch.testing.assert_close(ours.encode(TEXTS), theirs.encode(TEXTS), atol=1e-5, rtol=0)
    assert dict(ours.tokenizer(*TEXTS[:2])) == dict(theirs.tokenizer(*TEXTS[:2]))


def test_a_roberta_reranker_gives_its_scores(tmp_path):
    original = write_model(
        tmp_path / "original", "roberta", num_labels=1, pad_token_id=1, type_vocab_size=1
    )
    vocabularies.write_vocabulary(original, "qwen2")
    convert(to_gguf(original, tmp_path / "model.gguf", "gpt-2"), tmp_path / "out")
    auto_class = transformers.AutoModelForSequenceClassification
    scores = (tiny.logits(tiny.stock_model(f, auto_class)) for f in (tmp_path / "out", original))
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize("is_tied", [True, False])
def test_qwens_reranker_gives_its_scores(is_tied, tmp_path):
    original = write_model(tmp_path / "qwen3-reranker", "qwen3", tie_word_embeddings=is_tied)
    vocabularies.write_vocabulary(original, "qwen2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(original)
    report = convert(to_gguf(original, tmp_path / "model.gguf", "qwen2"), tmp_path / "out")
    assert report.verdict == "pass"
    if is_tied:
        return assert_same_logits(tmp_path / "out", original)
    # The converter keeps only these two rows of a head of its own.
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
    classifier = tiny.stock_model(tmp_path / "out", transformers.AutoModelForSequenceClassification)
    assert classifier.config.id2label == {0: "yes", 1: "no"}
    return torch.testing.assert_close(
        tiny.logits(classifier), tiny.logits(tiny.stock_model(original))[:, -1, answers]
    )


def test_qwens_embedder_pools_its_last_token(tmp_path):
    original = write_model(tmp_path / "original", "qwen3")
    vocabularies.write_vocabulary(original, "qwen2")
    (original / "pool").mkdir()
    pooling = {
        "word_embedding_dimension": 256,
        "pooling_mode_lasttoken": True,
        "pooling_mode_mean_tokens": False,
    }
    (original / "pool/config.json").write_text(json.dumps(pooling))
    steps = enumerate({"Transformer": "", "Pooling": "pool", "Normalize": "norm"}.items())
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in steps
    ]
    (original / "modules.json").write_text(json.dumps(modules))
    convert(to_gguf(original, tmp_path / "model.gguf", "qwen2"), tmp_path / "out")
    ours, theirs = (SentenceTransformer(str(f), device="cpu") for f in (tmp_path / "out", original))
    torch.testing.assert_close(ours.encode(TEXTS), theirs.encode(TEXTS))


def _write_both(original, folder, splitting):
    normalization = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (original / "preprocessor_config.json").write_text(json.dumps(normalization))
    folder.mkdir()
    to_gguf(original, folder / "model.gguf", splitting)
    to_gguf(original, folder / "mmproj-BF16.gguf", splitting, "--mmproj")
    return folder


def test_gemma_3_gets_its_tower_from_old_files_too(tmp_path):
    changes = {"text_config": {"vocab_size": vocabularies.SIZE}}
    original = write_model(tmp_path / "original", "gemma3", **changes)
    vocabularies.write_vocabulary(original, "qwen2")
    files = _write_both(original, tmp_path / "gguf", "qwen2")
    contents = Contents.at(files / "mmproj-BF16.gguf")
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    contents.tensors = {
        ".".join(swapped.get(w, w) for w in n.split(".")): t for n, t in contents.tensors.items()
    }
    old = shutil.copytree(files, tmp_path / "old")
    contents.save(old / "mmproj-BF16.gguf")
    for folder in (files, old):
        convert(folder, out := folder.with_suffix(".out"))
        assert tiny.read_config(out)["model_type"] == "gemma3"
        torch.testing.assert_close(
            stored(out), stored(original), check_dtype=False, rtol=0, atol=1e-6
        )


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen")
    original = write_plain(root / "original", TINY["qwen3_vl-block_fp8"])
    return original, _write_both(original, root / "gguf", "qwen2")


def test_a_gguf_with_or_without_its_tower_is_weighed_against_the_original(qwen, tmp_path):
    original, files = qwen
    for candidate in (files, shutil.copy(files / "model.gguf", tmp_path)):
        report = weighbridge.validate(candidate, original, validation={"tokens": 32, "prompts": []})
        assert report.verdict != "fail" and report.generation.kl_mean < 1e-6, report.findings
        assert any("visual" in each.name for each in report.tensors) == (candidate == files)


def test_the_original_s_config_serves_with_or_without_the_tower(qwen, tmp_path):
    original, files = qwen
    convert(files, tmp_path / "whole", config_from=original)
    assert tiny.read_config(tmp_path / "whole") == tiny.read_config(original)
    convert(shutil.copy(files / "model.gguf", tmp_path), tmp_path / "text", config_from=original)
    assert tiny.stock_model(tmp_path / "text").config.model_type == "qwen3"


@pytest.mark.parametrize(
    ("keys", "has_second_model", "words"),
    [
        ({"clip.projector_type": "novel"}, False, "'novel'"),
        ({"clip.vision.embedding_length": 48}, False, "needs"),
        ({"general.name": "Another"}, True, "general.name"),
    ],
)
def test_a_tower_that_may_not_be_the_model_s_is_left_out(
    keys, has_second_model, words, qwen, tmp_path
):
    files = shutil.copytree(qwen[1], tmp_path / "gguf")
    contents = Contents.at(qwen[1] / "mmproj-BF16.gguf")
    contents.metadata |= keys
    contents.save(files / "mmproj-BF16.gguf")
    if has_second_model:
        shutil.copy(files / "model.gguf", files / "another.gguf")
    assert words in messages(convert(files / "model.gguf", tmp_path / "out"), "tower_left_out")
    assert "vision_config" not in tiny.read_config(tmp_path / "out")
