"""Follows a linear layer's output to its first use, which may add it to the residual stream."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from weighbridge.runner.products import NativeAttention

_ADDS = (
    torch.add,
    torch.Tensor.add,
    torch.Tensor.add_,
    torch.Tensor.__add__,
    torch.Tensor.__iadd__,
)

OnUse = Callable[[torch.Tensor | None], None]
"""This is given what the output is added to, or None if it is used in any other way."""


class Follower(NativeAttention):
    def __init__(self) -> None:
        super().__init__()
        self._on_use: OnUse | None = None
        self._output: torch.Tensor | None = None

    def follow(self, on_use: OnUse) -> None:
        """Follows the output of the linear layer that is running now."""
        self._on_use, self._output = on_use, None

    def is_output(self, value: Any) -> bool:
        output = self._output
        return (
            output is not None
            and type(value) is torch.Tensor
            and (value.data_ptr(), value.numel()) == (output.data_ptr(), output.numel())
            and value.is_contiguous()
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._output is not None and func is functional.linear:
            self._end(None)
        elif self._output is not None and func in _ADDS and len(args) == 2 and not kwargs:
            for own, other in (args, args[::-1]):
                if self.is_output(own) and type(other) is torch.Tensor and other.shape == own.shape:
                    self._end(other.reshape(-1, other.shape[-1]))
        result = super().__torch_function__(func, types, args, kwargs)
        if self._on_use and self._output is None:
            if func is functional.linear:
                self._output = result
            else:
                self._end(None)
        elif (
            self._on_use and isinstance(result, torch.Tensor | tuple) and not self._is_view(result)
        ):
            self._end(None)
        return result

    def _is_view(self, result: Any) -> bool:
        if isinstance(result, torch.Size):
            return True
        return self.is_output(result) and result._version == 0

    def _end(self, residual: torch.Tensor | None) -> None:
        on_use, self._on_use, self._output = self._on_use, None, None
        if on_use:
            on_use(residual)
