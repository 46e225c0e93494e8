"""Quantization configs as other tools write them, and errors that name their true cause."""

import json

import pytest
import torch
import transformers

import weighbridge
from tests.models import write_llama, write_tokenizer
from tests.mutations.families import write_family
from tests.quality.editing import QUICK, WEIGHTS, complaints, copy_of, edit_json, edit_tensors
from weighbridge.contract.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore")


def quantized(tmp_path, family, target="fp8"):
    original, output = write_family(tmp_path / "original", family), tmp_path / "output"
    weighbridge.convert(original, target, output, validation=WEIGHTS)
    (output / "weighbridge-manifest.json").unlink()
    return original, output


def declare(folder, **settings):
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(settings))


def plain_linear_layers(original):
    """Returns the names under which transformers holds the linear layers that are not quantized."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(original)
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in linear if "language_model" not in name]


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "mistral3", "gemma3"])
def test_an_ignore_list_of_loaded_names_is_read_as_transformers_reads_it(tmp_path, family):
    original, output = quantized(tmp_path, family)
    ignore = plain_linear_layers(original)
    declare(output, ignore=ignore)
    assert not {
        code for _, code in complaints(weighbridge.validate(output, original, validation=QUICK))
    } - {"top1_agreement"}
    declare(output, ignore=ignore[1:])
    assert complaints(weighbridge.validate(output, original, validation=WEIGHTS)) == {
        ("fail", "config_mismatch")
    }


def test_an_ignore_list_that_transformers_does_not_match_is_warned_of(tmp_path):
    original, output = quantized(tmp_path, "llava")
    declare(output, ignore=["language_model.lm_head", "re:vision_tower.*", "re:multi_modal.*"])
    assert ("warn", "transformers_misreads") in complaints(
        weighbridge.validate(output, original, validation=QUICK)
    )
    _, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        output, output_loading_info=True
    )
    assert loading["missing_keys"]


def test_a_router_that_is_no_linear_layer_need_not_be_ignored(tmp_path):
    original, output = quantized(tmp_path, "qwen3_moe")
    declare(output, ignore=["lm_head"])
    assert weighbridge.validate(output, original, validation=WEIGHTS).verdict == "pass"


def test_experts_that_a_tool_split_are_compared_and_run_as_the_classs_stacks(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 256}
    config = transformers.GraniteMoeConfig(**sizes, num_attention_heads=2, num_local_experts=3)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(tmp_path / "original")
    write_tokenizer(tmp_path / "original")

    def split(tensors):
        block = "model.layers.0.block_sparse_moe"
        gates, ups = tensors.pop(f"{block}.input_linear.weight").chunk(2, dim=1)
        downs = tensors.pop(f"{block}.output_linear.weight")
        for part, stack in {"gate": gates, "up": ups, "down": downs}.items():
            tensors |= {f"{block}.experts.{n}.{part}_proj.weight": t for n, t in enumerate(stack)}

    edit_tensors(copy_of(tmp_path / "original"), split)
    report = weighbridge.validate(tmp_path / "copy", tmp_path / "original", validation=QUICK)
    assert complaints(report) == {("warn", "transformers_misreads")}
    assert report.generation.kl_mean < 1e-6


def test_a_tied_head_of_any_name_is_left_out_of_our_own_config(tmp_path):
    _, output = quantized(tmp_path, "modernbert")
    _, loading = transformers.AutoModelForMaskedLM.from_pretrained(output, output_loading_info=True)
    assert not loading["missing_keys"]


def test_codes_under_another_status_than_compressed_are_warned_of(tmp_path):
    original, output = quantized(tmp_path, "llama")
    declare(output, quantization_status="frozen")
    assert complaints(weighbridge.validate(output, original, validation=WEIGHTS)) == {
        ("warn", "transformers_misreads")
    }


def test_zero_points_of_symmetric_floats_are_passed_over(tmp_path):
    original, output = quantized(tmp_path, "llama")
    name, zeros = "model.layers.0.mlp.up_proj.weight_zero_point", torch.zeros(48, 1)
    edit_tensors(output, lambda tensors: tensors.update({name: zeros.to(torch.float8_e4m3fn)}))
    assert weighbridge.validate(output, original, validation=WEIGHTS).verdict == "pass"


def test_a_model_that_was_saved_uncompressed_is_refused_as_that(tmp_path):
    original, output = quantized(tmp_path, "llama")
    edit_tensors(output, lambda tensors: {name: t.float() for name, t in tensors.items()})
    declare(output, quantization_status="frozen", format="dense")
    with pytest.raises(CheckpointError, match="save_compressed=True"):
        weighbridge.validate(output, original)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq"])
def test_a_leftover_quantization_config_is_named(tmp_path, method):
    source = write_llama(tmp_path / "source")
    edit_json(source / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(CheckpointError, match=rf"(?i)`quantization_config`.*{method}.*delete"):
        weighbridge.plan(source, "fp8")


def test_a_stale_index_is_not_taken_for_an_unfinished_download(tmp_path):
    source = write_llama(tmp_path / "source", shards=2)
    index = source / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("of-00002", "of-00005"))
    with pytest.raises(CheckpointError, match="is stale"):
        weighbridge.plan(source, "fp8")
    (source / "model-00001-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match="finish the download"):
        weighbridge.plan(source, "fp8")


def test_a_folder_with_no_config_keeps_the_file_that_says_what_model_it_is(tmp_path):
    source = write_llama(tmp_path / "source")
    (source / "config.json").unlink()
    (source / "params.json").write_text('{"dim": 64}')
    weighbridge.convert(source, "torch", tmp_path / "out")
    assert json.loads((tmp_path / "out/params.json").read_text()) == {"dim": 64}


@pytest.mark.parametrize("granularity", ["channel", "tensor", "block"])
@pytest.mark.parametrize("ranges", [("any", "gaudi2"), ("gaudi2", "any")])
def test_fp8_moves_between_ranges_without_growing_or_shrinking(tmp_path, granularity, ranges):
    source = write_llama(tmp_path / "0")
    for step, hardware in enumerate(ranges, 1):
        target = {"format": "fp8", "granularity": granularity, "hardware": hardware}
        report = weighbridge.convert(
            source, target, tmp_path / str(step), validation=WEIGHTS
        ).report
        source = tmp_path / str(step)
    assert max(abs((tensor.gain or 1) - 1) for tensor in report.tensors) < 0.001


def test_a_tied_head_must_be_ignored(tmp_path):
    original, output = quantized(tmp_path, "llama")
    declare(output, ignore=[])
    for validation in (WEIGHTS, QUICK):
        found = complaints(weighbridge.validate(output, original, validation=validation))
        assert ("warn", "transformers_misreads") in found


def test_the_tied_head_of_a_joined_decoder_is_left_out_of_our_own_config(tmp_path):
    eyes = transformers.ViTConfig(hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
    words = transformers.TrOCRConfig(vocab_size=64, d_model=32, decoder_layers=1)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(eyes, words)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(tmp_path / "in")
    report = weighbridge.convert(
        tmp_path / "in", "fp8", tmp_path / "out", validation=WEIGHTS
    ).report
    assert complaints(report) == {("warn", "unknown_family")}
    _, loading = transformers.VisionEncoderDecoderModel.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not loading["missing_keys"]
