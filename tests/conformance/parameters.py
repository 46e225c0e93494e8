"""Compares the parameters that a runtime holds of an output with those that it holds of the source.

Codes are decoded here, from the runtime's own fused and split parameters. None of our decoders is
used, so a scale that lands beside the wrong rows shows as a wrong weight.
"""

import re
import shlex
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

EXACT = 0.01
"""Rows of values that were only cast have a smaller relative error than this."""

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BLOCK = 128
_CALIBRATED = re.compile(r"(input_(?:global_)?scale|[._][kv]_scale)$")


class Output(NamedTuple):
    source: Path
    folder: Path
    limit: float
    """No row of a weight may have a larger relative error."""
    snippet: str


class Outcome(NamedTuple):
    status: str
    """This is a status of the table's, or `unchecked` if it loads and its source does not."""
    detail: str = ""


def judged(output, load_output, load_source, needs_scales=True):
    """Both functions return a model's parameters, as `held_by` gives them."""
    try:
        found = load_output()
    except Exception as error:
        return Outcome("refuses", described(error))
    try:
        expected = load_source()
    except Exception as error:
        return Outcome("unchecked", described(error))
    faults = chain(
        _wrong_weights(found, expected, output.limit),
        _wrong_scales(found, output.folder, needs_scales),
    )
    return next((Outcome("misreads", fault) for fault in faults), Outcome("loads"))


def server_judge(load):
    """Returns the judge of a server whose `load` gives what one rank holds of a folder."""
    load_source = lru_cache(maxsize=3)(load)

    def judge(output, size, rank):
        options = options_of(output.snippet)
        return judged(
            output,
            lambda: load(output.folder, size, rank, **options),
            lambda: load_source(output.source, size, rank),
        )

    return judge


def options_of(command):
    """Returns a server's flags as the keywords that its Python takes."""
    flags = shlex.split(command, comments=True)
    pairs = (pair for pair in pairwise(flags) if pair[0].startswith("--"))
    return {flag[2:].replace("-", "_"): value for flag, value in pairs if flag != "--model-path"}


def described(error):
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    file = "/".join(last.tb_frame.f_code.co_filename.split("/")[-2:])
    return (
        f"{type(error).__name__}: {' '.join(str(error).split())[:200]} at {file}:{last.tb_lineno}"
    )


@torch.no_grad()
def poison(model):
    """Runtimes do not look for parameters that a quantized checkpoint leaves unfilled."""
    for parameter in model.parameters():
        if _has_values(parameter):
            parameter.data.view(-1).view(torch.uint8).fill_(255)


def _has_values(parameter):
    return not torch.nn.parameter.is_lazy(parameter) and not parameter.is_meta and parameter.numel()


class Held(NamedTuple):
    values: torch.Tensor
    widths: list[int] | None
    """A fused layer's members have so many rows each."""
    is_transposed: bool


def held_by(model):
    held = {}
    for name, parameter in model.named_parameters():
        if _has_values(parameter):
            widths = getattr(model.get_submodule(name.rpartition(".")[0]), "logical_widths", None)
            held[name] = Held(parameter.data, widths, getattr(parameter, "is_transposed", False))
    return held


def _wrong_weights(found, expected, limit):
    for name, (wanted, *_) in expected.items():
        if not (codes := found.get(f"{name}_packed") or found.get(name)):
            yield f"{name} is missing"
            continue
        is_coded = codes.values.element_size() == 1 or f"{name}_packed" in found
        try:
            values = _decoded(found, name, codes, wanted.shape[-1]) if is_coded else codes.values
        except RuntimeError:
            yield f"the parts of {name} do not fit each other"
            continue
        values, wanted = values.float(), wanted.float()
        if values.ndim == 3:
            values = _without_padding(values, name, wanted.shape)
        if values.shape != wanted.shape:
            yield f"{name} is {list(values.shape)}, not {list(wanted.shape)}"
            continue
        # Rows of zeros are padding, and what the source leaves unfilled is no weight.
        sizes = wanted.norm(dim=-1)
        errors = ((values - wanted).norm(dim=-1) / sizes)[sizes > 0]
        if errors.isnan().any():
            yield f"{name} or its scale is unfilled"
        elif (errors > (limit if wanted.ndim > 1 else EXACT)).any():
            yield f"{name} has a row with a relative error of {errors.max():.2f}"


