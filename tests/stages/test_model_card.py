"""A result's card, as the Hub's library and a Markdown renderer read it."""

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import weighbridge
from tests.models import write_llama
from tests.service.markup import MARKUP

COMMIT = "0123456789abcdef" * 2 + "01234567"
THEIRS = """---
license: other
license_name: llama-ish
license_link: LICENSE
language: [en, "no"]
pipeline_tag: text-generation
base_model: org/pretrained
tags: [chat, onnx, 4-bit]
extra_gated_fields: {Company: text}
model-index: [{name: theirs, results: []}]
---
# Their card
"""


def convert(source, output, target="fp8", level="weights"):
    validation = {"level": level, "tokens": 64, "prompts": []}
    report = weighbridge.convert(source, target, output, validation=validation).report
    return ModelCard.load(output / "README.md"), report


def test_the_card_names_the_base_the_licence_the_figures_and_how_to_load_it(tmp_path, monkeypatch):
    source = write_llama(tmp_path / f"models--org--tiny/snapshots/{COMMIT}", tokenizer=True)
    for name, text in {"README.md": THEIRS, "LICENSE": "Terms", "NOTICE.txt": "Notes"}.items():
        (source / name).write_text(text)
    card, report = convert(source, tmp_path / "model", level="generation")
    assert card.data.to_dict() == {
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
        "extra_gated_fields": {"Company": "text"},
        "language": ["en", "no"],
        "license": "other",
        "license_link": "LICENSE",
        "license_name": "llama-ish",
        "pipeline_tag": "text-generation",
        "tags": ["chat", "weighbridge", "fp8"],
    }
    assert f"org/tiny/tree/{COMMIT}" in card.text and str(tmp_path) not in card.content
    assert f"{report.generation.top1_agreement:.1%} ±" in card.text
    assert (tmp_path / "model/README.source.md").read_text() == THEIRS

    tokens = MarkdownIt().enable("table").parse(card.text)
    links = {each.attrs.get("href") for token in tokens for each in token.children or ()}
    local = {link for link in links if link and "://" not in link}
    assert {"LICENSE", "NOTICE.txt", "README.source.md"} < local
    assert all((tmp_path / "model" / link).is_file() for link in local)
    [snippet] = (token.content for token in tokens if token.info == "python")
    monkeypatch.chdir(tmp_path)
    exec(snippet, loaded := {})
    assert loaded["model"].config.model_type == "llama"


def test_no_card_is_lost_in_a_chain_of_conversions(llama, tmp_path):
    (llama / "readme.md").write_text(THEIRS)
    first, _ = convert(llama, tmp_path / "first")
    second, _ = convert(tmp_path / "first", tmp_path / "second", "torch")
    assert first.data.base_model is None and second.data.license_name == "llama-ish"
    assert second.data.tags == ["chat", "weighbridge", "torch"]
    assert (tmp_path / "second/README.source.md").read_text() == THEIRS
    assert (tmp_path / "second/README.source-2.md").read_text() == first.content


@pytest.mark.parametrize(
    ("content", "licence"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\nText", "mit"),
        ("---\nlicense: mit\n---\n".encode("utf-16"), "mit"),
        (b"---\nlicense: mit\ntags: 7\n1: 2\n---\nCaf\xe9", "mit"),
        (b"---\nlicense: [unclosed\n---\n", None),
        (b"---\nlicense: &a [*a]\n---\n", None),
        (b"---\n- a list\n---\n", None),
        (b"", None),
    ],
)
def test_any_card_of_the_source_is_taken(llama, tmp_path, content, licence):
    (llama / "README.md").write_bytes(content)
    card, _ = convert(llama, tmp_path / "out", level="none")
    assert card.data.license == licence and ("names no licence" in card.text) == (not licence)
    assert (tmp_path / "out/README.source.md").read_bytes() == content


def test_users_text_stays_text(tmp_path):
    markup = MARKUP.replace("/", "")
    source = write_llama(tmp_path / markup)
    licence = f"x\\n---\\n{markup}".replace("\\|", "|").replace('"', "'")
    (source / "README.md").write_text(f'---\nlicense: "{licence}"\n---\n')
    (source / f"LICENSE) {markup}").write_text("Terms")
    card, _ = convert(source, tmp_path / "out", {"format": "fp8", "skip": ["*.o_proj"]})
    assert card.data.license.startswith("x\n---\n") and "weighbridge" in card.data.tags
    rendered = MarkdownIt().enable("table").render(card.text)
    assert rendered.count("obeyed") >= 4
    assert not any(tag in rendered for tag in ("<u ", "<strong>", '"#x"', "<hr"))
