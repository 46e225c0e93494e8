"""Runs a language model on tokens, and has it continue prompts.

A pass is split at the head, as all logits at once would take more memory than a layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
import transformers
from torch import nn

from weighbridge.families.roles import name_in_tower
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.memory import release_freed_memory
from weighbridge.runner.models import Model
from weighbridge.runner.texts import Tokens

_PROBED_TOKENS = 128


_SMALLEST_BUCKET = 16


class _BodyDone(Exception):
    pass


@dataclass(frozen=True)
class Hidden:
    states: torch.Tensor
    """The head gets these states, [tokens, width], window after window."""

    layer_samples: list[torch.Tensor]
    """These are each layer's outputs at some of the tokens."""

    output: Any
    """The body returned this object."""


def batches(windows: Sequence[Tokens], tokens: int) -> list[list[Tokens]]:
    """Groups the windows in order. Only those of one length go together, so none is padded."""
    made = []
    for length, group in groupby(windows, key=len):
        alike, size = list(group), max(1, tokens // length)
        made += [alike[start : start + size] for start in range(0, len(alike), size)]
    return made


def body_and_layers(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """Returns the body and its layers, which are the outermost list with the most weights."""

    def weight(item: tuple[str, nn.Module]) -> int:
        return sum(parameter.numel() for parameter in item[1].parameters())

    lists = [item for item in model.named_modules() if isinstance(item[1], nn.ModuleList)]
    lists = [item for item in lists if not name_in_tower(item[0])] or lists
    name, layers = max(lists, key=weight)
    while name:
        name = name.rpartition(".")[0]
        if hasattr(model.get_submodule(name), "post_init"):
            break
    return model.get_submodule(name), layers


def run_body(model: Model, batch: list[Tokens]) -> Hidden:
    body, layers = body_and_layers(model.module)
    samples: list[torch.Tensor] = []

    def sample(module: nn.Module, inputs: Any, output: Any) -> None:
        states = (output[0] if isinstance(output, tuple | list) else output).flatten(0, 1)
        # The first token is left out, as its state is so large that it would hide all others.
        samples.append(states[1 :: max(1, len(states) // _PROBED_TOKENS) | 1].cpu().clone())
        if not model.loader.resident:
            release_freed_memory()

    def look_ahead(number: int, module: nn.Module, inputs: Any) -> None:
        upcoming = list(layers)[number : number + 2]
        model.loader.expect(p for layer in upcoming for p in layer.parameters())

    def stop(module: nn.Module, inputs: Any, output: Any) -> None:
        raise _BodyDone(output)

    options = model.cache_options(keeps_states=False)
    with ExitStack() as hooks:
        hooks.callback(model.loader.expect, ())
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(look_ahead, number)))
            hooks.enter_context(layer.register_forward_hook(sample))
        hooks.enter_context(body.register_forward_hook(stop))
        try:
            model.module(torch.tensor(batch, device=model.loader.device), **options)
        except _BodyDone as done:
            output = done.args[0]
            return Hidden(output.last_hidden_state.flatten(0, 1), samples, output)
    raise CannotRun("its class does not run its layers as one body")


def log_probabilities(model: Model, hidden: Hidden, chunk_tokens: int) -> Iterator[torch.Tensor]:
    """Runs the model's own forward on a body that only replays, as it may scale the logits."""
    body: Any = body_and_layers(model.module)[0]
    for states in hidden.states.split(chunk_tokens):
        output = copy(hidden.output)
        output.last_hidden_state = states.unsqueeze(0)
        body.forward = lambda *_, output=output, **__: output
        try:
            ids = torch.zeros((1, len(states)), dtype=torch.long, device=states.device)
            logits = model.module(ids, use_cache=False).logits[0]
        finally:
            del body.forward
        yield logits.log_softmax(-1)


@contextmanager
def progress_by_layer(
    model: Model, passes: int, advance: Callable[[float], None]
) -> Iterator[None]:
    """Reports progress in shares that add up to 1, even if the model runs more or fewer times."""
    layers = body_and_layers(model.module)[1]
    left = total = passes * len(layers)

    def count(*_: object) -> None:
        nonlocal left
        if left:
            left -= 1
            advance(1 / total)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(count))
        yield
    advance(left / total)


def continue_prompts(model: Model, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
    """Continues greedily. Prompts of like length share a batch, so padding at most doubles it."""
    buckets: dict[int, list[int]] = {}
    for number, prompt in enumerate(prompts):
        buckets.setdefault((max(len(prompt), _SMALLEST_BUCKET) - 1).bit_length(), []).append(number)
    ends = model.module.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    model.module.generation_config = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=new_tokens, eos_token_id=ends or None, pad_token_id=0
    )
    continued: dict[int, Tokens] = {}
    for numbers in buckets.values():
        rows = _generate(model, [prompts[number] for number in numbers])
        for number, tokens in zip(numbers, rows, strict=True):
            length = next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))
            continued[number] = tokens[:length]
    return [continued[number] for number in range(len(prompts))]


def _generate(model: Model, prompts: list[Tokens]) -> list[Tokens]:
    width, device = max(map(len, prompts)), model.loader.device
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.module.generate(
        torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        **model.cache_options(keeps_states=True),
    )
    rows: list[Tokens] = output[:, width:].tolist()
    return rows
