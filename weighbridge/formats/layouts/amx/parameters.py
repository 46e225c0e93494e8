"""Lists what each rank of SGLang holds, and finds the numbers of ranks that fit a model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.families.experts import DOWN, GATE_UP
from weighbridge.families.fusion import FUSIONS
from weighbridge.families.tying import HEAD
from weighbridge.formats.layouts.amx.architecture import Architecture
from weighbridge.formats.layouts.amx.views import Size
from weighbridge.formats.schemes.fp8 import BLOCK
from weighbridge.storage.storable import storable
from weighbridge_kernels import amx
from weighbridge_kernels.dtypes import BF16, E4M3, DType

SGLANG_VERSION = "1.0.1"
EMBEDDING = "model.embed_tokens.weight"
EXPERT_PARAMETERS = {GATE_UP: "w13_weight", DOWN: "w2_weight"}
"""SGLang has these names for transformers' stacks of experts."""

_VOCABULARY_MULTIPLE = 64


@storable
class Kind(Enum):
    LINEAR = auto()
    UNQUANTIZED = auto()
    """Routers and the head are packed like linear layers, but never quantized."""

    BIAS = auto()
    """The bias of a packed layer is stored as float32."""

    PLAIN = auto()


@storable
@dataclass(frozen=True)
class Member:
    """A member is a tensor of the model as transformers has it. A vector counts as one row."""

    name: str
    shape: tuple[int, ...]
    held: Size
    """One rank holds so many rows and columns, with its padding."""

    split: Literal["rows", "cols"] | None = None

    def origin(self, rank: int) -> Size:
        rows, cols = self.held
        return {"rows": (rank * rows, 0), "cols": (0, rank * cols), None: (0, 0)}[self.split]


@storable
@dataclass(frozen=True)
class Parameter:
    """A parameter is a tensor of SGLang's state. It has the same shape on every rank."""

    name: str
    kind: Kind
    matrices: list[list[Member]]
    """Each expert has a list of the members that are fused."""

    stack: str | None = None
    """A parameter of experts has this name in a model that was saved with them stacked."""

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def members(self) -> list[Member]:
        return [member for fused in self.matrices for member in fused]

    @property
    def shape(self) -> tuple[int, ...]:
        fused = self.matrices[0]
        if len(fused[0].shape) == 1:
            return (sum(member.held[1] for member in fused),)
        matrix = sum(member.held[0] for member in fused), fused[0].held[1]
        return (len(self.matrices), *matrix) if self.stack else matrix

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        fused = self.matrices[0]
        return len(self.matrices), sum(member.shape[0] for member in fused), fused[0].shape[1]

    @property
    def obstacle(self) -> str | None:
        """Returns why SGLang leaves it unpacked, if it does, which depends on one rank's shape."""
        if self.kind in (Kind.BIAS, Kind.PLAIN):
            return "not the weight of a linear layer"
        *experts, rows, cols = self.shape
        return amx.obstacle((*experts, max(rows, amx.TILE_ROWS), cols), BF16)


