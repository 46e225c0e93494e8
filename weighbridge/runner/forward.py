"""One teacher-forced pass, split at the head: all logits at once would outweigh a layer."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn

from weighbridge.families.roles import name_in_tower
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.memory import release_freed_memory
from weighbridge.runner.models import Model

_PROBED_TOKENS = 128

Tokens = list[int]


class _BodyDone(Exception):
    pass


@dataclass(frozen=True)
class Hidden:
    states: torch.Tensor
    """[tokens, width]: what the head gets, window after window."""

    probes: list[torch.Tensor]
    """Each layer's output at some tokens of the first batch."""

    output: Any
    """What the body returned, less its tensors."""


def batches(windows: Sequence[Tokens], tokens: int) -> list[list[Tokens]]:
    """In order. Only windows of one length go together, so that none is padded."""
    made = []
    for length, group in groupby(windows, key=len):
        alike, size = list(group), max(1, tokens // length)
        made += [alike[start : start + size] for start in range(0, len(alike), size)]
    return made


def body_and_layers(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """The decoder layers are the outermost list of modules that holds the most weights."""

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
    probes: list[torch.Tensor] = []

    def probe(module: nn.Module, inputs: Any, output: Any) -> None:
        states = (output[0] if isinstance(output, tuple | list) else output).flatten(0, 1)
        # Not from the very first token, whose state is so large that it would hide all others.
        probes.append(states[1 :: max(1, len(states) // _PROBED_TOKENS) | 1].cpu().clone())
        if not model.loader.resident:
            release_freed_memory()

    def look_ahead(number: int, module: nn.Module, inputs: Any) -> None:
        model.loader.expect(
            p for layer in list(layers)[number : number + 2] for p in layer.parameters()
        )

    def stop(module: nn.Module, inputs: Any, output: Any) -> None:
        raise _BodyDone(output)

    hooks = [
        *(
            layer.register_forward_pre_hook(partial(look_ahead, n))
            for n, layer in enumerate(layers)
        ),
        *(layer.register_forward_hook(probe) for layer in layers),
        body.register_forward_hook(stop),
    ]
    options = model.cache_options(keeps_states=False)
    try:
        model.module(torch.tensor(batch, device=model.loader.device), **options)
    except _BodyDone as done:
        output = done.args[0]
        return Hidden(output.last_hidden_state.flatten(0, 1), probes, output)
    finally:
        for hook in hooks:
            hook.remove()
        model.loader.expect(())
    raise CannotRun("its class does not run its layers as one body")


def log_probabilities(model: Model, hidden: Hidden, chunk_tokens: int) -> Iterator[torch.Tensor]:
    """The model's own forward runs, on a body that only replays: it may cap or scale the logits."""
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
