"""Writes the layout `sglang`: each rank's state, as SGLang's `sharded_state` loader copies it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.config import with_dtype
from weighbridge.checkpoint.json_files import fixed_json
from weighbridge.checkpoint.views import Concatenated, stacked
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.contract.job import Action
from weighbridge.contract.targets import AmxTarget
from weighbridge.families.roles import module_of
from weighbridge.families.selection import skipped_tensors
from weighbridge.formats.containers.safetensors.writer import fill_shards, safetensors_file
from weighbridge.formats.layouts.amx import packing
from weighbridge.formats.layouts.amx.architecture import read_architecture
from weighbridge.formats.layouts.amx.members import Members, find_members
from weighbridge.formats.layouts.amx.packing import CODE_DTYPES, KeptCodes, KeptScales, Treatment
from weighbridge.formats.layouts.amx.parameters import (
    SGLANG_VERSION,
    Kind,
    Member,
    Parameter,
    kv_scale_names,
    rank_parameters,
    require_fit,
)
from weighbridge.formats.layouts.amx.sglang_reader import RankRecord
from weighbridge.formats.layouts.amx.treatment import (
    choose_treatment,
    describe,
    half_dtype,
    nothing_to_quantize,
    rounding_findings,
)
from weighbridge.formats.layouts.amx.unpacking import SGLANG_FORMAT, file_metadata
from weighbridge.formats.layouts.amx.views import Finite, SideBySide, Window
from weighbridge.formats.layouts.deepseek import block_config
from weighbridge.formats.schemes.fp8 import BLOCK
from weighbridge.storage.storable import storable
from weighbridge.writing.blueprint import Blueprint, Fate
from weighbridge.writing.stored import (
    StoredTensor,
    fate,
    plain_fate,
    plan_tensors,
    store_plain,
)
from weighbridge_kernels import amx
from weighbridge_kernels.blocks import Block, grid_shape
from weighbridge_kernels.dtypes import E4M3, F32, DType

# The `sharded_state` loader never opens an index. The usual loaders of SGLang and transformers
# do, and stop at a file that is not there; its name is all that they tell the user.
_GUARD = {
    "metadata": {"note": "This index exists to stop loaders that would misread packed weights."},
    "weight_map": {"guard": "AMX-PACKED.launch-SGLang-with--load-format=sharded_state.safetensors"},
}


def design(source: Checkpoint, target: AmxTarget) -> Blueprint:
    model, dtype = read_architecture(source), half_dtype(source)
    unsplit = rank_parameters(model, 1, is_fp8=False)
    members = find_members(source, model, unsplit)
    treatments = _treatments(source, target, unsplit, members)
    quantized = {name: CODE_DTYPES[how] for name, how in treatments.items() if how != "floats"}
    is_fp8 = E4M3 in quantized.values()
    require_fit(model, target.tp, quantized)
    parameters = rank_parameters(model, target.tp, is_fp8)
    weights = [
        [[members.tensors[m.name] for m in fused] for fused in p.matrices] for p in parameters
    ]
    record = RankRecord(
        sglang=SGLANG_VERSION,
        tp=target.tp,
        dtype=dtype.name,
        is_fp8=is_fp8,
        spelling=members.saved_form,
    )
    files = []
    for rank in range(target.tp):
        groups = [
            plan_tensors(_store, parameter, tensors, rank, treatments[parameter.name], dtype)
            for parameter, tensors in zip(parameters, weights, strict=True)
        ]
        if is_fp8:
            groups += [plan_tensors(_store_kv_scale, name) for name in kv_scale_names(model)]
        shards = fill_shards(groups, target.max_shard_size)
        for part, shard in enumerate(shards):
            own = record.at(rank, part).model_copy(update={"parts": len(shards)})
            files.append(safetensors_file(own.file_name, shard, file_metadata(own.model_dump())))
    # Left to itself, SGLang runs a float32 model as float16, and would cast the packed weights.
    config = with_dtype(source.config or {}, dtype.name)
    config["architectures"] = [model.sglang_class.name]
    if quantized:
        config["quantization_config"] = _quantization_config(parameters, quantized, is_fp8)
    command = record.launch_command(bool(quantized) and not is_fp8)
    fates = _fates(source, parameters, members, treatments, dtype)
    cast = [source.tensors[f.name] for f in fates if f.action in (Action.PACK, Action.CAST)]
    launch = f"In the result's folder, on a CPU with AMX and with SGLang {SGLANG_VERSION}, run: "
    findings = [
        *rounding_findings(cast, dtype),
        finding("info", FindingCode.LAUNCH_COMMAND, launch + command),
    ]
    details = {
        "name": "sglang",
        "sglang_version": SGLANG_VERSION,
        "architecture": model.sglang_class.name,
        "tp": target.tp,
        "dtype": dtype.name,
        "quantization": "fp8" if is_fp8 else "int8" if quantized else "none",
        "launch_command": command,
    }
    guard = {"model.safetensors.index.json": fixed_json(_GUARD)}
    return Blueprint(files, config, fates, guard, SGLANG_FORMAT, findings, details=details)


def _treatments(
    source: Checkpoint, target: AmxTarget, parameters: Sequence[Parameter], members: Members
) -> dict[str, Treatment]:
    """Returns each parameter's treatment, which it shares with the rest of SGLang's layer."""
    skipped = skipped_tensors(source, target.skip)
    layers: dict[str, list[Parameter]] = {}
    for parameter in parameters:
        if parameter.kind is Kind.LINEAR:
            layers.setdefault(parameter.layer, []).append(parameter)
    treatments: dict[str, Treatment] = {parameter.name: "floats" for parameter in parameters}
    for layer, own in layers.items():
        weights = [members.tensors[member.name] for p in own for member in p.members]
        left_out = [weight.name for weight in weights if weight.name in skipped]
        if 0 < len(left_out) < len(weights):
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"target.skip: SGLang fuses {left_out[0]} into {layer}; skip all of that or none",
            )
        if left_out and own[0].stack and target.quantize == "int8":
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"target.skip: SGLang cannot leave {layer} out of int8; do not skip experts",
            )
        treatment = choose_treatment(weights, target, may_quantize=not left_out)
        treatments |= {parameter.name: treatment for parameter in own}
    if target.quantize != "none" and set(treatments.values()) == {"floats"}:
        raise nothing_to_quantize(source)
    return treatments


@storable
def _store(
    parameter: Parameter,
    weights: Sequence[Sequence[Tensor]],
    rank: int,
    treatment: Treatment,
    dtype: DType,
) -> list[StoredTensor]:
    """Returns one rank's part of a parameter. `weights` has a tensor for each of its members."""
    name, shape = parameter.name, parameter.shape
    fuse = partial(_fuse, parameter, weights, rank)
    if treatment == "kept":
        return packing.store_kept(name, shape, fuse(KeptCodes), fuse(KeptScales, BLOCK))
    if treatment != "floats":
        exact = fuse(lambda weight: Finite(weight, weight.dtype))
        return packing.store_quantized(name, shape, treatment, exact)
    matrices = fuse(lambda weight: Finite(weight, dtype))
    if parameter.obstacle is None:
        return packing.store_packed(name, shape, dtype, matrices)
    stored_dtype = F32 if parameter.kind is Kind.BIAS else dtype
    return store_plain(stacked(name, shape, matrices), stored_dtype)


