"""Pools a batch's hidden states into embeddings, as sentence-transformers does."""

from collections.abc import Callable, Sequence

import torch

from weighbridge.checkpoint.embedder import EmbedderModule
from weighbridge.formats.registry import read_checkpoint
from weighbridge.runner.faults import UnknownClassError
from weighbridge.storage.snapshot import Snapshot
from weighbridge.torch.arrays import to_torch
from weighbridge_kernels.dtypes import F32


def _weighted_mean(states: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1.0, states.shape[1] + 1, device=states.device)
    return weights @ states / weights.sum()


_POOLINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cls": lambda states: states[:, 0],
    "max": lambda states: states.amax(1),
    "mean": lambda states: states.mean(1),
    "mean_sqrt_len_tokens": lambda states: states.sum(1) / states.shape[1] ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[:, -1],
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


def embed(states: torch.Tensor, modules: Sequence[EmbedderModule] | None) -> torch.Tensor:
    """Embeds a batch that has no padding. With no modules, sentence-transformers takes the mean."""
    values = states.mean(1) if modules is None else states
    for module in modules or ():
        modes = module.settings.get("modes", ())
        if module.kind == "Pooling" and modes and set(modes) <= _POOLINGS.keys():
            values = torch.cat([_POOLINGS[mode](values) for mode in modes], -1)
        elif module.kind == "Dense":
            values = _dense(values, module)
        elif module.kind not in ("Normalize", "Dropout"):  # Neither changes a cosine.
            raise UnknownClassError(
                f"Weighbridge does not run this embedder's {module.kind} module"
            )
    return values


def _dense(values: torch.Tensor, module: EmbedderModule) -> torch.Tensor:
    activation = str(module.settings.get("activation_function", "Tanh")).rpartition(".")[2]
    if module.weights is None or activation not in _ACTIVATIONS:
        raise UnknownClassError(f"Weighbridge does not run a Dense module with {activation}")
    name = module.weights.name.rpartition("/")[2]
    stored = read_checkpoint(Snapshot(module.weights.uri, {name: module.weights})).tensors
    parts = {n: to_torch(t.read(dtype=F32)).to(values.device) for n, t in stored.items()}
    values = values @ parts["linear.weight"].T + parts.get("linear.bias", 0)
    activated: torch.Tensor = getattr(torch.nn, activation)()(values)
    return activated