def _without_padding(stack, name, shape):
    """Kernels for 4 bits want their experts wider. A gate and its up are padded each by itself."""
    if name.endswith("w13_weight") and stack.shape[1] > shape[1]:
        stack = torch.cat([half[:, : shape[1] // 2] for half in stack.chunk(2, 1)], 1)
    return stack[:, : shape[1], : shape[2]]


def _decoded(found, name, codes, cols):
    def part(*endings):
        held = next(filter(None, (found.get(name + ending) for ending in endings)), None)
        return held and (held.values.mT if codes.is_transposed else held.values)

    stored = codes.values.mT if codes.is_transposed else codes.values
    if stored.dtype == torch.uint8:
        values = _FP4[_fields(stored, 4, 2)]
    elif stored.dtype == torch.int32:
        bits = 4 if stored.shape[-1] < cols // 6 else 8
        values = _fields(stored, bits, 32 // bits)[..., :cols].float()
        zeros = part("_zero_point")
        if zeros is None:
            values -= 1 << (bits - 1)
        else:
            zeros = _fields(zeros.mT, bits, 32 // bits).mT[..., : values.shape[-2], :]
            values -= _spread(zeros, values, codes.widths)
    else:
        values = stored.float()
    if (scales := part("_scale", "_scale_inv")) is None:
        return values
    if scales.dtype == torch.uint8:
        scales = 2.0 ** (scales.float() - 127)
    values = values * _spread(scales, values, codes.widths, stored.dtype == torch.float8_e4m3fn)
    if (multiplier := part("_scale_2")) is not None:
        values = values * _spread(multiplier, values, codes.widths)
    if (divisor := part("_global_scale")) is not None:
        values = values / _spread(divisor, values, codes.widths)
    return values


def _fields(words, bits, count):
    shifts = torch.arange(count) * bits
    return ((words.long().unsqueeze(-1) >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _spread(table, values, widths, in_blocks=False):
    """Returns the table's entry for each of the values."""
    *experts, rows, cols = values.shape
    table = table.float()
    if table.ndim < values.ndim:  # It has one for each member of a fused layer.
        table = table.reshape(*experts, -1)
        count = table.shape[-1]
        repeats = torch.tensor(widths) if widths and len(widths) == count else rows // count
        return table.repeat_interleave(repeats, -1).unsqueeze(-1)
    for axis, size in ((-2, rows), (-1, cols)):
        if table.shape[axis] not in (1, size):
            step = _BLOCK if in_blocks else size // table.shape[axis]
            table = table.repeat_interleave(step, axis).narrow(axis, 0, size)
    return table


def _wrong_scales(found, folder, are_needed):
    """Each calibrated scale must be one of those that its layer has in the files."""
    stored = {}
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in filter(_CALIBRATED.search, tensors.keys()):
                stored.setdefault(_place(name), []).append(tensors.get_tensor(name).item())
    kinds, held = {kind for _, kind in stored}, set()
    for name, (values, *_) in found.items():
        if _CALIBRATED.search(name) and (place := _place(name))[1] in kinds:
            held.add(place)
            wanted = torch.tensor(stored.get(place, []))
            matches = torch.isclose(values.float().reshape(-1, 1), wanted, rtol=0.01).any(1)
            if place in stored and not matches.all():
                yield f"{name} is {'unfilled' if values.isnan().any() else 'wrong'}"
    for layer, kind in stored.keys() - held if are_needed else ():
        yield f"the {kind} scales of layer {layer} are dropped"


def _place(name):
    layer = re.search(r"\.(\d+)\.", name)
    return layer and layer[1], _CALIBRATED.search(name)[1].lstrip("._").partition("_")[0]