def _fuse(
    parameter: Parameter,
    weights: Sequence[Sequence[Tensor]],
    rank: int,
    view_of: Callable[[Tensor], Tensor],
    unit: Block = (1, 1),
) -> list[Tensor]:
    """Pads, splits and joins a view of each weight, whose elements stand for a `unit` each."""

    def share(member: Member, weight: Tensor) -> Tensor:
        origin, size = (grid_shape(x, unit) for x in (member.origin(rank), member.held))
        return Window(view_of(weight), origin, size)

    shares = [list(map(share, *fused)) for fused in zip(parameter.matrices, weights, strict=True)]
    if len(parameter.shape) == 1:
        return [SideBySide(shares[0])]
    return [Concatenated(parameter.name, fused) for fused in shares]


@storable
def _store_kv_scale(name: str) -> list[StoredTensor]:
    return [StoredTensor(name, F32, (), lambda stream: stream.then(lambda: np.ones(1, F32)))]


def _quantization_config(
    parameters: Sequence[Parameter], quantized: Mapping[str, DType], is_fp8: bool
) -> Config:
    # SGLang looks a fused layer up under its own name or under its members', case by case.
    left_out = [
        name
        for parameter in parameters
        if parameter.kind is Kind.LINEAR and parameter.name not in quantized
        for name in (parameter.layer, *(module_of(m.name) for m in parameter.members))
    ]
    left_out = list(dict.fromkeys(left_out))
    if is_fp8:
        return block_config(left_out)
    return {"quant_method": "w8a8_int8", "ignore": left_out}


def _fates(
    source: Checkpoint,
    parameters: Sequence[Parameter],
    members: Members,
    treatments: Mapping[str, Treatment],
    dtype: DType,
) -> list[Fate]:
    fates = {t.name: fate(t, Action.DROP, "SGLang computes it") for t in members.dropped}
    for parameter in parameters:
        place = ".".join(parameter.name.split(".")[-2:])
        action, how = describe(treatments[parameter.name], dtype)
        for name in {members.tensors[member.name].name for member in parameter.members}:
            tensor = source.tensors[name]
            if parameter.kind is Kind.BIAS:
                reason = f"the bias of a packed layer: float32 in {place}"
                fates[name] = fate(tensor, Action.CAST, reason)
            elif obstacle := parameter.obstacle:
                fates[name] = plain_fate(tensor, dtype, f"not packed: {obstacle}")
            else:
                how = "transposed as float32" if amx.is_small(parameter.shape) else how
                fates[name] = fate(tensor, action, f"{how}, in {place}")
    tied = "the embedding again, which is stored once"
    return [fates.get(name) or plain_fate(t, dtype, tied) for name, t in source.tensors.items()]
