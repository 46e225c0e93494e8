"""Every kind of model is run, as its own library runs it."""

import diffusers
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import weighbridge
from tests.mutations.families import write_family
from tests.quality.editing import QUICK, complaints, copy_of, edit_json, edit_tensors, report_of
from weighbridge.checkpoint.embedder import read_embedder
from weighbridge.quality.probes.diffusion import ARGUMENTS
from weighbridge.runner.embedding import embed

pytestmark = pytest.mark.filterwarnings("ignore")

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
_BLOCKS = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
DIFFUSION = {
    "CogVideoXTransformer3DModel": _HEADS
    | {
        "text_embed_dim": 16,
        "max_text_seq_length": 8,
        "sample_frames": 5,
        "sample_height": 16,
        "sample_width": 16,
    },
    "DiTTransformer2DModel": _HEADS | {"sample_size": 8},
    "Flux2Transformer2DModel": _HEADS
    | {"num_single_layers": 1, "joint_attention_dim": 16, "axes_dims_rope": [4] * 4},
    "FluxTransformer2DModel": _HEADS
    | {
        "num_single_layers": 1,
        "joint_attention_dim": 16,
        "axes_dims_rope": [4, 6, 6],
        "guidance_embeds": True,
    },
    "HunyuanVideoTransformer3DModel": _HEADS
    | {"num_single_layers": 1, "text_embed_dim": 16, "rope_axes_dim": [4, 6, 6]},
    "LTXVideoTransformer3DModel": _HEADS | {"cross_attention_dim": 32, "caption_channels": 16},
    "PixArtTransformer2DModel": _HEADS
    | {"cross_attention_dim": 48, "caption_channels": 16, "num_attention_heads": 3},
    "QwenImageTransformer2DModel": _HEADS
    | {"joint_attention_dim": 16, "axes_dims_rope": [4, 6, 6]},
    "SD3Transformer2DModel": _HEADS
    | {"joint_attention_dim": 16, "caption_projection_dim": 32, "num_layers": 2},
    "SanaTransformer2DModel": _HEADS
    | {
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 16,
        "cross_attention_dim": 32,
        "caption_channels": 16,
    },
    "UNet2DModel": _BLOCKS | {"block_out_channels": [32], "layers_per_block": 1},
    "WanTransformer3DModel": _HEADS | {"text_dim": 16, "ffn_dim": 32},
    "ZImageTransformer2DModel": {
        "dim": 48,
        "n_layers": 1,
        "n_refiner_layers": 1,
        "n_heads": 3,
        "n_kv_heads": 3,
        "cap_feat_dim": 16,
        "axes_dims": [4, 6, 6],
    },
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_diffusion_model_denoises_in_fp8(tmp_path, name):
    torch.manual_seed(0)
    getattr(diffusers, name)(**DIFFUSION[name]).save_pretrained(tmp_path / "source")
    report = report_of(tmp_path / "source", "fp8", {})
    assert {code for _, code in complaints(report)} <= {"unknown_family", "no_runtime"}
    assert (report.level, report.generation) == ("generation", None)
    assert (report.outputs.kind, report.outputs.inputs) == ("denoising", 4)
    assert 0.99 < report.outputs.cosine_min <= report.outputs.cosine_mean < 1


@pytest.mark.parametrize(
    ("family", "file", "damage"),
    [
        ("llava", "config.json", lambda c: c["vision_config"].update(num_attention_heads=4)),
        ("qwen2_5_vl", "preprocessor_config.json", lambda c: c.update(do_normalize=False)),
        ("t5", "config.json", lambda c: c.update(layer_norm_epsilon=1.0)),
        ("whisper", "preprocessor_config.json", lambda c: c.update(n_fft=40)),
        ("bert", "1_Pooling/config.json", lambda c: c.update(pooling_mode="max")),
        ("roberta", "config.json", lambda c: c.update(layer_norm_eps=1.0)),
        ("vit", "preprocessor_config.json", lambda c: c.update(do_rescale=False)),
        ("FluxTransformer2DModel", "config.json", lambda c: c.update(axes_dims_rope=[12, 2, 2])),
    ],
)
def test_damage_that_no_weight_shows_is_rejected_by_the_outputs(tmp_path, family, file, damage):
    original = write_family(tmp_path / "original", family)
    damaged = copy_of(original)
    edit_json(damaged / file, damage)
    report = weighbridge.validate(damaged, original, validation=QUICK | {"enforce": False})
    assert all(tensor.exact for tensor in report.tensors) and report.verdict == "fail"
    assert {check.name: check.status for check in report.checks}["model"] == "fail"


@pytest.mark.parametrize(
    "family",
    ["llava", "qwen2_5_vl", "idefics3", "mistral3", "gemma3", "whisper", "vit", "wav2vec2"],
)
def test_a_model_with_no_processor_is_still_given_a_picture_or_a_sound(tmp_path, family):
    source = write_family(tmp_path / "source", family)
    (source / "preprocessor_config.json").unlink()
    report = report_of(source, {"format": "torch", "dtype": "bfloat16"}, QUICK)
    assert 0.999 < next(gate.value for gate in report.gates if gate.name == "min_cosine") < 1


def test_an_encoder_decoders_perplexity_and_samples_are_those_of_transformers(tmp_path):
    source, text = write_family(tmp_path / "source", "t5"), "One two three four"
    (tmp_path / "text.txt").write_text(text)
    validation = {"text_uri": tmp_path / "text.txt", "prompts": ["Hello"], "max_new_tokens": 3}
    found = weighbridge.validate(source, validation=validation).generation
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    ids = tokenizer(text, return_tensors="pt").input_ids  # They start with the first token.
    logits = model(ids, labels=ids).logits[0, 1:]
    loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:])
    assert found.candidate_perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    answer = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=3)[0]
    assert found.samples[0].candidate == tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
