"""Builds a model's class on the meta device, and holds each parameter to the stored tensors."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint, Tensor
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import is_diffusers
from weighbridge.families.drafts import declares_drafts
from weighbridge.families.experts import stacks_for_loading
from weighbridge.quality.checks import Examination
from weighbridge.quality.gates import verdict_of
from weighbridge.quality.names_and_shapes import (
    MAX_FINDINGS,
    UNUSED_IN_INFERENCE,
    absurd_counts,
    has_own_code,
)
from weighbridge.runner.classes import NO_OWN_CODE, Fit, build
from weighbridge.runner.faults import CannotRun, UnknownClassError

_SPARE_PARAMETERS = 5000
_SPARE_BUFFER_BYTES = 1 << 32


def check_loading(checkpoint: Checkpoint, model_class: Any, as_stored: bool = True) -> Examination:
    """Fills the class, or raises `UnknownClassError` if the checkpoint is meant for its own code.

    With `as_stored`, a quantized checkpoint is also loaded as its codes and scales.
    """
    findings = absurd_counts(checkpoint) or _fill(checkpoint, model_class)
    account = f"The tensors fill every parameter of {model_class.__name__}"
    is_quantized = checkpoint.rules.stock_loading == "quantized" and not is_diffusers(checkpoint)
    if verdict_of(findings) == "fail":
        if has_own_code(checkpoint):
            misfit = f"it does not fit {model_class.__name__} ({findings[0].message})"
            raise UnknownClassError(f"{misfit}, {NO_OWN_CODE}")
    elif as_stored and (stacks := stacks_for_loading(checkpoint)):
        message = (
            f"transformers wants the experts in one stack, {min(stacks)}. It silently makes that "
            "up, and leaves the single experts unloaded."
        )
        findings.append(finding("warn", FindingCode.TRANSFORMERS_MISREADS, message))
    elif as_stored and is_quantized:
        findings += _fill_quantized(checkpoint, model_class)
        account += ", also under the quantization config as transformers reads it"
    elif checkpoint.undecoded or checkpoint.rules.stock_loading == "none":
        account += f", once decoded; no stock loader was tried on the {checkpoint.format} files"
    return Examination(name="loading", account=f"{account}.", findings=findings)


def _fill(checkpoint: Checkpoint, model_class: Any) -> list[Finding]:
    stacks = stacks_for_loading(checkpoint)
    stacked = {part for stack in stacks.values() for expert in stack.experts for part in expert}
    state = {name: _empty(t) for name, t in checkpoint.tensors.items() if t not in stacked}
    state |= {name: torch.empty(stack.shape, device="meta") for name, stack in stacks.items()}
    try:
        with _parameter_limit(2 * len(checkpoint.tensors) + _SPARE_PARAMETERS):
            module, fit = build(model_class, checkpoint, state, on_meta=True)
    except UnknownClassError:
        raise
    except CannotRun as obstacle:
        message = f"{checkpoint.uri} does not load, as {obstacle}."
        return [finding("fail", FindingCode.UNLOADABLE, message)]
    size = sum(buffer.nbytes for buffer in module.buffers())
    if size > _SPARE_BUFFER_BYTES + 4 * checkpoint.stored_bytes:
        message = (
            f"{CONFIG_NAME} calls for {size:,} bytes of buffers; check the lengths that it sets"
        )
        return [finding("fail", FindingCode.CONFIG_MISMATCH, message)]
    return _misfits(checkpoint, fit)


def _misfits(checkpoint: Checkpoint, fit: Fit) -> list[Finding]:
    idle = [name for name in fit.missing if UNUSED_IN_INFERENCE.search(name)]
    lacking = [name for name in fit.missing if name not in idle]
    wrong = [(name, FindingCode.MISSING_TENSOR, "lacks it") for name in lacking]
    for name, stored, needed in fit.misshapen:
        wrong.append((name, FindingCode.WRONG_SHAPE, f"holds {stored} in place of {needed}"))
    findings = []
    for name, code, problem in sorted(wrong)[:MAX_FINDINGS]:
        message = f"{CONFIG_NAME} calls for {name}, and {checkpoint.uri} {problem}"
        findings.append(finding("fail", code, message, name))
    if idle:
        message = (
            f"{idle[0]} is not stored. The model makes it up, and its main output does not use it."
        )
        findings.append(finding("info", FindingCode.MISSING_TENSOR, message, idle[0]))
    if fit.unused:
        message = f"The model does not use {len(fit.unused)} tensors, such as {fit.unused[0]}."
        # Another task's head is left over harmlessly, but a layer's own tensor should be used.
        is_of_layer = any(word.isdigit() for name in fit.unused for word in name.split("."))
        matters = is_of_layer and not declares_drafts(checkpoint)
        findings.append(finding("warn" if matters else "info", FindingCode.UNUSED_TENSORS, message))
    return findings


def _fill_quantized(checkpoint: Checkpoint, model_class: Any) -> list[Finding]:
    """Loads the codes and scales. It only warns, as a serving runtime may read them rightly."""
    stored = checkpoint.undecoded or checkpoint
    state = {name: _empty(tensor) for name, tensor in stored.tensors.items()}
    try:
        with redirect_stderr(io.StringIO()):  # compressed-tensors always draws progress bars.
            _, fit = build(model_class, stored, state, on_meta=True)
    except CannotRun as obstacle:
        message = f"transformers does not load the quantized files, as {obstacle}."
        return [finding("warn", FindingCode.TRANSFORMERS_REFUSES, message)]
    unfilled = [name for name in fit.missing if not UNUSED_IN_INFERENCE.search(name)]
    unfilled = [name for name in unfilled if not name.endswith("zero_point")]
    dropped = [name for name in fit.unused if ".weight_" in name and "zero_point" not in name]
    unused = set(fit.unused)
    # A module that the class lacks loses its weight too, and does no harm.
    dropped = [name for name in dropped if f"{name.rpartition('.')[0]}.weight" not in unused]
    if fit.misshapen:
        name, found, needed = fit.misshapen[0]
        message = (
            f"transformers does not load the quantized files: {name} is {found}, not {needed}."
        )
        return [finding("warn", FindingCode.TRANSFORMERS_REFUSES, message, name)]
    if unfilled:
        message = (
            f"transformers silently makes up {len(unfilled)} tensors, such as {unfilled[0]}. "
            "It holds the quantization config to such names, which may differ from the stored ones."
        )
        return [finding("warn", FindingCode.TRANSFORMERS_MISREADS, message, unfilled[0])]
    if dropped and not declares_drafts(checkpoint):
        message = f"transformers drops {len(dropped)} scales, such as {dropped[0]}, silently."
        return [finding("warn", FindingCode.TRANSFORMERS_MISREADS, message, dropped[0])]
    return []


def _empty(tensor: Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device="meta")


@contextmanager
def _parameter_limit(parameters: int) -> Iterator[None]:
    """Stops the building of a class that has far more parameters than are stored."""
    seen: set[tuple[int, str]] = set()
    thread = threading.get_ident()

    def count(module: torch.nn.Module, name: str, _: object) -> None:
        if threading.get_ident() == thread:
            seen.add((id(module), name))
            if len(seen) > parameters:
                raise CannotRun(f"{CONFIG_NAME} calls for over {parameters:,} tensors")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield
