"""Runs a language model's blocks, all at once or a few at a time, in its class's own `forward`.

The blocks outside a run only hand on its states. So whatever a class does around and between its
blocks, such as making masks and rotations, needs no code here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from weighbridge.runner.faults import CannotRun
from weighbridge.runner.head import head_inputs, standing_in
from weighbridge.runner.lazy_weights import dense_weights
from weighbridge.runner.models import Model
from weighbridge.runner.products import NativeAttention
from weighbridge.runner.texts import Tokens
from weighbridge_kernels.cpu import release_freed_memory

_PROBED_TOKENS = 128
_GLIMPSED_PER_AXIS = 16
_GLIMPSED_DEPTH = 6


@dataclass(frozen=True)
class States:
    """These are a batch's hidden states, after some of a model's blocks."""

    blocks_done: int = 0
    values: Any = None
    """The last of those blocks gave these. After all blocks, they are what the head takes."""

    layer_samples: list[torch.Tensor] = field(default_factory=list)
    """These are each block's outputs at some of the tokens."""


def run_blocks(
    model: Model, batch: list[Tokens], states: States, stop: int, on_block: Callable[[], None]
) -> States:
    """Runs the blocks up to `stop`, or all that are left if the model cannot be cut there.

    It can be cut if a pass that starts from the new states shows every later block, and the head,
    just what this one did. That rules out blocks that share keys, for example.
    """
    count = len(model.blocks)
    if states.blocks_done >= stop:
        return states
    if stop < count:
        try:
            kept_before, done = _kept_in_modules(model), _Pass(model, states, stop, on_block)
            done.run(batch)
            if done.can_stop and _kept_in_modules(model) == kept_before:
                resumed = _Pass(model, done.states, stop, on_block)
                resumed.run(batch)
                if resumed.glimpses == done.glimpses:
                    return done.states
        except _CannotSkip:
            pass
    rest = _Pass(model, states, count, on_block)
    return States(count, head_inputs(model, rest.run(batch), batch), rest.states.layer_samples)


def body_output(model: Model, batch: list[Tokens]) -> Any:
    def leave(body: nn.Module, inputs: Any, output: Any) -> None:
        raise _BodyDone(output)

    ids = torch.tensor(batch, device=model.loader.device)
    try:
        with model.body.register_forward_hook(leave):
            model.module(ids, **model.cache_options(keeps_states=False))
    except _BodyDone as done:
        return done.args[0]
    raise CannotRun("its class does not run its layers as one body")


class _BodyDone(Exception):
    """The head is left out, as all logits at once would take more memory than a block."""


class _CannotSkip(Exception):
    """The class does not go on from a block that was skipped."""


class _Pass:
    """A pass is one call of the model, in which the blocks from `states` up to `stop` run."""

    def __init__(
        self, model: Model, states: States, stop: int, on_block: Callable[[], None]
    ) -> None:
        self._model, self._on_block = model, on_block
        self._start, self._stop = states.blocks_done, stop
        self._values, self._samples = states.values, list(states.layer_samples)
        self._handed_on = _copy(states.values)
        self._called: list[int] = []
        self.glimpses: list[Any] = []
        """The blocks after the run, and then the head, were given these values."""

    @property
    def states(self) -> States:
        return States(self._stop, self._values, self._samples)

    @property
    def can_stop(self) -> bool:
        """Returns whether the blocks were called once and in order, and gave plain tensors."""
        return self._called == sorted({*self._called}) and _is_plain(self._values)

    def run(self, batch: list[Tokens]) -> Any:
        """Returns the body's output."""
        try:
            with self._hooks(), NativeAttention():
                output = body_output(self._model, batch)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            if self._stop < len(self._model.blocks):
                raise _CannotSkip from error  # If it is the model's fault, it comes up again.
            raise
        self.glimpses.append(_glimpse(output))
        return output

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.callback(self._model.loader.expect, ())
            hooks.callback(self._pause_observations, False)
            for number, block in enumerate(self._model.blocks):
                if self._start <= number < self._stop:
                    hooks.enter_context(
                        block.register_forward_pre_hook(partial(self._begin, number))
                    )
                    hooks.enter_context(block.register_forward_hook(self._end))
                else:
                    hooks.enter_context(standing_in(block, partial(self._skip, number)))
            yield

    def _begin(self, number: int, block: nn.Module, inputs: Any) -> None:
        self._called.append(number)
        self._pause_observations(False)
        upcoming = list(self._model.blocks)[number : min(number + 2, self._stop)]
        self._model.loader.expect(dense_weights(p for each in upcoming for p in each.parameters()))

    def _end(self, block: nn.Module, inputs: Any, output: Any) -> None:
        states = (output[0] if isinstance(output, tuple | list) else output).flatten(0, 1)
        # The first token is left out, as its state is so large that it would hide all others.
        self._samples.append(states[1 :: max(1, len(states) // _PROBED_TOKENS) | 1].cpu().clone())
        if self._called[-1] == self._stop - 1 < len(self._model.blocks) - 1:
            self._values, self._handed_on = _copy(output), output
        if self._model.trims_memory and not self._model.loader.resident:
            release_freed_memory()
        self._on_block()

    def _skip(self, number: int, *arguments: Any, **options: Any) -> Any:
        self._called.append(number)
        self._pause_observations(True)
        if number >= self._stop:
            if self._start < self._stop and self._stop - 1 not in self._called:
                raise _CannotSkip
            self.glimpses.append(_glimpse([arguments, options]))
        return self._handed_on

    def _pause_observations(self, is_paused: bool) -> None:
        self._model.loader.observations.is_paused = is_paused


def _copy(values: Any) -> Any:
    """Returns a copy, as a class may change a block's output in place."""
    if type(values) in (tuple, list):
        return type(values)(map(_copy, values))
    return values.clone() if isinstance(values, torch.Tensor) else values


def _is_plain(values: Any) -> bool:
    if type(values) in (tuple, list):
        return all(value is None or _is_plain(value) for value in values)
    return type(values) is torch.Tensor


def _glimpse(value: Any, depth: int = _GLIMPSED_DEPTH) -> Any:
    """Returns enough of every tensor within the value to tell it from any other."""
    if type(value) is torch.Tensor:
        spread = tuple(slice(None, None, 1 + size // _GLIMPSED_PER_AXIS) for size in value.shape)
        return value.shape, value[spread].cpu().numpy().tobytes()
    if isinstance(value, int | float | str):
        return repr(value)
    if not depth or callable(value) or isinstance(value, transformers.PreTrainedConfig):
        return None
    if isinstance(value, Sequence):
        return [_glimpse(item, depth - 1) for item in value]
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {name: _glimpse(item, depth - 1) for name, item in fields.items()}


def _kept_in_modules(model: Model) -> list[Any]:
    """Glimpses the tensors that modules hold as plain attributes, where others could find them."""
    held = (value for module in model.blocks.modules() for value in vars(module).values())
    return [_glimpse(value) for value in held if type(value) is torch.Tensor]
