import json

import pytest
import sentencepiece
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests.formats.containers.gguf.files import Contents, fixture, tiny_llama
from tests.formats.layouts.llama_cpp.converters import stand_in
from tests.formats.layouts.llama_cpp.outputs import convert, messages
from tests.formats.layouts.llama_cpp.test_families import write_original
from weighbridge.formats.layouts.llama_cpp.splitting import SPLITTINGS
from weighbridge.runner.texts import evaluation_text

TEXTS = [
    *evaluation_text().splitlines(),
    *(
        " leading",
        "  two  spaces ",
        "tabs\tand\n\nlines\r\n",
        "1234567 3.14",
        "I'LL it's",
        "🦙 é é",
    ),
]


def rebuilt(source, folder):
    convert(source, folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_sentencepiece_gives_the_ids_of_its_own_library(tmp_path):
    ours = rebuilt(fixture("llama/model.gguf"), tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(str(fixture("llama/hf/tokenizer.model")))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True), text
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    chat = ours.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert chat == "[user] hi\n"


def test_gemmas_sentencepiece_adds_no_space(tmp_path):
    ours = rebuilt(fixture("gemma2/model.gguf"), tmp_path)
    model = ModelProto.FromString(fixture("gemma2/hf/tokenizer.model").read_bytes())
    model.normalizer_spec.add_dummy_prefix = False
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True), text


def test_byte_level_bpe_gives_the_originals_ids(tmp_path):
    ours = rebuilt(fixture("gpt2/model.gguf"), tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(fixture("gpt2/hf"))
    for text in [*TEXTS, "a<|endoftext|> b"]:
        assert ours.encode(text) == theirs.encode(text), text
        assert ours.decode(ours.encode(text)) == text
    assert (len(ours), ours.eos_token) == (len(theirs), theirs.eos_token)


def with_vocabulary(path, **keys):
    contents = tiny_llama()
    tokens = ["<s>", "<|im_end|>", *"12345Ġa", "12", "123", "1234", "45", "[PAD13]"]
    types = [3, 3, *[1] * 11, 5]
    vocabulary = {"model": "gpt2", "tokens": tokens, "token_type": types, "bos_token_id": 0}
    vocabulary |= {"eos_token_id": 0, "merges": ["1 2", "12 3", "123 4", "4 5"]} | keys
    contents.metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    contents.metadata["tokenizer.chat_template"] = "{{ messages[0].content }}<|im_end|>"
    contents.metadata["tokenizer.chat_templates"] = ["tool_use"]
    contents.metadata["tokenizer.chat_template.tool_use"] = "tools"
    return contents.save(path)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("gpt-2", "1234 5"),
        ("llama-bpe", "<s> 123 45"),
        ("qwen2", "1 2 3 4 5"),
        ("starcoder", "1 2 3 4 5"),
        ("deepseek-v3", "123 45"),
    ],
)
def test_the_pre_tokenizers_name_decides_how_text_is_split(name, tokens, tmp_path):
    ours = rebuilt(with_vocabulary(tmp_path / "model.gguf", pre=name), tmp_path / "out")
    assert ours.convert_ids_to_tokens(ours.encode("12345")) == tokens.split()
    assert len(ours) == 13
    assert ours.get_chat_template("tool_use") == "tools"
    generation = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation["eos_token_id"] == [0, 1]


def test_every_pattern_compiles_and_loses_no_text():
    from tokenizers import Regex, pre_tokenizers

    text = "\n".join(TEXTS)
    for pattern in {pattern for way in SPLITTINGS.values() for pattern in way.patterns}:
        pieces = pre_tokenizers.Split(Regex(pattern), "isolated").pre_tokenize_str(text)
        assert "".join(piece for piece, _ in pieces) == text


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "'novel'"),
        ({"model": "t5"}, "'t5'"),
        ({"pre": "gpt-2", "merges": ["x y"]}, "x y"),
    ],
)
def test_a_tokenizer_is_never_guessed(keys, cause, tmp_path):
    report = convert(with_vocabulary(tmp_path / "m.gguf", **keys), tmp_path / "out", validation={})
    assert (report.verdict, report.level) == ("warn", "weights")
    assert cause in messages(report, "missing_tokenizer")
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_phi3s_chat_markers_swallow_the_white_space_after_them(tmp_path):
    contents = stand_in(write_original("phi3", tmp_path / "original"))
    metadata = Contents.of("llama/model.gguf").metadata
    contents.metadata |= {k: v for k, v in metadata.items() if k.startswith("tokenizer.ggml")}
    for key, value in (("tokens", "<|assistant|>"), ("token_type", 3)):
        contents.metadata[f"tokenizer.ggml.{key}"][-1] = value
    ours = rebuilt(contents.save(tmp_path / "model.gguf"), tmp_path / "out")
    for marker, swallows in (("<|assistant|>", True), ("</s>", True), ("<s>", False)):
        assert (ours.encode(f"{marker}\nhi") == ours.encode(f"{marker}hi")) == swallows, marker
