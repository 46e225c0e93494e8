"""Builds a runnable model from a checkpoint, with stock classes and never its own code."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import nn

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.experts import stacks_for_loading
from weighbridge.families.roles import module_of, name_in_tower
from weighbridge.runner.classes import build, class_of
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.fetching import Prefetcher
from weighbridge.runner.lazy_weights import lazy_stack, lazy_weight, move_to
from weighbridge.runner.loader import Loader
from weighbridge.runner.memory import spare_bytes
from weighbridge.runner.shelves import Shelf
from weighbridge.storage.parallel import Pool
from weighbridge.torch.qdq import round_inputs_natively

KvHook = Callable[[int, str, torch.Tensor], torch.Tensor]
"""A hook gets a layer's number, `k` or `v`, and the states, and returns those for attention."""


@dataclass
class Model:
    checkpoint: Checkpoint
    module: Any
    loader: Loader
    on_kv: KvHook | None
    shelf: Shelf | None = None
    trims_memory: bool = True
    """A streamed model hands freed memory back after each block."""

    @property
    def body(self) -> nn.Module:
        """Returns the innermost model around the blocks, whose output the head takes."""
        return self._body_and_blocks[0]

    @property
    def blocks(self) -> nn.ModuleList:
        """Returns the outermost list of modules that has the most weights."""
        return self._body_and_blocks[1]

    @cached_property
    def _body_and_blocks(self) -> tuple[nn.Module, nn.ModuleList]:
        def size(name: str) -> int:
            return sum(parameter.numel() for parameter in modules[name].parameters())

        modules = dict(self.module.named_modules())
        lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
        if not lists:
            raise CannotRun("its class has no list of layers")
        name = body = max([name for name in lists if not name_in_tower(name)] or lists, key=size)
        while body and not isinstance(modules[body], transformers.PreTrainedModel):
            body = body.rpartition(".")[0]
        return modules[body], modules[name]

    def takes(self, argument: str) -> bool:
        return argument in arguments_of(self.module.forward)

    def cache_options(self, keeps_states: bool) -> dict[str, Any]:
        if self.on_kv is None:
            return {"use_cache": keeps_states}
        cache = _HookedCache(self.module.config, self.on_kv, keeps_states)
        return {"use_cache": True, "cache" if self.takes("cache") else "past_key_values": cache}

    def unrounded_inputs(self) -> list[Finding]:
        """Returns a note on the layers whose inputs were not rounded when the model ran."""
        if not (names := sorted(self.loader.observations.unrounded)):
            return []
        message = (
            f"{len(names)} layers, such as {module_of(names[0])}, ran on their stored weights but "
            "on unrounded inputs: the model's class does not run them as linear layers."
        )
        return [finding("info", FindingCode.INPUTS_NOT_ROUNDED, message)]


def arguments_of(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    resident: bool = True,
    prefetch_bytes: int = 0,
    model_class: Any = None,
) -> Model:
    """Returns the model in float32, so that the arithmetic adds no rounding. No matrix is read yet.

    The checkpoint must have passed `check_loading`: whatever it lacks would be made up here.
    """
    pool = Pool(any(tensor.remote for tensor in checkpoint.tensors.values()))
    # It is built on the CPU, as transformers would reserve room on a GPU for all the weights.
    loader = Loader(pool, torch.device("cpu"), resident)
    # The class keeps whatever it computes from the weights now, in place of the lazy ones.
    loader.bytes_left_whole = math.inf if resident else spare_bytes()
    module = _build_lazily(model_class or class_of(checkpoint), checkpoint, loader)
    loader.bytes_left_whole = math.inf
    if device != loader.device:
        move_to(module, loader, device)
    if prefetch_bytes:
        loader.prefetcher = Prefetcher(device, prefetch_bytes)
    return Model(checkpoint, module, loader, _rounding_hook(checkpoint))


def twin_of(model: Model) -> Model:
    """Returns the model with modules of its own, so that two threads can run it on the CPU."""
    return replace(model, module=_build_lazily(type(model.module), model.checkpoint, model.loader))


def _build_lazily(model_class: Any, checkpoint: Checkpoint, loader: Loader) -> Any:
    tensors, stacks = checkpoint.tensors, stacks_for_loading(checkpoint)
    stacked = {part for stack in stacks.values() for expert in stack.experts for part in expert}
    state = {name: lazy_weight(t, loader) for name, t in tensors.items() if t not in stacked}
    state |= {name: lazy_stack(stack, loader) for name, stack in stacks.items()}
    return build(model_class, checkpoint, state, on_meta=False)[0]


class _HookedCache(transformers.DynamicCache):
    """This cache shows `hook` the values and the rotated keys. One pass keeps none."""

    def __init__(self, config: Any, hook: KvHook, keeps_states: bool) -> None:
        super().__init__(config=config)
        self._hook, self._keeps_states = hook, keeps_states

    def update(self, keys: Any, values: Any, layer_idx: int, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        states = self._hook(layer_idx, "k", keys), self._hook(layer_idx, "v", values)
        return (
            super().update(*states, layer_idx, *rest, **options) if self._keeps_states else states
        )


def _rounding_hook(checkpoint: Checkpoint) -> KvHook | None:
    scales = {key: float(scale.read().item()) for key, scale in checkpoint.kv_scales.items()}
    if not scales or (rounding := checkpoint.rules.kv_rounding) is None:
        return None

    def rounded(layer: int, part: str, states: torch.Tensor) -> torch.Tensor:
        scale = scales.get((layer, part))
        return states if scale is None else round_inputs_natively(states, rounding, scale)

    return rounded
