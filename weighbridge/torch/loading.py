"""Loads any checkpoint as torch tensors, straight from its storage and with no job."""

import os
from collections.abc import Iterator

import torch
from torch import nn

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.config import FLOAT_DTYPES
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.formats.containers.gguf.types import TYPES
from weighbridge.formats.layouts.gguf_blocks import packed_data, packed_names, stays_packed
from weighbridge.formats.registry import read_checkpoint
from weighbridge.formats.schemes.ggml import GgmlTensor
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import take_snapshot
from weighbridge.torch.arrays import load_tensor
from weighbridge.torch.module_names import ModuleNames
from weighbridge.writing.stored import plain_dtype
from weighbridge_kernels.dtypes import DType

Location = str | os.PathLike[str]

_PLAIN_TYPE_IDS = {t.plain_dtype: t.id for t in TYPES.values() if t.plain_dtype is not None}


def load_state_dict(
    uri: Location, *, dtype: torch.dtype | None = None, config_from: Location | None = None
) -> dict[str, torch.Tensor]:
    """Returns, in memory, what the `torch` target would write."""
    return dict(iter_weights(uri, dtype=dtype, config_from=config_from))


def iter_weights(
    uri: Location,
    model: nn.Module | None = None,
    packed: bool = False,
    *,
    prefix: str = "",
    strict: bool = True,
    dtype: torch.dtype | None = None,
    config_from: Location | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives names and tensors one at a time. The checkpoint is checked before this returns.

    With `packed`, a GGUF's blocks stay as `X.qweight`, and every `X.qweight_type` comes before
    any data. With `model`, names are those of it, or of its submodule `prefix`, and a weight is
    packed exactly where that has a `qweight`. Unless `strict` is false, the two must match.
    """
    donor = None if config_from is None else take_snapshot("config_from", os.fspath(config_from))
    checkpoint = read_checkpoint(take_snapshot("source", os.fspath(uri)), donor)
    tensors = checkpoint.tensors
    if model is None:
        if prefix:
            raise RequestError(
                ErrorCode.INVALID_REQUEST, "prefix: it names a part of `model`; pass both"
            )
        named = dict(tensors)
        to_pack = {name for name, tensor in tensors.items() if stays_packed(tensor)}
    else:
        names = ModuleNames(_submodule(model, prefix), tensors)
        if strict:
            names.require_match(checkpoint.uri)
        named = {names.yielded[n]: tensor for n, tensor in tensors.items() if n in names.yielded}
        to_pack = {names.yielded[name] for name in names.packed}
    return _load(checkpoint, named, to_pack if packed else set(), _float_dtype(dtype), packed)


def _submodule(model: nn.Module, prefix: str) -> nn.Module:
    try:
        return model.get_submodule(prefix.rstrip("."))
    except AttributeError as error:
        raise RequestError(ErrorCode.INVALID_REQUEST, f"prefix: {error}") from None


def _float_dtype(dtype: torch.dtype | None) -> DType | None:
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in FLOAT_DTYPES:
        raise RequestError(
            ErrorCode.INVALID_REQUEST, f"dtype: use one of {', '.join(FLOAT_DTYPES)}"
        )
    return FLOAT_DTYPES.get(name)


def _load(
    checkpoint: Checkpoint,
    tensors: dict[str, Tensor],
    to_pack: set[str],
    wanted: DType | None,
    as_stored: bool,
) -> Iterator[tuple[str, torch.Tensor]]:
    loads: list[tuple[str, Tensor, DType]] = []
    for name, tensor in tensors.items():
        dtype = plain_dtype(tensor, checkpoint, as_stored) if wanted is None else wanted
        if name not in to_pack:
            loads.append((name, tensor, dtype))
            continue
        data_name, type_name = packed_names(name)
        if isinstance(tensor, GgmlTensor):
            yield type_name, torch.tensor(tensor.type.id)
            loads.append((data_name, packed_data(tensor), tensor.dtype))
        else:
            # The layer has no other place for it, and ggml has types for plain floats.
            yield type_name, torch.tensor(_PLAIN_TYPE_IDS[dtype])
            loads.append((data_name, tensor, dtype))
    with Pool(any(tensor.remote for tensor in tensors.values())) as pool:
        for name, tensor, dtype in loads:
            yield name, load_tensor(tensor, dtype, pool, finite=True)
