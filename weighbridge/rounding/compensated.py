"""Rounds a block's layers in turn, each on what the layers that are already rounded give it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from weighbridge.rounding.moments import Moments
from weighbridge.rounding.output import Output
from weighbridge.rounding.recording import Call, Experts, Layers, Recorder, Steps
from weighbridge.rounding.replay import Product, Replay
from weighbridge.rounding.scratch import Held, Scratch
from weighbridge.runner.loader import Loader
from weighbridge.runner.products import add_outer_products, multiply, pack
from weighbridge.runner.texts import BATCH_TOKENS
from weighbridge.torch.arrays import is_native


@dataclass
class Compensator:
    loader: Loader
    scratch: Scratch
    output: Output
    on_step: Callable[[], None]
    """This is called often, to show that the work goes on."""

    def round_unpaired(self, batches: Sequence[Steps]) -> dict[str, Product]:
        """Rounds layers on the source's own inputs."""
        rounded: dict[str, Product] = {}
        for key in _keys_of(batches):
            seen = [
                layers for steps in batches if isinstance(layers := steps.pop(key, None), Layers)
            ]
            moments = Moments(seen[0].weights, self.loader.device)
            for inputs in filter(None, (layers.inputs for layers in seen)):
                moments.add(inputs.get().float())
                self.on_step()
            rounded |= self._solve(moments)
        return rounded

    def round_block(
        self, calls: Sequence[Call], drifts: Sequence[Held | None], rounded: dict[str, Product]
    ) -> list[Held]:
        """Returns how far the rounded block's outputs lie from the source's, for each batch."""
        rounded = dict(rounded)
        replays = [
            Replay(call, drift, self.loader, self.scratch, rounded)
            for call, drift in zip(calls, drifts, strict=True)
        ]
        self._round_steps(replays, rounded, [None] * len(calls))
        return [
            self.scratch.hold(replay.finish() - replay.call.outputs.get()) for replay in replays
        ]

    def _round_steps(
        self,
        replays: Sequence[Replay],
        rounded: dict[str, Product],
        gates: Sequence[torch.Tensor | None],
        pooled: torch.Tensor | None = None,
    ) -> None:
        for key in _keys_of(replay.call.steps for replay in replays):
            if isinstance(key, nn.Module):
                self._round_experts(key, [each for each in replays if key in each.call.steps])
                continue
            moments = None
            for replay, gate in zip(replays, gates, strict=True):
                if isinstance(layers := replay.call.steps.get(key), Layers):
                    moments = moments or Moments(layers.weights, self.loader.device)
                    _add_batch(moments, replay, layers, gate)
                    self.on_step()
            if moments and moments.tokens:
                rounded |= self._solve(moments, pooled)
            pooled = None  # Only an expert's first layers have the input that all experts share.

    def _solve(self, moments: Moments, pooled: torch.Tensor | None = None) -> dict[str, Product]:
        solved = moments.solve(self.output, pooled)
        return {
            name: partial(_multiply, [self.scratch.hold(band) for band in bands])
            for name, bands in solved.items()
        }

    def _round_experts(self, module: nn.Module, replays: Sequence[Replay]) -> None:
        """Rounds one expert at a time. Both models route as the source does, so tokens pair up."""
        steps = [step for each in replays if isinstance(step := each.call.steps[module], Experts)]
        chosen, gates = (
            torch.cat([step.arguments.get()[part].cpu() for step in steps]) for part in (1, 2)
        )
        width, device = steps[0].arguments.get()[0].shape[1], self.loader.device
        clean, moved = (
            self.scratch.table(len(chosen), width),
            self.scratch.table(len(chosen), width),
        )
        pooled, sizes = torch.zeros(width, width, device=device), list[int]()
        for replay, step in zip(replays, steps, strict=True):
            states, reached = step.arguments.get()[0], replay.reach(module)[0]
            inputs = states if reached is None else reached
            rows = slice(sum(sizes), sum(sizes) + len(states))
            clean[rows], moved[rows] = states, inputs
            sizes.append(len(states))
            add_outer_products(pooled, inputs, inputs, may_be_rough=True)
        pooled = pooled.tril() + pooled.tril(-1).T
        outputs: torch.Tensor | None = None
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            chunks = list(zip(tokens.split(BATCH_TOKENS), places.split(BATCH_TOKENS), strict=True))
            parts = [
                (clean[rows], moved[rows], chosen[rows, ranks, None], gates[rows, ranks, None])
                for rows, ranks in chunks
            ]
            for (rows, _), made in zip(
                chunks, self._round_expert(module, parts, pooled), strict=True
            ):
                outputs = (
                    self.scratch.table(len(chosen), made.shape[1]) if outputs is None else outputs
                )
                outputs.index_add_(0, rows, made.cpu())
        for replay, part in zip(
            replays, outputs.split(sizes) if outputs is not None else (), strict=True
        ):
            replay.expert_outputs[module] = self.scratch.hold(part.to(device, copy=True))

    def _round_expert(
        self, module: nn.Module, parts: Sequence[Sequence[torch.Tensor]], pooled: torch.Tensor
    ) -> list[torch.Tensor]:
        """Returns the rounded expert's gated outputs. The module is run with only its tokens."""
        rounded: dict[str, Product] = {}
        replays, gates = [], []
        for part in parts:
            clean, moved, chosen, gate = (each.to(self.loader.device) for each in part)
            recorder = Recorder(self.loader, self.scratch, self.output.schemes)
            with recorder.recording({0: module}, is_expert=True):
                module(clean, chosen, gate)
            drift = self.scratch.hold(moved - clean)
            replays.append(Replay(recorder.calls[0], drift, self.loader, self.scratch, rounded))
            gates.append(gate)
        self._round_steps(replays, rounded, gates, pooled)
        return [replay.finish() for replay in replays]


def _keys_of(batches: Iterable[Steps]) -> list[str | nn.Module]:
    return list(dict.fromkeys(key for steps in batches for key in steps))


def _multiply(bands: Sequence[Held], inputs: torch.Tensor) -> torch.Tensor:
    weights = (pack(band.get()) if is_native(inputs) else band.get() for band in bands)
    parts = [multiply(inputs, weight, may_be_rough=True) for weight in weights]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _add_batch(moments: Moments, replay: Replay, layers: Layers, gate: torch.Tensor | None) -> None:
    inputs, residual = replay.reach(layers.weights[0].name)
    if inputs is None:
        return
    if layers.sums and residual is not None:
        sums = layers.sums.get()
        # A norm follows, so an error counts relative to the size of its token's state.
        factors = sums.norm(dim=1, keepdim=True).clamp(min=1e-6).reciprocal()
        moments.add(inputs * factors, aims=(sums - residual).mul_(factors))
    elif layers.inputs and (clean := layers.inputs.get()).shape == inputs.shape:
        drift = clean.float().sub_(inputs)
        if gate is not None and len(gate) == len(inputs):
            inputs, drift = inputs * gate, drift * gate
        moments.add(inputs, drift)
    layers.inputs = layers.sums = None
