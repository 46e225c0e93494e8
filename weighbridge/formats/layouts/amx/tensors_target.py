"""Writes the layout `tensors`: any model under its own names, packed where a module qualifies."""

from collections.abc import Sequence
from typing import Any

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.views import matrices_of
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.targets import AmxTarget
from weighbridge.families.roles import Role, has_tied_head, role_of, roles_of
from weighbridge.families.selection import skipped_tensors
from weighbridge.formats.containers.safetensors.writer import shard_checkpoint
from weighbridge.formats.layouts.amx import packing
from weighbridge.formats.layouts.amx.latent_attention import KV_B_PROJ, derive, derived_names
from weighbridge.formats.layouts.amx.modules import Weight, find_modules
from weighbridge.formats.layouts.amx.packing import CODE_DTYPES, KeptCodes, KeptScales, Treatment
from weighbridge.formats.layouts.amx.tensors_reader import FileRecord, TensorRecord
from weighbridge.formats.layouts.amx.treatment import (
    choose_treatment,
    describe,
    half_dtype,
    nothing_to_quantize,
    rounding_findings,
)
from weighbridge.formats.layouts.amx.unpacking import TENSORS_FORMAT, file_metadata
from weighbridge.formats.layouts.amx.views import Finite
from weighbridge.storage.storable import storable
from weighbridge.writing.blueprint import Blueprint, Fate
from weighbridge.writing.stored import (
    PlannedTensor,
    StoredTensor,
    fate,
    plain_dtype,
    plain_fate,
    plan_tensors,
    store_plain,
)
from weighbridge_kernels import amx
from weighbridge_kernels.dtypes import BF16, F16, F32, DType

# The names are the model's own, so loaders would take packed bytes for weights. They refuse a
# `quantization_config` that has no `quant_method`.
_GUARD = {"quantization_config": {"layout": TENSORS_FORMAT}}


def design(source: Checkpoint, target: AmxTarget) -> Blueprint:
    if target.quantize_lm_head and has_tied_head(source):
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            "target.quantize_lm_head: this model's head is its embedding; leave the option out",
        )
    output = _Output(source, target)
    for name, weights in find_modules(source).items():
        output.add_module(name, weights)
    if not any(module["packed"] for module in output.modules.values()):
        example = next((f" ({n}: {m['reason']})" for n, m in output.modules.items()), "")
        raise RequestError(
            ErrorCode.NOTHING_TO_PACK,
            f"{source.uri} has no linear layer that AMX can take{example}; use the `torch` target",
        )
    if target.quantize != "none" and output.treatments == {"floats"}:
        raise nothing_to_quantize(source)
    for tensor in source.tensors.values():
        if tensor.name not in output.fates:
            output.add_plain(tensor, role_of(tensor).value)

    def metadata(shard: Sequence[PlannedTensor]) -> dict[str, str]:
        records = {t.name: output.records[t.name] for t in shard if t.name in output.records}
        return file_metadata(FileRecord(tensors=records).model_dump())

    groups = [output.groups[name] for name in source.tensors]
    files, index = shard_checkpoint(source, groups, target.max_shard_size, metadata)
    return Blueprint(
        files,
        None if source.config is None else source.config | _GUARD,
        [output.fates[name] for name in source.tensors],
        index,
        TENSORS_FORMAT,
        rounding_findings(output.cast, output.dtype) + output.findings,
        loads_without_config=True,
        details={"name": "tensors", "modules": output.modules},
    )