@torch.no_grad()
def test_embeddings_are_those_of_sentence_transformers(tmp_path, mode):
    source, text = write_family(tmp_path / "source", "bert"), "The cat sat on the mat."
    (source / "1_Pooling/config.json").write_text(
        f'{{"word_embedding_dimension": 32, "pooling_mode": "{mode}"}}'
    )
    expected = SentenceTransformer(str(source), device="cpu").encode([text], convert_to_tensor=True)
    ids = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
    states = transformers.AutoModel.from_pretrained(source)(ids).last_hidden_state
    found = embed(states, read_embedder(weighbridge.open_checkpoint(source).side_files))
    torch.testing.assert_close(torch.nn.functional.normalize(found), expected)


@pytest.mark.parametrize(("weight", "overflows"), [(50_000, True), (500, False)])
def test_a_float16_result_is_run_in_float16s_range(tmp_path, weight, overflows):
    source = write_family(tmp_path / "source", "gemma3_text")
    name = "model.layers.0.post_feedforward_layernorm.weight"
    edit_tensors(source, lambda tensors: tensors[name].fill_(weight))
    stock = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    assert stock(torch.arange(9, 60)[None]).logits.isfinite().all() != overflows
    report = report_of(source, {"format": "torch", "dtype": "float16"}, QUICK)
    assert complaints(report) == ({("fail", "float16_overflow")} if overflows else set())


def test_an_overflow_inside_stacked_experts_is_seen(tmp_path):
    source = write_family(tmp_path / "source", "mixtral")
    factors = {"w1": 700, "w3": 700, "w2": 1e-3}
    edit_tensors(
        source, lambda ts: {n: t * factors.get(n.split(".")[-2], 1) for n, t in ts.items()}
    )
    stock = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16)
    assert not stock(torch.arange(9, 60)[None]).logits.isfinite().all()
    report = report_of(source, {"format": "torch", "dtype": "float16"}, QUICK)
    assert ("fail", "float16_overflow") in complaints(report)


def test_a_stream_that_the_class_clips_is_no_overflow(tmp_path):
    def widen(tensors):
        tensors["single_transformer_blocks.1.proj_out.bias"][0] = 50_000
        tensors["single_transformer_blocks.1.norm.linear.bias"][64] = 4

    source = write_family(tmp_path / "source", "FluxTransformer2DModel")
    edit_tensors(source, widen)
    assert complaints(report_of(source, {"format": "torch", "dtype": "float16"}, QUICK)) == set()


def test_a_diffusion_model_in_float64_is_run(tmp_path):
    source = write_family(tmp_path, "FluxTransformer2DModel", torch.float64)
    assert weighbridge.validate(source, source, validation=QUICK).outputs is not None
