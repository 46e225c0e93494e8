"""Running a model a few blocks at a time, against running it whole."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from tests.runner.test_lazy_weights import CPU, FAMILIES, saved
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.runner import memory
from weighbridge.runner.blocks import States, run_blocks
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.head import logits_of
from weighbridge.runner.memory import Footprint
from weighbridge.runner.models import load_model
from weighbridge.runner.parts import Part
from weighbridge.runner.passes import run_body, run_part

BATCH = torch.randint(3, 256, (2, 11), generator=torch.Generator().manual_seed(0)).tolist()
FOUR = {"num_hidden_layers": 4}
SHARED_KEYS = FOUR | {
    "head_dim": 16,
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 8,
    "activation_sparsity_pattern": [0.0] * 4,
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def block_by_block(checkpoint, change=lambda model: None):
    """Each block gets a new model, as in a unit of its own. Returns the logits and the cuts."""
    states, cuts = States(), []
    for stop in range(1, 5):
        model = load_model(checkpoint, CPU, resident=False)
        change(model)
        states = run_blocks(model, BATCH, states, stop, lambda: None)
        cuts.append(states.blocks_done)
    assert len(states.layer_samples) == 4
    return torch.cat(list(logits_of(model, BATCH, states.values, 8))), cuts


@pytest.mark.parametrize("family", FAMILIES)
def test_block_by_block_gives_the_bits_of_one_piece(tmp_path, family):
    _, checkpoint = saved(tmp_path, family, FOUR)
    model = load_model(checkpoint, CPU)
    expected = torch.cat(list(logits_of(model, BATCH, run_body(model, BATCH).values, 8)))
    found, cuts = block_by_block(checkpoint)
    assert cuts == [1, 2, 3, 4] and torch.equal(found, expected)


def test_blocks_that_share_keys_are_not_cut_apart(tmp_path):
    stock, checkpoint = saved(tmp_path, "gemma3n_text", SHARED_KEYS)
    found, cuts = block_by_block(checkpoint)
    assert cuts == [1, 4, 4, 4]
    expected = stock(torch.tensor(BATCH)).logits.flatten(0, 1)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def second_block_feeds_the_norm(model):
    def keep(block, inputs, output):
        kept[:] = [output]

    kept = []
    model.blocks[1].register_forward_hook(keep)
    model.body.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + kept[0])


def second_block_leaves_an_attribute(model):
    attention = model.blocks[1].self_attn
    attention.register_forward_hook(lambda _, inputs, output: setattr(attention, "left", output[0]))
    model.blocks[3].mlp.register_forward_hook(
        lambda _, i, output: output + getattr(attention, "left", 0)
    )


def blocks_change_in_place(model):
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(1.5))


@pytest.mark.parametrize(
    ("change", "expected_cuts"),
    [
        (second_block_feeds_the_norm, [1, 2, 4, 4]),
        (second_block_leaves_an_attribute, [1, 4, 4, 4]),
        (blocks_change_in_place, [1, 4, 4, 4]),
    ],
)
def test_no_cut_loses_what_passes_by_the_blocks_outputs(tmp_path, change, expected_cuts):
    _, checkpoint = saved(tmp_path, "llama", FOUR)
    change(model := load_model(checkpoint, CPU))
    expected = model.module(torch.tensor(BATCH)).logits.flatten(0, 1)
    found, cuts = block_by_block(checkpoint, change)
    assert cuts == expected_cuts
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_a_head_that_reads_more_than_the_last_states_is_refused(tmp_path):
    class Telling(transformers.LlamaModel):
        def forward(self, ids, **options):
            return replace(super().forward(ids, **options), attentions=torch.ones(1))

    class Biased(transformers.LlamaForCausalLM):
        def forward(self, ids, **options):
            output = self.model(ids, **options)
            bias = 0 if output.attentions is None else output.attentions
            return transformers.modeling_outputs.CausalLMOutput(
                logits=self.lm_head(output[0]) + bias
            )

    model = load_model(saved(tmp_path, "llama")[1], CPU)
    model.module.__class__ = Biased
    model.body.__class__ = Telling
    with pytest.raises(CannotRun, match="its head reads more"):
        run_body(model, BATCH)


def test_a_class_that_would_read_a_streamed_model_whole_is_refused(tmp_path, monkeypatch):
    class Rewriting(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *arguments, state_dict, **options):
            rewritten = {name: 2 * weight for name, weight in state_dict.items()}
            return super().from_pretrained(*arguments, state_dict=rewritten, **options)

    _, checkpoint = saved(tmp_path, "llama")
    monkeypatch.setattr(memory, "_available_bytes", lambda: 100_000)
    load_model(checkpoint, CPU, resident=False)
    with pytest.raises(CannotRun, match="rewrites its weights"):
        load_model(checkpoint, CPU, resident=False, model_class=Rewriting)


@pytest.mark.parametrize(("block_bytes", "reads"), [(1 << 20, 1), (0, 3)])
def test_a_block_is_read_once_for_all_batches_if_it_fits(tmp_path, monkeypatch, block_bytes, reads):
    model = load_model(saved(tmp_path, "llama", FOUR)[1], CPU, resident=False)
    counts, read, stored = Counter(), PlainTensor.read, {}

    def counting(tensor, *arguments):
        counts[tensor.name] += 1
        assert len(model.loader.kept) <= 7
        return read(tensor, *arguments)

    class Shelf:
        put = stored.__setitem__

    monkeypatch.setattr(PlainTensor, "read", counting)
    part = Part(side="candidate", group=0, groups=1, run=0, runs=2)
    work = [[[token, 5, 6]] for token in range(3)]
    assert not run_part(
        part, Shelf, model, work, Footprint(False, block_bytes=block_bytes), lambda _: None
    )
    found = [counts[f"model.layers.{number}.mlp.up_proj.weight"] for number in range(4)]
    assert found == [reads, reads, 0, 0] and len(stored) == 3 and not model.loader.kept
