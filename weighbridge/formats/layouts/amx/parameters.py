"""What each rank of SGLang holds: which tensors it fuses, how it splits them, and their padding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from weighbridge.formats.layouts.amx.architecture import Architecture
from weighbridge.formats.layouts.amx.views import Size
from weighbridge.formats.schemes.fp8 import BLOCK
from weighbridge.storage.storable import storable
from weighbridge_kernels import amx
from weighbridge_kernels.dtypes import BF16

SGLANG_VERSION = "0.5.23"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_VOCABULARY_MULTIPLE = 64


@storable
class Kind(Enum):
    LINEAR = auto()
    UNQUANTIZED = auto()
    """Packed like a linear layer, but never quantized: routers and the head."""

    BIAS = auto()
    """Of a packed layer, and so float32."""

    PLAIN = auto()


@storable
@dataclass(frozen=True)
class Member:
    """A tensor of the model as transformers has it. A vector counts as one row."""

    name: str
    shape: tuple[int, ...]
    held: Size
    """By one rank, with its padding."""

    split: Literal["rows", "cols"] | None = None

    def origin(self, rank: int) -> Size:
        rows, cols = self.held
        return rank * rows * (self.split == "rows"), rank * cols * (self.split == "cols")


@storable
@dataclass(frozen=True)
class Parameter:
    """A tensor of SGLang's state, the same in shape on every rank."""

    name: str
    kind: Kind
    matrices: list[list[Member]]
    """The members that are fused, for each expert."""

    has_experts: bool = False

    @property
    def members(self) -> list[Member]:
        return [member for fused in self.matrices for member in fused]

    @property
    def shape(self) -> tuple[int, ...]:
        fused = self.matrices[0]
        if len(fused[0].shape) == 1:
            return (sum(member.held[1] for member in fused),)
        matrix = sum(member.held[0] for member in fused), fused[0].held[1]
        return (len(self.matrices), *matrix) if self.has_experts else matrix

    @property
    def obstacle(self) -> str | None:
        """Why SGLang leaves it unpacked, if it does. It goes by the fused shape on one rank."""
        if self.kind in (Kind.BIAS, Kind.PLAIN):
            return "not the weight of a linear layer"
        *experts, rows, cols = self.shape
        return amx.obstacle((*experts, max(rows, amx.TILE_ROWS), cols), BF16)


def kv_scale_names(model: Architecture) -> list[str]:
    """Those that SGLang expects of an FP8 model."""
    layers = range(model.layers if model.family.has_kv_scales else 0)
    return [f"model.layers.{layer}.self_attn.attn.{x}_scale" for layer in layers for x in "kv"]


def rank_parameters(model: Architecture, tp: int, is_fp8: bool) -> list[Parameter]:
    padded = _round_up(model.vocabulary, _VOCABULARY_MULTIPLE)
    if padded % tp:
        padded = _round_up(model.vocabulary, _VOCABULARY_MULTIPLE * tp)
    head = EMBEDDING if model.is_tied else HEAD

    def table(name: str, kind: Kind, source: str) -> Parameter:
        return Parameter(name, kind, [[_by_rows(source, model.vocabulary, model, padded // tp)]])

    # SGLang keeps one tensor for a tied pair, under the name that sorts first. Its Qwen3-MoE
    # never ties them.
    is_shared = model.is_tied and not model.experts
    parameters = [table(HEAD if is_shared else EMBEDDING, Kind.PLAIN, EMBEDDING)]
    for index in range(model.layers):
        layer = f"model.layers.{index}"
        parameters += _attention(model, f"{layer}.self_attn", tp)
        parameters += _feed_forward(
            model, f"{layer}.mlp", tp, BLOCK[0] if is_fp8 else amx.TILE_COLS
        )
        for norm in ("input_layernorm", "post_attention_layernorm"):
            parameters.append(_vector(f"{layer}.{norm}.weight", model.hidden))
    parameters.append(_vector("model.norm.weight", model.hidden))
    return parameters if is_shared else [*parameters, table(HEAD, Kind.UNQUANTIZED, head)]


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _by_rows(name: str, rows: int, model: Architecture, held: int) -> Member:
    return Member(name, (rows, model.hidden), (held, model.hidden), "rows")


def _by_cols(name: str, cols: int, model: Architecture, held: int) -> Member:
    return Member(name, (model.hidden, cols), (model.hidden, held), "cols")


def _vector(name: str, size: int, kind: Kind = Kind.PLAIN) -> Parameter:
    return Parameter(name, kind, [[Member(name, (size,), (1, size))]])


def _bias_kind(weight: Parameter) -> Kind:
    return Kind.PLAIN if weight.obstacle else Kind.BIAS


def _attention(model: Architecture, module: str, tp: int) -> Iterator[Parameter]:
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    sizes = {f"{module}.q_proj": queries, f"{module}.k_proj": keys, f"{module}.v_proj": keys}
    weights = [_by_rows(f"{name}.weight", size, model, size // tp) for name, size in sizes.items()]
    yield (qkv := Parameter(f"{module}.qkv_proj.weight", Kind.LINEAR, [weights]))
    if model.has_qkv_bias:
        biases = [Member(f"{name}.bias", (n,), (1, n // tp), "cols") for name, n in sizes.items()]
        yield Parameter(f"{module}.qkv_proj.bias", _bias_kind(qkv), [biases])
    weight = _by_cols(f"{module}.o_proj.weight", queries, model, queries // tp)
    yield (output := Parameter(weight.name, Kind.LINEAR, [[weight]]))
    if model.has_output_bias:
        yield _vector(f"{module}.o_proj.bias", model.hidden, _bias_kind(output))
    if model.family.has_qk_norm:
        yield from (_vector(f"{module}.{x}_norm.weight", model.head_size) for x in "qk")


def _feed_forward(model: Architecture, module: str, tp: int, multiple: int) -> Iterator[Parameter]:
    size = model.intermediate
    held = _round_up(size, multiple * tp) // tp
    owners = [f"{module}.experts.{index}" for index in range(model.experts)] or [module]
    gate_up = [
        [_by_rows(f"{owner}.{part}_proj.weight", size, model, held) for part in ("gate", "up")]
        for owner in owners
    ]
    down = [[_by_cols(f"{owner}.down_proj.weight", size, model, held)] for owner in owners]
    if not model.experts:
        yield Parameter(f"{module}.gate_up_proj.weight", Kind.LINEAR, gate_up)
        yield Parameter(f"{module}.down_proj.weight", Kind.LINEAR, down)
        return
    whole = model.experts, model.hidden
    router = Member(f"{module}.gate.weight", whole, whole)
    yield Parameter(router.name, Kind.UNQUANTIZED, [[router]])
    yield Parameter(f"{module}.experts.w13_weight", Kind.LINEAR, gate_up, has_experts=True)
    yield Parameter(f"{module}.experts.w2_weight", Kind.LINEAR, down, has_experts=True)
