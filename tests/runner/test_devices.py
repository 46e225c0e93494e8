"""What the runner does for a GPU's sake, on the CPU: fetching ahead, and running out of memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import weighbridge
from tests.models import write_llama
from tests.runner.test_lazy_weights import CPU, FAMILIES, saved
from tests.stages.stepping import SteppedJob
from weighbridge.quality.probes import causal
from weighbridge.runner import calibration, fetching, loader
from weighbridge.runner.head import logits_of
from weighbridge.runner.lazy_weights import LazyWeight
from weighbridge.runner.models import load_model
from weighbridge.runner.passes import run_body
from weighbridge.stages.protocol import Schedule

TOKENS = [[5, 6, 7, 200]]
RUN = {"level": "generation", "tokens": 2048, "enforce": False, "prompts": []}


def predictions(model):
    return torch.cat([*logits_of(model, TOKENS, run_body(model, TOKENS).values, 16)]).log_softmax(
        -1
    )


@pytest.fixture
def fetches(monkeypatch):
    """Each piece as it is started, with the bytes then held."""
    started, held = [], {}

    class Readers(ThreadPoolExecutor):
        def submit(self, read, piece):
            future = super().submit(read, piece)
            held[future] = piece.size
            started.append((piece, sum(held.values())))

            def release(method):
                del held[future]
                return method()

            return SimpleNamespace(
                result=partial(release, future.result),
                cancel=partial(release, future.cancel),
                exception=future.exception,
            )

    monkeypatch.setattr(fetching, "ThreadPoolExecutor", Readers)
    monkeypatch.setattr(loader, "CHUNK_ELEMENTS", 1500)
    return started


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_fetching_ahead_changes_nothing_and_keeps_to_its_budget(tmp_path, fetches, family):
    stock, checkpoint = saved(tmp_path, family)
    expected = stock(torch.tensor(TOKENS)).logits[0].log_softmax(-1)
    for resident, budget in [(False, 1), (False, 20_000), (False, 1 << 20), (True, 20_000)]:
        fetches.clear()
        model = load_model(checkpoint, CPU, resident, budget)
        torch.testing.assert_close(predictions(model), expected, atol=2e-4, rtol=0)
        assert bool(fetches) == (budget > 1) and all(held <= budget for _, held in fetches)
        assert model.loader.prefetcher.held == 0


@torch.no_grad()
def test_the_next_layer_is_fetched_during_this_one_but_no_idle_expert(tmp_path, fetches):
    model = load_model(saved(tmp_path, "qwen3_moe")[1], CPU, False, 1 << 20)
    early = set()
    model.module.model.layers[0].self_attn.register_forward_hook(
        lambda *_: early.update(piece.tensor.name for piece, _ in fetches)
    )
    run_body(model, [[5]])
    assert {f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkvo"} <= early
    pieces = [piece for piece, _ in fetches]
    assert len(set(pieces)) == len(pieces)
    layers, experts_in_use, matrices = 2, 2, 3
    experts = {piece.tensor.name for piece in pieces if "experts" in piece.tensor.name}
    assert len(experts) == layers * experts_in_use * matrices


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_model_moves_to_a_device_without_being_read(tmp_path, family):
    """`cpu:0` is another device than `cpu` to the loader, and one that can run the model."""
    checkpoint = saved(tmp_path, family)[1]
    here, there = load_model(checkpoint, CPU), load_model(checkpoint, torch.device("meta"))
    assert all(t.is_meta for t in (*there.module.parameters(), *there.module.buffers()))
    lazy = [[isinstance(p, LazyWeight) for p in m.module.parameters()] for m in (here, there)]
    assert lazy[0] == lazy[1] and not there.loader.kept
    moved = load_model(checkpoint, torch.device("cpu", 0))
    torch.testing.assert_close(predictions(moved), predictions(here), atol=2e-5, rtol=0)


def test_on_the_cpu_only_a_remote_model_is_fetched_ahead(tmp_path, s3_prefix, fetches):
    source = write_llama(tmp_path, tokenizer=True)
    fields = {"validation": RUN | {"tokens": 16}, "device": "cpu"}
    assert weighbridge.validate(source, source, **fields).generation and not fetches
    report = weighbridge.convert(source, "torch", s3_prefix, **fields).report
    assert fetches and report.generation.kl_mean == pytest.approx(0, abs=1e-6)


def fill_memory(monkeypatch, module, most_tokens):
    """A resident model or a larger batch runs out of memory, after a pass that does not."""
    tried = []

    def limited(model, batch, advance):
        tried.append((model.loader.resident, sum(map(len, batch))))
        if len(tried) > 1 and (model.loader.resident or tried[-1][1] > most_tokens):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return run_body(model, batch, advance)

    monkeypatch.setattr(module, "run_body", limited)
    return tried


def test_a_full_gpu_streams_the_models_and_then_shrinks_the_batch(tmp_path, monkeypatch):
    source = write_llama(tmp_path / "in", tokenizer=True)
    expected = weighbridge.convert(
        source, "fp8", tmp_path / "out", validation=RUN
    ).report.generation
    tried = fill_memory(monkeypatch, causal, 1024)
    found = weighbridge.validate(tmp_path / "out", source, validation=RUN).generation
    assert list(dict.fromkeys(tried)) == [(True, 2048), (False, 2048), (False, 1024)]
    assert (found.streamed, expected.streamed, found.tokens) == (True, False, 2048)
    assert found.kl_mean == pytest.approx(expected.kl_mean, rel=0.01)


@pytest.mark.parametrize("module", [causal, calibration])
def test_a_gpu_too_full_for_one_window_is_an_error_and_no_verdict(tmp_path, monkeypatch, module):
    source = write_llama(tmp_path / "in", tokenizer=True)
    tried = fill_memory(monkeypatch, module, 0)
    tried.append(None)
    target = {"format": "fp8", "activations": "static"}
    with pytest.raises(weighbridge.WeighbridgeError, match=r"2\.00 GiB.*`cpu`") as raised:
        weighbridge.convert(source, target, tmp_path / "out", validation=RUN)
    assert raised.value.code == "out_of_gpu_memory" and tried[-1][1] <= 512


@pytest.mark.parametrize(
    ("device", "needs", "prefers"),
    [("gpu", ["convert", "check", "generate"], []), ("auto", [], ["generate"]), ("cpu", [], [])],
)
def test_the_stages_that_go_to_a_gpu(tmp_path, monkeypatch, device, needs, prefers):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    source = write_llama(tmp_path / "in", tokenizer=True)
    fields = {"device": device, "validation": RUN | {"tokens": 16}}
    planned = SteppedJob(tmp_path, source, tmp_path / "planned", **fields).unit("plan")
    stages = Schedule.model_validate(planned).stages
    if device == "gpu":
        with pytest.raises(weighbridge.WeighbridgeError, match=r"no GPU.*weighbridge\[gpu\]"):
            weighbridge.convert(source, "fp8", tmp_path / "out", **fields)
    else:
        weighbridge.convert(source, "fp8", tmp_path / "out", **fields)
    assert [stage.name for stage in stages if stage.needs_gpu] == needs
    assert [stage.name for stage in stages if stage.prefers_gpu] == prefers
