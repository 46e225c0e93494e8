"""Each leading family converts from its published form, and comes back from llama.cpp's GGUF."""

import json

import pytest
import torch
import transformers

import weighbridge
from tests.families.leading import FAMILIES, TINY, write_plain, write_published
from tests.families.vocabularies import SAMPLE
from tests.formats.layouts.llama_cpp.converters import to_gguf
from tests.formats.layouts.llama_cpp.outputs import messages
from tests.formats.tiny import codes_of

BRIEF = {"tokens": 48, "prompts": [], "gates": {"max_perplexity_ratio": 100, "max_kl_mean": 2}}
# A random model's guesses are near ties, and some classes load no quantized experts.
EXPECTED = {"near_chance", "top1_agreement", "kl_mean", "perplexity_ratio", "tower_not_run"}
EXPECTED |= {"stop_tokens_disagree"}
OF_RUNTIMES = ("no_runtime", "vllm_", "sglang_", "transformers_")
FROM_GGUF = [name for name, tiny in TINY.items() if tiny.splitting]
IDS = torch.arange(48).mul(7).remainder(400).add(30)[None]


def test_there_are_enough_of_them():
    assert len(FAMILIES) == 25
    assert sum(all(tiny.runs for tiny in own) for own in FAMILIES.values()) >= 23
    assert sum(all(tiny.splitting for tiny in own) for own in FAMILIES.values()) >= 15


@pytest.mark.parametrize("name", TINY)
def test_the_published_form_converts_to_8_and_to_4_bits(name, tmp_path):
    tiny = TINY[name]
    source = write_published(tmp_path / "source", tiny)
    for target, most_kl in (("fp8", 0.15), (tiny.four_bits, 1)):
        brief = BRIEF if tiny.runs else {}
        report = weighbridge.convert(source, target, tmp_path / target, validation=brief).report
        warnings = {code for code in codes_of(report.findings) if not code.startswith(OF_RUNTIMES)}
        assert warnings <= (EXPECTED if tiny.runs else {"unknown_family"}), report.findings
        assert report.level == ("generation" if tiny.runs else "weights")
        assert not tiny.runs or report.generation.kl_mean < most_kl
        assert bool(messages(report, "drafts_not_run")) == ("+draft" in name)
        experts = [each for each in report.tensors if ".experts." in each.name and each.shape[1:]]
        assert all(each.encoding.startswith(target) for each in experts)


def load(folder):
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model_class = getattr(transformers, name, transformers.AutoModelForImageTextToText)
    model, loading = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    return model


def assert_same_language_model(folder, original):
    with torch.no_grad():
        found, expected = (each(input_ids=IDS).logits for each in (load(folder), original))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FROM_GGUF)
def test_it_comes_back_from_gguf(name, tmp_path):
    tiny, files = TINY[name], tmp_path / "gguf"
    source = write_plain(tmp_path / "source", tiny)
    original = load(source)
    files.mkdir()
    to_gguf(source, files / "model.gguf", tiny.splitting)
    level = {"validation": {"level": "weights"}}
    report = weighbridge.convert(files, "torch", tmp_path / "text", **level).report
    assert not codes_of(report.findings), report.findings
    assert_same_language_model(tmp_path / "text", original)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (tmp_path / "text", source))
    assert ours.encode(SAMPLE) == theirs.encode(SAMPLE)
    if not tiny.has_tower:
        return

    normalization = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3]}
    (source / "preprocessor_config.json").write_text(json.dumps(normalization))
    to_gguf(source, files / "mmproj-model.gguf", tiny.splitting, "--mmproj")
    report = weighbridge.convert(files, "torch", tmp_path / "whole", **level).report
    assert not codes_of(report.findings) and not messages(report, "tower_left_out")
    assert_same_language_model(tmp_path / "whole", original)
    whole = load(tmp_path / "whole")
    assert type(whole) is type(original)
    torch.testing.assert_close(*map(_seen_by, (whole, original)), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def _seen_by(model):
    """Returns the logits that follow a picture."""
    config, vision = model.config, model.config.vision_config
    side, random = vision.patch_size, torch.Generator().manual_seed(0)
    if config.model_type.startswith("qwen"):
        count, shape = 36, (144, 6 * side * side)
        more = {"image_grid_thw": torch.tensor([[1, 12, 12]])}
    elif config.model_type == "gemma4":
        count, shape = 4, (1, 36, 3 * side * side)
        more = {"image_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]}
    else:
        count, shape = 4, (1, 3, 4 * side, 4 * side)
        more = {"image_sizes": torch.tensor([shape[2:]])}
    ids = torch.cat([IDS[:, :2], torch.full((1, count), config.image_token_id), IDS[:, 2:6]], 1)
    if config.model_type.startswith("qwen"):
        more["mm_token_type_ids"] = (ids == config.image_token_id).int()
    return model(input_ids=ids, pixel_values=torch.rand(shape, generator=random), **more).logits