def kv_scale_names(model: Architecture) -> list[str]:
    """Returns the scales of the KV cache that SGLang expects of an FP8 model."""
    layers = range(model.layers if model.sglang_class.has_kv_scales else 0)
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
    multiple = BLOCK[0] if is_fp8 else amx.TILE_COLS
    for index in range(model.layers):
        layer = f"model.layers.{index}"
        parameters += _attention(model, f"{layer}.self_attn", tp)
        parameters += _feed_forward(model, f"{layer}.mlp", tp, multiple)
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
    layers = [f"{module}.{layer}" for layer in FUSIONS["qkv_proj"]]
    sizes = dict(zip(layers, (queries, keys, keys), strict=True))
    weights = [_by_rows(f"{name}.weight", size, model, size // tp) for name, size in sizes.items()]
    yield (qkv := Parameter(f"{module}.qkv_proj.weight", Kind.LINEAR, [weights]))
    if model.has_qkv_bias:
        biases = [Member(f"{name}.bias", (n,), (1, n // tp), "cols") for name, n in sizes.items()]
        yield Parameter(f"{module}.qkv_proj.bias", _bias_kind(qkv), [biases])
    weight = _by_cols(f"{module}.o_proj.weight", queries, model, queries // tp)
    yield (output := Parameter(weight.name, Kind.LINEAR, [[weight]]))
    if model.has_output_bias:
        yield _vector(f"{module}.o_proj.bias", model.hidden, _bias_kind(output))
    if model.sglang_class.has_qk_norm:
        yield from (_vector(f"{module}.{x}_norm.weight", model.head_size) for x in "qk")


def _feed_forward(model: Architecture, module: str, tp: int, multiple: int) -> Iterator[Parameter]:
    size = model.intermediate
    held = _round_up(size, multiple * tp) // tp
    owners = [f"{module}.experts.{index}" for index in range(model.experts)] or [module]
    gate_up = [
        [_by_rows(f"{owner}.{layer}.weight", size, model, held) for layer in FUSIONS[GATE_UP]]
        for owner in owners
    ]
    down = [[_by_cols(f"{owner}.{DOWN}.weight", size, model, held)] for owner in owners]
    if model.experts:
        whole = model.experts, model.hidden
        router = Member(f"{module}.gate.weight", whole, whole)
        yield Parameter(router.name, Kind.UNQUANTIZED, [[router]])
    for layer, matrices in ((GATE_UP, gate_up), (DOWN, down)):
        if model.experts:
            name = f"{module}.experts.{EXPERT_PARAMETERS[layer]}"
            yield Parameter(name, Kind.LINEAR, matrices, stack=f"{module}.experts.{layer}")
        else:
            yield Parameter(f"{module}.{layer}.weight", Kind.LINEAR, matrices)


def require_fit(model: Architecture, tp: int, quantized: Mapping[str, DType]) -> None:
    """Refuses a `tp` that SGLang cannot run. `quantized` gives the dtypes of parameters' codes."""
    problem = _problem(model, tp, quantized)
    if problem is None:
        return
    common = math.gcd(model.heads, model.kv_heads)
    divisors = [size for size in range(1, common + 1) if common % size == 0]
    if fitting := [str(size) for size in divisors if not _problem(model, size, quantized)]:
        raise RequestError(
            ErrorCode.INVALID_REQUEST,
            f"target.tp: {tp} does not fit, as {problem}; those that do are {', '.join(fitting)}",
        )
    cure = "another `quantize`, or " if quantized and not _problem(model, 1, {}) else ""
    raise RequestError(
        ErrorCode.UNSUPPORTED_SHAPE,
        f"target.layout: no `tp` fits this model in `sglang`, as {_problem(model, 1, quantized)}; "
        f"use {cure}the layout `tensors`",
    )


def _problem(model: Architecture, tp: int, quantized: Mapping[str, DType]) -> str | None:
    if model.heads % tp or model.kv_heads % tp:
        return f"it must divide the {model.heads} query heads and {model.kv_heads} key-value heads"
    parameters = rank_parameters(model, tp, E4M3 in quantized.values())
    experts = [parameter for parameter in parameters if parameter.stack][:2]
    left = [parameter for parameter in experts if parameter.obstacle]
    if len(left) == 1:
        return (
            f"SGLang would leave a MoE layer half packed: {left[0].name} does not qualify "
            f"({left[0].obstacle}), and its partner does"
        )
    problems = (
        _quantized_problem(p, tp, quantized[p.name]) for p in parameters if p.name in quantized
    )
    return next(filter(None, problems), None)


def _quantized_problem(parameter: Parameter, tp: int, codes: DType) -> str | None:
    if obstacle := amx.obstacle(parameter.shape, codes):
        return f"quantized layers run only packed, and a rank's {parameter.name} is not: {obstacle}"
    fused = parameter.matrices[0]
    if codes != E4M3 or (tp == 1 and len(fused) == 1):
        return None
    for member in fused:
        size = member.held[1 if member.split == "cols" else 0]
        if size % BLOCK[0]:
            return (
                f"SGLang needs whole FP8 blocks of {BLOCK[0]}, and a rank would hold {size} "
                f"channels of {member.name}"
            )
    return None
