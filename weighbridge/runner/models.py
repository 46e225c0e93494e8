"""Builds a runnable model from a checkpoint, with stock classes and never its own code."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.experts import stacks_for_loading
from weighbridge.families.roles import module_of
from weighbridge.runner.classes import build, class_of
from weighbridge.runner.fetching import Prefetcher
from weighbridge.runner.kv_cache import KvHook, hooked_cache, rounding_hook
from weighbridge.runner.lazy_weights import Loader, lazy_stack, lazy_weight, move_to
from weighbridge.storage.parallel import Pool


@dataclass
class Model:
    checkpoint: Checkpoint
    module: Any
    loader: Loader
    on_kv: KvHook | None

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.forward).parameters

    def cache_options(self, keeps_states: bool) -> dict[str, Any]:
        if self.on_kv is None:
            return {"use_cache": keeps_states}
        cache = hooked_cache(self.module.config, self.on_kv, keeps_states)
        return {"use_cache": True, "cache" if self.takes("cache") else "past_key_values": cache}

    def unrounded_inputs(self) -> list[Finding]:
        """The answer is known only once the model has run."""
        if not (names := sorted(self.loader.unrounded)):
            return []
        message = (
            f"{len(names)} layers, such as {module_of(names[0])}, ran on their stored weights but "
            "on unrounded inputs: the model's class does not run them as linear layers."
        )
        return [finding("info", FindingCode.INPUTS_NOT_ROUNDED, message)]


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
    tensors, stacks = checkpoint.tensors, stacks_for_loading(checkpoint)
    # Built on the CPU: given a device, transformers reserves room there for all the weights.
    pool = Pool(any(tensor.remote for tensor in tensors.values()))
    loader = Loader(pool, torch.device("cpu"), resident)
    stacked = {part for stack in stacks.values() for expert in stack.experts for part in expert}
    state = {name: lazy_weight(t, loader) for name, t in tensors.items() if t not in stacked}
    state |= {name: lazy_stack(stack, loader) for name, stack in stacks.items()}
    module, _ = build(model_class or class_of(checkpoint), checkpoint, state, on_meta=False)
    if device != loader.device:
        move_to(module, loader, device)
    if prefetch_bytes:
        loader.prefetcher = Prefetcher(device, prefetch_bytes)
    return Model(checkpoint, module, loader, rounding_hook(checkpoint))
