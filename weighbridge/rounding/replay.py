"""Takes a batch through a block of the rounded model, one step further each time."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from weighbridge.checkpoint import Tensor
from weighbridge.rounding.following import Follower
from weighbridge.rounding.recording import Call, as_rows, states_in
from weighbridge.rounding.scratch import Held, Scratch
from weighbridge.runner.head import standing_in
from weighbridge.runner.loader import Loader

Product = Callable[[torch.Tensor], torch.Tensor]


class _Reached(Exception):
    """The run has shown what the step needs."""


class Replay:
    """Each run starts at the block's beginning, but its finished parts answer from memory."""

    def __init__(
        self,
        call: Call,
        drift: Held | None,
        loader: Loader,
        scratch: Scratch,
        rounded: Mapping[str, Product],
    ) -> None:
        """`drift` is how far the rounded model's inputs lie from those of the call."""
        self.call, self._drift = call, drift
        self._loader, self._scratch, self._rounded = loader, scratch, rounded
        self.expert_outputs: dict[nn.Module, Held] = {}
        self._finished: dict[tuple[nn.Module, int], Held] = {}
        self._waiting: tuple[tuple[nn.Module, int], str, Held, Held] | None = None
        """This part ended with the layer in hand, so its output lacks only that layer's product."""

        self._follower = Follower()
        self._goal: str | nn.Module | None = None
        self._inputs: torch.Tensor | None = None
        self._residual: torch.Tensor | None = None

    def reach(self, goal: str | nn.Module) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Returns what a layer or a module of experts is given, and what its output is added to."""
        with suppress(_Reached):
            self._run(goal)
        reached, self._inputs, self._residual = (self._inputs, self._residual), None, None
        return reached

    def finish(self) -> torch.Tensor:
        return self._run(None)

    def _run(self, goal: str | nn.Module | None) -> torch.Tensor:
        self._complete_waiting_part()
        self._goal, self._follower = goal, Follower()
        inputs, drift = self.call.inputs.get(), self._drift.get() if self._drift else None
        inputs = (
            inputs + drift if drift is not None and drift.shape == inputs.shape else inputs.clone()
        )
        runs: Counter[nn.Module] = Counter()
        forwards = {
            part: partial(self._run_part, part, part.forward, runs)
            for part in self.call.module.children()
        }
        for module in (each for each in self.call.steps if isinstance(each, nn.Module)):
            forwards[module] = partial(self._run_experts, module)
        with ExitStack() as hooks:
            for module, forward in forwards.items():
                hooks.enter_context(standing_in(module, forward))
            hooks.enter_context(self._loader.intercepting(self._linear))
            hooks.enter_context(self._follower)
            return self.call.run(inputs)

    def _complete_waiting_part(self) -> None:
        if self._waiting:
            (key, name, inputs, held), self._waiting = self._waiting, None
            if held.is_intact and name in self._rounded:
                output = held.get()
                as_rows(states_in(output)).add_(self._rounded[name](inputs.get()))
                self._finished[key] = self._scratch.hold(output)

    def _run_part(
        self,
        part: nn.Module,
        forward: Callable[..., Any],
        runs: Counter[nn.Module],
        *arguments: Any,
        **options: Any,
    ) -> Any:
        key = part, runs[part]
        runs[part] += 1
        with torch._C.DisableTorchFunction():
            if self._inputs is None and (held := self._finished.get(key)) and held.is_intact:
                return held.get()
        output = forward(*arguments, **options)
        with torch._C.DisableTorchFunction():
            if self._goal is None or not _is_plain(output):
                return output
            if self._inputs is None:
                self._finished[key] = self._scratch.hold(output)
            elif not self._waiting and self._follower.is_output(states_in(output)):
                both = self._scratch.hold(self._inputs), self._scratch.hold(output)
                self._waiting = key, str(self._goal), *both
        return output

    def _run_experts(self, module: nn.Module, *arguments: Any, **options: Any) -> torch.Tensor:
        if self._inputs is None and module in self.expert_outputs:
            outputs: torch.Tensor = self.expert_outputs[module].get().clone()
            return outputs
        if self._inputs is None:
            self._inputs = next(iter((*arguments, *options.values())))
        raise _Reached

    def _linear(self, inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
        if self._inputs is not None:
            raise _Reached
        if weight.name != self._goal:
            product = self._rounded.get(weight.name)
            return product(inputs) if product else self._loader.multiply(inputs, weight)
        self._inputs = as_rows(inputs)
        if len(getattr(self.call.steps[weight.name], "weights", ())) > 1:
            raise _Reached
        self._follower.follow(self._end)
        return inputs.new_zeros((*inputs.shape[:-1], weight.rows))

    def _end(self, residual: torch.Tensor | None) -> None:
        self._residual = residual
        raise _Reached


def _is_plain(output: Any) -> bool:
    values = output if type(output) is tuple else (output,)
    return all(each is None or type(each) is torch.Tensor for each in values)
