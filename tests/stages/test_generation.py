import json

import pytest
import torch
import transformers

import weighbridge
from tests.models import (
    LAYERS,
    llama_config,
    llama_tensors,
    write_checkpoint,
    write_llama,
    write_tokenizer,
)
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import RequestError
from weighbridge.runner.texts import evaluation_text
from weighbridge.stages.units import run_unit

QUICK = {"tokens": 200, "max_new_tokens": 6}


def codes(report):
    return {finding.code for finding in report.findings}


def test_the_figures_equal_a_plain_transformers_script_s(tmp_path):
    source = write_llama(tmp_path / "source", tokenizer=True)
    text = "Grüße aus Köln.\nIt rains here. " * 9
    (tmp_path / "text.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    validation = QUICK | {"text_uri": str(tmp_path / "text.txt")}
    found = weighbridge.convert(source, "fp8", tmp_path / "out", validation=validation).report

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :201]
    prompt = tokenizer("Hi, who", return_tensors="pt")
    logs, losses, texts = [], [], []
    for folder in (source, tmp_path / "out"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        with torch.no_grad():
            output = model(tokens, labels=tokens)
        logs.append(output.logits[0, :-1].log_softmax(-1))
        losses.append(output.loss)
        texts.append(tokenizer.decode(model.generate(**prompt, max_new_tokens=6)[0, 7:]))
    kl = torch.nn.functional.kl_div(logs[1], logs[0], log_target=True, reduction="batchmean")
    agreement = (logs[0].argmax(-1) == logs[1].argmax(-1)).float().mean()

    generation = found.generation
    assert (found.level, generation.tokens) == ("generation", 200)
    assert generation.kl_mean == pytest.approx(kl.item(), rel=0.02)
    assert generation.reference_perplexity == pytest.approx(losses[0].exp().item(), rel=1e-4)
    assert generation.perplexity_ratio == pytest.approx(
        (losses[1] - losses[0]).exp().item(), abs=1e-3
    )
    assert generation.top1_agreement == pytest.approx(agreement.item(), abs=0.011)
    sample = generation.samples[0]
    assert [sample.prompt, sample.reference, sample.candidate] == ["Hi, who", *texts]
    assert "near_chance" in codes(found)


def test_a_model_gate_rejects(tmp_path):
    source = write_llama(tmp_path / "source", tokenizer=True)
    validation = QUICK | {"gates": {"max_kl_mean": 1e-6}}
    with pytest.raises(weighbridge.RejectedError, match="mean KL"):
        weighbridge.convert(source, "fp8", tmp_path / "out", validation=validation)
    assert not (tmp_path / "out/config.json").exists()


def test_a_source_that_lacks_a_tensor_of_its_config_is_rejected(tmp_path):
    tensors = llama_tensors()
    del tensors["model.layers.1.mlp.down_proj.weight"]
    source = write_checkpoint(tmp_path / "source", tensors, llama_config())
    write_tokenizer(source)
    with pytest.raises(weighbridge.RejectedError, match=r"layers\.1\.mlp\.down_proj"):
        weighbridge.convert(source, "fp8", tmp_path / "out", validation=QUICK)


@pytest.mark.parametrize(("family", "level"), [("homemade", "weights"), ("llama", "generation")])
def test_a_checkpoints_own_code_is_never_run(tmp_path, family, level):
    source = write_llama(tmp_path / "source", tokenizer=True)
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Own")
    config = llama_config() | {"model_type": family, "auto_map": own}
    (source / "config.json").write_text(json.dumps(config))
    report = weighbridge.convert(source, "fp8", tmp_path / "out", validation=QUICK).report
    assert report.level == level
    assert ("generation_skipped" in codes(report)) == (level == "weights")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", "café".encode("latin-1"), b"\0\1\2"])
def test_a_text_that_is_none_is_refused_when_planning(tmp_path, content):
    source = write_llama(tmp_path / "source", tokenizer=True)
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(RequestError, match=r"text\.txt"):
        weighbridge.plan(source, "fp8", validation={"text_uri": str(tmp_path / "text.txt")})


def test_the_default_text_is_long_enough():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(tokenizer.encode(evaluation_text())) >= 4096


def test_progress_moves_with_every_layer_and_every_new_token(tmp_path):
    source, told = write_llama(tmp_path / "in", tokenizer=True), []
    validation = {"tokens": 64, "prompts": ["One"], "max_new_tokens": 4}
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=validation)
    job.run_until("generate")
    run_unit(job.context, "generate", 0, job.results, told.append)
    total = next(s for s in job.results["plan"][0]["stages"] if s["name"] == "generate")
    assert sum(told) == pytest.approx(total["unit_bytes"][0], rel=1e-3)
    assert len([size for size in told if size]) == 2 * LAYERS * (1 + 4)
