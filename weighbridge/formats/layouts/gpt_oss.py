"""MXFP4 as gpt-oss is published: each block's experts in stacks of blocks and of scales."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.checkpoint import FormatRules
from weighbridge.checkpoint.views import Reshaped, RowRange, Transposed, stacked
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.families.experts import ALTERNATING, expert_stack_of, restacked
from weighbridge.formats.layouts.layout import Outline, WritableLayout
from weighbridge.formats.layouts.parts import Parts
from weighbridge.formats.schemes.fp4 import Mxfp4
from weighbridge.formats.schemes.scheme import Part, WrongPartError
from weighbridge.writing.engine import Stream
from weighbridge.writing.stored import StoredTensor, store_plain
from weighbridge_kernels.dtypes import U8, DType
from weighbridge_kernels.fp4 import MXFP4_BLOCK

FAMILY = "gpt_oss"
_BLOCK_BYTES = MXFP4_BLOCK // 2
_UNQUANTIZED = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]

Stacks = Mapping[str, tuple[str, Sequence[Tensor]]]
"""The first expert's tensors lead to the name of their stack, and to all that it holds."""


@dataclass(frozen=True, eq=False)
class GptOss(WritableLayout[Mxfp4]):
    method = name = "mxfp4"
    # transformers needs kernels from the Hub for these codes, or else decodes them as it loads.
    rules = FormatRules("none")

    stacks: Stacks = field(default_factory=dict)
    """These are to be written."""

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        parts = Parts(stored)
        for name, blocks in stored.tensors.items():
            if name.endswith("_blocks"):
                module, _, stack = name.removesuffix("_blocks").rpartition(".")
                scales = parts.take(module, f"{stack}_scales")
                parts.put(blocks, _read_stack(f"{module}.{stack}", blocks, scales))
        return parts.tensors()

    def store(self, weight: Tensor, group: Sequence[Tensor], scheme: Mxfp4) -> list[StoredTensor]:
        if weight.name not in self.stacks:
            return []
        name, experts = self.stacks[weight.name]
        encoded = [scheme.encode(expert, [expert]) for expert in experts]

        def write(part: Part, stream: Stream) -> None:
            for each in encoded:
                each[part].named(name).write(stream)

        shape = len(experts), *encoded[0]["scales"].shape
        return [
            StoredTensor(f"{name}_blocks", U8, (*shape, _BLOCK_BYTES), partial(write, "codes")),
            StoredTensor(f"{name}_scales", U8, shape, partial(write, "scales")),
        ]

    def store_kept(self, tensor: Tensor, dtype: DType) -> list[StoredTensor]:
        if tensor.name not in self.stacks:
            return [] if expert_stack_of(tensor.name) else store_plain(tensor, dtype)
        name, biases = self.stacks[tensor.name]
        return store_plain(stacked(name, (len(biases), tensor.cols), biases), dtype)

    def declare(self, outline: Outline[Mxfp4]) -> Config:
        return {"quant_method": self.method, "modules_to_not_convert": _UNQUANTIZED}


def _read_stack(name: str, blocks: Tensor, scales: Tensor) -> Tensor:
    """Returns the stack as the class holds it, with each expert as [in, out]."""
    if blocks.dtype != U8 or blocks.shape[3:] != (_BLOCK_BYTES,) or 0 in blocks.shape:
        raise WrongPartError(blocks, f"uint8 [experts, rows, blocks, {_BLOCK_BYTES}]")
    if scales.shape != blocks.shape[:3]:
        raise WrongPartError(scales, f"uint8 {list(blocks.shape[:3])}")
    count, rows, per_row = scales.shape
    codes = Reshaped(blocks.name, (count * rows, per_row * _BLOCK_BYTES), blocks)

    def expert(index: int) -> Tensor:
        own: dict[Part, Tensor] = {
            "codes": RowRange(codes.name, (rows, codes.cols), codes, index * rows),
            "scales": RowRange(scales.name, (rows, per_row), scales, index * rows),
        }
        return Transposed(Mxfp4().decode(name, own, None))

    return stacked(name, (count, per_row * MXFP4_BLOCK, rows), list(map(expert, range(count))))


def stacks_in(source: Checkpoint, kept: Collection[str]) -> Stacks:
    stacks = {}
    for module in dict.fromkeys(filter(None, map(expert_stack_of, source.tensors))):
        found = restacked(source, ALTERNATING, module.removesuffix("experts"), is_transposed=False)
        for name, stack in found.items():
            members = [tensor for [tensor] in stack.experts]
            if not members or (members[0].name in kept and not name.endswith("_bias")):
                raise RequestError(
                    ErrorCode.INVALID_REQUEST,
                    f"target: runtimes load gpt-oss in MXFP4 only with all of its experts, and "
                    f"{name} is skipped or stored under other names; leave `skip` out, and start "
                    "from the model as transformers saves it",
                )
            stacks[members[0].name] = name, members
    return stacks
