"""Records what the source model's blocks and layers are given, for the rounded model to aim at."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from weighbridge.checkpoint import Tensor
from weighbridge.families.experts import expert_stack_of
from weighbridge.rounding.following import Follower
from weighbridge.rounding.scratch import Held, Scratch
from weighbridge.runner.loader import Loader


@dataclass
class Layers:
    """These layers were given one input, in one batch."""

    weights: list[Tensor]
    inputs: Held | None
    sums: Held | None = None
    """The residual stream plus the layer's product takes the place of its inputs."""


@dataclass
class Experts:
    """A module of routed experts was given these states, experts' numbers and gates."""

    module: nn.Module
    arguments: Held


Steps = dict[str | nn.Module, Layers | Experts]
"""Steps are in the order in which they ran, under their first weight's name or their module."""


@dataclass
class Call:
    """A call is one batch's way through one block, or through one expert."""

    module: nn.Module
    inputs: Held
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    """The inputs go in as `hidden_states` if that is here, and otherwise before the arguments."""

    steps: Steps = field(default_factory=dict)
    outputs: Held = field(default_factory=Held)

    def run(self, inputs: torch.Tensor) -> torch.Tensor:
        if "hidden_states" in self.options:
            return states_in(
                self.module(*self.arguments, **self.options | {"hidden_states": inputs})
            )
        return states_in(self.module(inputs, *self.arguments, **self.options))


def states_in(output: Any) -> torch.Tensor:
    states: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return states


def as_rows(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, values.shape[-1])


def routing_in(arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...] | None:
    """Returns the states, the experts' numbers and the gates, if the arguments are just those."""
    match (*arguments, *options.values()):
        case (torch.Tensor() as states, torch.Tensor() as chosen, torch.Tensor() as gates):
            fits = (
                states.ndim == 2
                and chosen.shape == gates.shape
                and chosen.shape[:-1] == states.shape[:1]
            )
            if fits and not chosen.is_floating_point() and gates.is_floating_point():
                return states, chosen, gates
    return None


class Recorder:
    """A recorder takes one batch through some blocks."""

    def __init__(self, loader: Loader, scratch: Scratch, wanted: Container[str]) -> None:
        self._loader, self._scratch, self._wanted = loader, scratch, wanted
        self.calls: dict[int, Call] = {}
        self.unpaired: Steps = {}
        """The rounded model cannot be run beside the source for these layers, token for token."""

        self._follower = Follower()
        self._call: Call | None = None
        self._experts: Experts | None = None
        self._last: tuple[torch.Tensor, int, Layers] | None = None
        self._is_expert = False

    @contextmanager
    def recording(self, blocks: dict[int, nn.Module], is_expert: bool = False) -> Iterator[None]:
        self._is_expert = is_expert
        with ExitStack() as hooks:
            for number, block in blocks.items():
                begin = partial(self._begin, number)
                hooks.enter_context(block.register_forward_pre_hook(begin, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(self._end))
                for name, module in () if is_expert else block.named_modules():
                    if name.endswith("experts"):
                        hooks.enter_context(
                            module.register_forward_pre_hook(self._route, with_kwargs=True)
                        )
                        hooks.enter_context(module.register_forward_hook(self._leave_experts))
            hooks.enter_context(self._loader.intercepting(self._linear))
            hooks.enter_context(self._follower)
            yield
        self._last = None

    def _begin(self, number: int, block: nn.Module, arguments: Any, options: Any) -> None:
        by_name = "hidden_states" in options
        inputs = options["hidden_states"] if by_name else next(iter(arguments), None)
        # A block that is skipped has been handed no states, or those of another block.
        if isinstance(inputs, torch.Tensor) and "forward" not in vars(block):
            rest = (
                (arguments, options | {"hidden_states": None})
                if by_name
                else (arguments[1:], options)
            )
            self._call = self.calls[number] = Call(block, self._scratch.hold(inputs.clone()), *rest)

    def _end(self, block: nn.Module, arguments: Any, output: Any) -> None:
        if self._call:
            self._call.outputs, self._call = self._scratch.hold(states_in(output).clone()), None

    def _route(self, module: nn.Module, arguments: Any, options: Any) -> None:
        if self._call and (routing := routing_in(arguments, options)):
            self._experts = Experts(module, self._scratch.hold(tuple(map(torch.clone, routing))))

    def _leave_experts(self, module: nn.Module, arguments: Any, output: Any) -> None:
        self._experts = None

    def _linear(self, inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
        product = self._loader.multiply(inputs, weight)
        if weight.name not in self._wanted or self._loader.observations.is_paused:
            return product
        if self._call and self._experts:
            self._call.steps.setdefault(self._experts.module, self._experts)
        elif self._last and self._last[0] is inputs and self._last[1] == inputs._version:
            self._last[2].weights.append(weight)
        elif self._call and (self._is_expert or not expert_stack_of(weight.name)):
            if layers := self._note(self._call.steps, inputs, weight):
                self._follower.follow(partial(self._note_sums, layers, product))
        else:
            self.note_unpaired(inputs, weight)
        return product

    def note_unpaired(self, inputs: torch.Tensor, weight: Tensor) -> None:
        self._note(self.unpaired, inputs, weight)

    def _note(self, steps: Steps, inputs: torch.Tensor, weight: Tensor) -> Layers | None:
        if weight.name in steps:  # A layer that runs twice is rounded for its first run.
            return None
        layers = steps[weight.name] = Layers(
            [weight], self._scratch.hold(as_rows(inputs).bfloat16())
        )
        self._last = inputs, inputs._version, layers
        return layers

    def _note_sums(
        self, layers: Layers, product: torch.Tensor, residual: torch.Tensor | None
    ) -> None:
        if (
            residual is not None
            and len(layers.weights) == 1
            and residual.shape[1] == product.shape[-1]
        ):
            layers.inputs, layers.sums = None, self._scratch.hold(residual + as_rows(product))
            self._last = None
