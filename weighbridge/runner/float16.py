"""Watches a model that runs in float32 for activations that float16 could not hold."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from weighbridge.runner.head import standing_in

_LARGEST = torch.finfo(torch.float16).max


@contextmanager
def watching_float16_range(model: Any, on_overflow: Callable[[str, float], None]) -> Iterator[None]:
    """Calls `on_overflow` with a module's name and each of its peaks that is too large."""
    # A class that keeps some layers in float32 thereby keeps the stream between its blocks so.
    wide = {
        *(model._keep_in_fp32_modules or ()),
        *(getattr(model, "_keep_in_fp32_modules_strict", None) or ()),
    }
    has_wide_stream = any(
        isinstance(module, nn.Linear) and name.rpartition(".")[2] in wide and "gate" not in name
        for name, module in model.named_modules()
    )

    def note(name: str, values: Any) -> None:
        values = values[0] if isinstance(values, tuple | list) and values else values
        if type(values) is torch.Tensor and values.is_floating_point() and values.numel():
            peak = float(values.abs().max())
            if _LARGEST < peak < 1e37:  # Beyond that, it is a mask.
                on_overflow(name, peak)

    def watch(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, nn.Linear):
            note(name, inputs)
        note(name, output)

    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    blocks = {id(block) for each in lists for block in each if not _clips(block)}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            has_weights = next(module.parameters(recurse=False), None) is not None
            is_narrow = has_weights or (id(module) in blocks and not has_wide_stream)
            if is_narrow and wide.isdisjoint(name.split(".")):
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
                if name.endswith(".experts"):
                    _watch_products(module, partial(note, name), hooks)
        yield


def _clips(block: nn.Module) -> bool:
    """Returns whether the block holds its output to float16's range, as Flux's do."""
    return 65504 in inspect.unwrap(type(block).forward).__code__.co_consts


def _watch_products(module: nn.Module, note: Callable[[Any], None], hooks: ExitStack) -> None:
    """Watches the products of stacked experts, which have no linear layers to set a hook on."""

    class Watcher(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            if func in (nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.bmm):
                note(args)
                note(result)
            return result

    def watched(*arguments: Any, forward: Any = module.forward, **options: Any) -> Any:
        with Watcher():
            return forward(*arguments, **options)

    hooks.enter_context(standing_in(module, watched))
