"""Reads SGLang's rank files back as the model: unpacked, unfused, joined and unpadded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.config import FLOAT_DTYPES
from weighbridge.checkpoint.side_files import read_config, select_side_files
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.checkpoint.views import Concatenated, View, matrices_of
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.containers.safetensors.header import read_header
from weighbridge.formats.containers.safetensors.shards import merge_shards, shard_file
from weighbridge.formats.layouts.amx.architecture import read_architecture
from weighbridge.formats.layouts.amx.members import SavedForm, as_saved
from weighbridge.formats.layouts.amx.parameters import (
    Kind,
    Member,
    Parameter,
    kv_scale_names,
    rank_parameters,
)
from weighbridge.formats.layouts.amx.unpacking import (
    METADATA_KEY,
    RULES,
    SGLANG_FORMAT,
    Narrowed,
    StoredWeights,
    damaged,
    in_blocks,
)
from weighbridge.formats.layouts.amx.views import CheckedCopies, SideBySide, Window
from weighbridge.storage.files import File
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot
from weighbridge_kernels.dtypes import E4M3, F32, I8, Array, DType

RANK_FILE = re.compile(r"model-rank-\d+-part-\d+\.safetensors")
_CODES_BY_METHOD = {"fp8": E4M3, "w8a8_int8": I8}


class RankRecord(BaseModel, frozen=True):
    """Each file's header has this record. Only `rank` and `part` differ between files."""

    layout: Literal["sglang"] = "sglang"
    sglang: str
    tp: int = Field(ge=1)
    dtype: str = Field(pattern="^b?float16$")
    is_fp8: bool
    spelling: SavedForm
    parts: int = Field(default=1, ge=1)
    rank: int = 0
    part: int = 0

    def at(self, rank: int, part: int) -> "RankRecord":
        return self.model_copy(update={"rank": rank, "part": part})

    @property
    def file_name(self) -> str:
        return f"model-rank-{self.rank}-part-{self.part}.safetensors"

    def launch_command(self, is_int8: bool) -> str:
        return (
            "SGLANG_USE_CPU_ENGINE=1 python -m sglang.launch_server --model-path . --device cpu "
            f"--load-format sharded_state --tp {self.tp} --dtype {self.dtype}"
        ) + (" --quantization w8a8_int8" if is_int8 else "")


def read(snapshot: Snapshot) -> Checkpoint:
    record, ranks = _read_ranks(snapshot)
    config = read_config(snapshot)
    quantization = (config or {}).pop("quantization_config", None)
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    codes = _CODES_BY_METHOD.get(str(method))
    side_files = select_side_files(snapshot)
    stored = Checkpoint(snapshot.uri, SGLANG_FORMAT, config, dict(ranks[0]), side_files)
    model = read_architecture(stored)
    copies: dict[str, list[Tensor]] = {}
    parameters = rank_parameters(model, record.tp, record.is_fp8)
    for parameter in parameters:
        for tensor in _members(parameter, ranks, FLOAT_DTYPES[record.dtype], codes):
            copies.setdefault(tensor.name, []).append(tensor)
    for rank in ranks:  # SGLang refuses a key too few or too many.
        for name in kv_scale_names(model) if record.is_fp8 else ():
            rank.take_as(name, F32, ())
        if rank:
            raise damaged(rank.where, f"{next(iter(rank))} is not what config.json calls for")
    members = {name: _checked_copies(tensors) for name, tensors in copies.items()}
    tensors = as_saved(members, parameters, record.spelling)
    rules = replace(RULES, launch_command=record.launch_command(codes == I8))
    return replace(stored, tensors={name: in_blocks(t) for name, t in tensors.items()}, rules=rules)


def _read_file(file: File) -> tuple[RankRecord, list[PlainTensor]]:
    tensors, metadata = read_header(file)
    if METADATA_KEY not in metadata:
        raise CheckpointError(
            ErrorCode.UNKNOWN_FORMAT,
            f"{file.uri} is a runtime's saved state, and does not say whether it is already "
            "packed; start from the model that it was made from",
        )
    try:
        return RankRecord.model_validate_json(metadata[METADATA_KEY]), tensors
    except ValidationError:
        raise damaged(file.uri, f"`{METADATA_KEY}` in its header cannot be read") from None


def _read_ranks(snapshot: Snapshot) -> tuple[RankRecord, list[StoredWeights]]:
    files = [file for name, file in snapshot.files.items() if RANK_FILE.fullmatch(name)]
    with Pool(files[0].remote) as pool:
        headers = dict(zip((f.name for f in files), pool.map(_read_file, files), strict=True))
    first = headers[files[0].name][0]
    ranks = []
    for rank in range(first.tp):
        found = []
        for expected in (first.at(rank, part) for part in range(first.parts)):
            file = shard_file(snapshot, expected.file_name, files[0].name)
            record, tensors = headers.pop(file.name)
            if record != expected:
                raise damaged(file.uri, "it was renamed, or comes from another conversion")
            found += tensors
        where = f"{snapshot.folder}, rank {rank}"
        ranks.append(StoredWeights(where, merge_shards(snapshot, found, {})))
    if headers:
        raise damaged(snapshot.folder, f"{next(iter(headers))} comes from another conversion")
    return first, ranks


def _matrices(
    parameter: Parameter, rank: StoredWeights, dtype: DType, codes: DType | None
) -> list[Tensor]:
    name, shape = parameter.name, parameter.shape
    if parameter.kind is Kind.BIAS:
        return [Narrowed(rank.take_as(name, F32, shape), dtype)]
    if parameter.obstacle:
        return matrices_of(rank.take_as(name, dtype, shape))
    if codes is not None and parameter.kind is Kind.LINEAR and rank[name].dtype == codes:
        return rank.take_packed(name, codes, shape)
    return rank.take_packed(name, dtype, shape)


def _members(
    parameter: Parameter, ranks: Sequence[StoredWeights], dtype: DType, codes: DType | None
) -> Iterator[Tensor]:
    by_rank = [_matrices(parameter, rank, dtype, codes) for rank in ranks]
    is_vector = len(parameter.shape) == 1
    for fused, *matrices in zip(parameter.matrices, *by_rank, strict=True):
        start = 0
        for member in fused:
            origin = (0, start) if is_vector else (start, 0)
            yield _Unpadded(member, [Window(matrix, origin, member.held) for matrix in matrices])
            start += member.held[1 if is_vector else 0]


def _checked_copies(copies: Sequence[Tensor]) -> Tensor:
    problem = damaged(copies[0].name, "its copies differ").message
    return copies[0] if len(copies) == 1 else CheckedCopies(copies, problem)


class _Unpadded(View):
    """This view joins the ranks' shares. SGLang multiplies by the padding, so it must be zeros."""

    def __init__(self, member: Member, shares: Sequence[Tensor]) -> None:
        if member.split == "rows":
            whole: Tensor = Concatenated(member.name, shares)
        else:
            whole = SideBySide(shares) if member.split else _checked_copies(shares)
        super().__init__(whole, member.shape, name=member.name)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        values = self.whole.read(start, self.whole.rows if stop == self.rows else stop, dtype)
        rows = stop - start
        if values.shape == (rows, self.cols):
            return values
        if values[rows:].any() or values[:, self.cols :].any():
            raise damaged(self.name, "its padding is not zeros")
        return values[:rows, : self.cols].copy()