class _Output:
    """Gathers, by the name of each tensor of the source, its fate and what is stored for it."""

    def __init__(self, source: Checkpoint, target: AmxTarget) -> None:
        self.source, self.target = source, target
        self.dtype = half_dtype(source)
        self.skipped = skipped_tensors(source, target.skip)
        self.roles = roles_of(source)
        self.treatments: set[Treatment] = set()
        self.fates: dict[str, Fate] = {}
        self.groups: dict[str, list[PlannedTensor]] = {}
        self.records: dict[str, TensorRecord] = {}
        self.modules: dict[str, dict[str, Any]] = {}
        self.cast: list[Tensor] = []
        self.findings: list[Finding] = []

    def add_plain(self, tensor: Tensor, reason: str) -> None:
        dtype = plain_dtype(tensor, self.source)
        self.fates[tensor.name] = plain_fate(tensor, dtype, reason)
        self.groups[tensor.name] = plan_tensors(store_plain, tensor, dtype)

    def add_module(self, module: str, weights: Sequence[Weight]) -> None:
        if obstacle := _obstacle(weights, BF16):
            self._leave_unpacked(module, weights, f"not packed: {obstacle}")
            return
        treatment, why = self._treatment(weights)
        self.treatments.add(treatment)
        own_dtypes = {plain_dtype(weight.tensor, self.source) for weight in weights}
        dtype = own_dtypes.pop() if own_dtypes in ({BF16}, {F16}) else self.dtype
        action, reason = describe(treatment, dtype)
        reason += why + (", after a transpose" if weights[0].is_transposed else "")
        self.modules[module] = {"packed": True, "reason": reason}
        for weight in weights:
            tensor = weight.tensor
            self.fates[tensor.name] = fate(tensor, action, reason)
            self.groups[tensor.name] = plan_tensors(_store, weight, treatment, dtype)
            self.records[tensor.name] = TensorRecord(
                form="packed", shape=weight.shape, is_transposed=weight.is_transposed
            )
            if treatment == "floats" and tensor.dtype != dtype:
                self.cast.append(tensor)
            for name in weight.bias_names:
                self._add_bias(self.source.tensors.get(name))
            if tensor.name.endswith(KV_B_PROJ):
                self._add_derived(tensor, dtype)

    def _leave_unpacked(self, module: str, weights: Sequence[Weight], reason: str) -> None:
        self.modules[module] = {"packed": False, "reason": reason}
        for weight in weights:
            self.add_plain(weight.tensor, reason)
        if any(_obstacle([weight], BF16) is None for weight in weights):
            message = f"Only a part of {module} qualifies, so all of it is {reason}."
            self.findings.append(finding("info", FindingCode.MODULE_NOT_PACKED, message))

    def _treatment(self, weights: Sequence[Weight]) -> tuple[Treatment, str]:
        """Returns a module's treatment and, if another was asked for, a clause that says why."""
        tensors = [weight.tensor for weight in weights]
        if any(tensor.name in self.skipped for tensor in tensors):
            return "floats", ", as `skip` names it"
        role = self.roles[tensors[0].name] if len(tensors[0].shape) == 2 else Role.LINEAR
        is_chosen = role in (Role.LINEAR, Role.STEM) or (
            role is Role.HEAD and bool(self.target.quantize_lm_head)
        )
        treatment = choose_treatment(tensors, self.target, is_chosen)
        if treatment == "kept" and weights[0].is_transposed:
            return "floats", ""
        if treatment in ("int8", "fp8") and tensors[0].name.endswith(KV_B_PROJ):
            return "floats", ", like the w_kc and w_vc that come from it"
        if obstacle := _obstacle(weights, CODE_DTYPES.get(treatment, BF16)):
            return "floats", f", not as {treatment}: {obstacle}"
        return treatment, "" if is_chosen or self.target.quantize == "none" else f": {role.value}"

    def _add_bias(self, bias: Tensor | None) -> None:
        if bias is None or not bias.is_float:
            return
        self.fates[bias.name] = plain_fate(bias, F32, "the bias of a packed module is float32")
        self.groups[bias.name] = plan_tensors(store_plain, bias, F32)
        self.records[bias.name] = TensorRecord(
            form="widened", shape=bias.shape, dtype=bias.dtype.name
        )

    def _add_derived(self, kv_b_proj: Tensor, dtype: DType) -> None:
        names = derived_names(kv_b_proj.name)
        module = names[0].rpartition(".")[0]
        if any(name in self.source.tensors for name in names):
            self.modules[module] = {"packed": False, "reason": "the source has w_kc or w_vc"}
            return
        halves = dict(zip(names, derive(self.source, Finite(kv_b_proj, dtype)), strict=True))
        shapes = {name: (len(heads), *heads[0].shape) for name, heads in halves.items()}
        if unfit := [name for name in names if amx.obstacle(shapes[name], dtype)]:
            obstacle = amx.obstacle(shapes[unfit[0]], dtype)
            reason = f"w_kc and w_vc are not derived, as {unfit[0]} would not qualify: {obstacle}"
        else:
            reason = f"w_kc and w_vc are derived from kv_b_proj, and packed as {dtype}"
            for name, shape in shapes.items():
                packed = plan_tensors(packing.store_packed, name, shape, dtype, halves[name])
                self.groups[kv_b_proj.name] += packed
                self.records[name] = TensorRecord(form="derived", shape=shape)
        self.modules[module] = {"packed": not unfit, "reason": reason}
        own = self.fates[kv_b_proj.name]
        self.fates[own.name] = fate(kv_b_proj, own.action, f"{own.reason}; {reason}")


def _obstacle(weights: Sequence[Weight], dtype: DType) -> str | None:
    for weight in weights:
        if obstacle := amx.obstacle(weight.shape, dtype):
            return obstacle if len(weights) == 1 else f"{obstacle}, in {weight.tensor.name}"
    return None


@storable
def _store(weight: Weight, treatment: Treatment, dtype: DType) -> list[StoredTensor]:
    tensor, name, shape = weight.tensor, weight.tensor.name, weight.shape
    if treatment == "floats":
        return packing.store_packed(name, shape, dtype, weight.matrices(Finite(tensor, dtype)))
    if treatment != "kept":
        return packing.store_quantized(name, shape, treatment, weight.matrices(tensor))
    matrices = matrices_of(tensor)
    codes, scales = [KeptCodes(m) for m in matrices], [KeptScales(m) for m in matrices]
    return packing.store_kept(name, shape, codes, scales)
