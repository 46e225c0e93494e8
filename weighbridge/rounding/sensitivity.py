"""Estimates the KL that rounding each weight would cause, from one backward pass.

With labels drawn from the model itself, a weight's squared gradient is its Fisher information. So
independent errors cost half the sum of (gradient x error)^2.
"""

from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from weighbridge.checkpoint import Tensor
from weighbridge.rounding.moments import require_finite_inputs
from weighbridge.rounding.scratch import Scratch
from weighbridge.rounding.solver import bands_of, energy_of, round_alone
from weighbridge.rounding.weighted import damp, local_moments
from weighbridge.runner.blocks import body_output
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.head import head_inputs, logits_of, standing_in
from weighbridge.runner.models import Model
from weighbridge.runner.passes import Batch
from weighbridge.runner.products import product
from weighbridge.writing.grids import Grid

_CHUNK_LOGITS = 1 << 25


class Sensitivity:
    """The costs are sums over the tokens of all batches, by a weight's name."""

    def __init__(
        self,
        model: Model,
        scratch: Scratch,
        wanted: Container[str],
        grids: Callable[[Tensor], tuple[Grid, Grid]],
        is_calibrated: bool,
        on_layer: Callable[[], None],
    ) -> None:
        """`grids` gives a weight's low format and its high one."""
        self._model, self._scratch, self._wanted, self._grids = model, scratch, wanted, grids
        self._is_calibrated, self._on_layer = is_calibrated, on_layer
        self.costs: dict[str, list[float]] = {}

    def add(self, batch: Batch, seed: int) -> None:
        model = self._model
        model.module.requires_grad_(False)
        anchor = torch.zeros((), requires_grad=True)  # It makes autograd see every layer.
        saving = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: self._scratch.hold(tensor.detach().clone()), lambda held: held.get()
        )
        with (
            torch.enable_grad(),
            saving,
            model.loader.intercepting(partial(_Linear.apply, self, anchor)),
        ):
            states = self._run_body(batch)
            last = states.detach().requires_grad_()
            generator = torch.Generator().manual_seed(seed)
            vocabulary = model.module.config.get_text_config().vocab_size
            for logits in logits_of(model, batch, last, max(16, _CHUNK_LOGITS // vocabulary)):
                logits.backward(_gradient_of_drawn_labels(logits.detach(), generator))
            states.backward(last.grad)

    def _run_body(self, batch: Batch) -> torch.Tensor:
        """Keeps only each block's inputs, and has the block run again on the way back."""
        with ExitStack() as hooks:
            for block in self._model.blocks:
                again = partial(checkpoint, block.forward, use_reentrant=False)
                hooks.enter_context(standing_in(block, again))
            states = head_inputs(self._model, body_output(self._model, batch), batch)
        if not states.requires_grad:
            raise CannotRun("its class does not run its weights as linear layers")
        return states

    def forward(self, inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
        require_finite_inputs(weight, inputs.detach().sum())
        self._on_layer()
        return self._model.loader.multiply(inputs.detach(), weight)

    def backward(
        self, inputs: torch.Tensor, weight: Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        """Notes the weight's costs, and returns the gradient of its inputs."""
        rows = inputs.detach().reshape(-1, weight.cols)
        gradient, of_inputs = gradient.reshape(-1, weight.rows), torch.zeros_like(rows)
        grids = self._grids(weight) if weight.name in self._wanted and len(rows) else ()
        for band, values in bands_of(weight, rows.device):
            part = gradient[:, slice(*band)].contiguous()
            of_inputs += product(part, values)
            of_weight = product(part.T, rows) if grids else values
            for place, grid in enumerate(grids):
                errors, share = self._errors(values, grid, rows)
                cost = share * float(errors.mul_(of_weight).square().sum()) / 2
                self.costs.setdefault(weight.name, [0, 0])[place] += cost
        self._on_layer()
        return of_inputs.view(inputs.shape)

    def _errors(
        self, values: torch.Tensor, grid: Grid, rows: torch.Tensor
    ) -> tuple[torch.Tensor, float]:
        """Returns the weights' errors, and the share of them that does not cancel in the output."""
        if not self._is_calibrated:
            return values - round_alone(values, grid, None).values, 1
        moments = local_moments(rows, grid)
        energies = damp(moments, len(rows))
        errors = values - round_alone(values, grid, moments).values
        return errors, energy_of(errors, moments) / (energy_of(errors, energies) or 1)


class _Linear(torch.autograd.Function):
    """The weight is read again on the way back, so that no more than one is in memory."""

    @staticmethod
    def forward(
        context: Any,
        sensitivity: Sensitivity,
        anchor: torch.Tensor,
        inputs: torch.Tensor,
        weight: Tensor,
    ) -> torch.Tensor:
        context.sensitivity, context.weight = sensitivity, weight
        context.save_for_backward(inputs)
        return sensitivity.forward(inputs, weight)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        [inputs], [gradient] = context.saved_tensors, gradients
        return None, None, context.sensitivity.backward(inputs, context.weight, gradient), None


def _gradient_of_drawn_labels(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    probabilities = functional.softmax(logits, dim=-1)
    draws = torch.rand(len(logits), 1, generator=generator)
    labels = torch.searchsorted(probabilities.cpu().cumsum(-1), draws).clamp(
        max=logits.shape[1] - 1
    )
    labels = labels.to(logits.device)
    return probabilities.scatter_(1, labels, probabilities.gather(1, labels) - 1)
