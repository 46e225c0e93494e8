"""Turns a language model's last states into logits, a chunk of tokens at a time.

That is left to the class's own `forward`, as it may scale or cap the logits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from weighbridge.runner.faults import CannotRun
from weighbridge.runner.models import Model
from weighbridge.runner.texts import Tokens


@dataclass
class _LastStates(BaseModelOutput):
    """This stands for any body's output. The fields that a class hands on are all None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


@contextmanager
def standing_in(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Has `forward` answer for the module, whose attributes and hooks stay as they are."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def head_inputs(model: Model, output: Any, batch: list[Tokens]) -> torch.Tensor:
    """Returns the body's last states, window after window, or raises if the head needs more."""
    states = getattr(output, "last_hidden_state", None)
    if not isinstance(states, torch.Tensor) or states.shape[:2] != (len(batch), len(batch[0])):
        raise CannotRun("its body does not give one last state for each token")
    if sum(isinstance(value, torch.Tensor) for value in vars(output).values()) > 1:
        ids, whole = torch.tensor(batch[0][:1], device=states.device), copy(output)
        whole.last_hidden_state = states[:1, :1]
        with_all, alone = (
            _logits(model, ids, each) for each in (whole, _LastStates(states[:1, :1]))
        )
        if not torch.allclose(with_all, alone, equal_nan=True):
            raise CannotRun("its head reads more than its body's last states")
    return states.flatten(0, 1)


def logits_of(
    model: Model, batch: list[Tokens], states: torch.Tensor, chunk_tokens: int
) -> Iterator[torch.Tensor]:
    ids = torch.tensor(batch, device=states.device).flatten()
    for tokens, chunk in zip(ids.split(chunk_tokens), states.split(chunk_tokens), strict=True):
        yield _logits(model, tokens, _LastStates(chunk.unsqueeze(0)))


def _logits(model: Model, ids: torch.Tensor, output: Any) -> torch.Tensor:
    with standing_in(model.body, lambda *_, **__: output):
        logits: torch.Tensor = model.module(ids.unsqueeze(0), use_cache=False).logits[0]
    return logits
