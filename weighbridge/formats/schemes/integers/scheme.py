"""Integers of up to 8 bits, with a scale and perhaps a zero for each group of a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from weighbridge.checkpoint import Band, Tensor
from weighbridge.checkpoint.encoding import Activations, Encoding, InputQuantization
from weighbridge.checkpoint.views import Reshaped
from weighbridge.formats.schemes.integers.codes import Codes, as_signed, pack_across
from weighbridge.formats.schemes.integers.gates import tolerance_of
from weighbridge.formats.schemes.integers.repacking import integers_in, repack
from weighbridge.formats.schemes.integers.tensor import IntegerTensor
from weighbridge.formats.schemes.scheme import Part, Scheme, WrongPartError, require_whole_blocks
from weighbridge.writing.banded import EncodedPart, Form, encode_in_bands
from weighbridge.writing.engine import Stream
from weighbridge.writing.grids import Grid, factors_between
from weighbridge.writing.stored import require_finite
from weighbridge_kernels import integers
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import BF16, F16, I8, U8, Array, DType
from weighbridge_kernels.rounding import Numbers

BITS = range(2, 9)

_SCALES = {BF16: Numbers(7, 2.0**-126, 0, 2.0**100), F16: Numbers(10, 2.0**-24, 0, 65504)}


@dataclass(frozen=True)
class Integers(Scheme):
    finer_split = "use a smaller `group_size`, or `int8`"

    bits: int
    covers: int | Literal["channel", "tensor"]
    """One scale covers so many columns of a row, or a whole row, or the whole weight."""
    is_symmetric: bool = True
    is_reordered: bool = False
    """A part gives each column's group."""
    # The rest matter only for writing.
    scale_search: bool = False
    scale_dtype: DType = BF16
    has_dynamic_inputs: bool = False
    """The runtime multiplies in int8, and so takes the codes as signed bytes."""

    @property
    def name(self) -> str:
        scope = f"g{self.covers}" if isinstance(self.covers, int) else self.covers
        return f"int{self.bits}-{scope}{'' if self.is_symmetric else '-asymmetric'}"

    @property
    def activations(self) -> Activations:
        return "dynamic" if self.has_dynamic_inputs else "none"

    @property
    def parts(self) -> tuple[Part, ...]:
        return ("codes", "scales") if self.is_symmetric else ("codes", "scales", "zeros")

    @property
    def block(self) -> Block:
        rows = 1 if self.is_symmetric else 32 // self.bits  # Their zeros share a word.
        return rows, self.covers if isinstance(self.covers, int) else 1

    def group_size(self, columns: int) -> int:
        return min(self.covers, columns) if isinstance(self.covers, int) else columns

    def table_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the shape of a weight's scales, and of its zeros."""
        return (
            (1, 1) if self.covers == "tensor" else (rows, -(-columns // self.group_size(columns)))
        )

    def keeps(self, weight: Tensor) -> bool:
        held = integers_in(weight)
        return bool(
            held
            and held.groups is None
            and held.codes.width == self.bits
            and (held.zeros is None or not self.is_symmetric)
            and (held.scales.cols == 1 or held.group_size % self.group_size(weight.cols) == 0)
        )

    def encode(self, weight: Tensor, group: Sequence[Tensor]) -> dict[Part, EncodedPart]:
        """The codes are bytes in the kernels' form, and each zero is a byte of its own."""
        require_whole_blocks(weight, self.block[1], "leave `group_size` out, or use `int8`")
        held = integers_in(weight) if self.keeps(weight) else None

        def quantize(band: Band) -> tuple[Array, ...]:
            size = self.group_size(weight.cols)
            codes, scales, zeros = (
                repack(held, band, size) if held else self._round(weight.read(*band))
            )
            require_finite(weight, scales)
            codes = as_signed(codes) if self.has_dynamic_inputs else codes
            return (codes, scales) if zeros is None or self.is_symmetric else (codes, scales, zeros)

        table = self.table_shape(weight.rows, weight.cols)
        forms = [
            Form(
                I8 if self.has_dynamic_inputs else U8, (weight.rows, weight.cols * self.bits // 8)
            ),
            Form(held.scales.dtype if held else self.scale_dtype, table),
            Form(U8, table),
        ]
        encoded = encode_in_bands(weight, lambda stream: quantize, forms[: len(self.parts)])
        return dict(zip(self.parts, encoded, strict=True))

    def grid(self, weight: Tensor, group: Sequence[Tensor], stream: Stream) -> Grid:
        middle, scales = 1 << (self.bits - 1), _SCALES[self.scale_dtype]
        factors = factors_between(0.9, 1.1, 16) if self.bits == 8 else (1,)
        if self.scale_search:
            # The small ones clip a large weight that meets only small inputs.
            factors = factors_between(0.76, 1.2, 32) + factors_between(0.3, 0.73, 16)
        if self.scale_search and self.is_symmetric:
            # Under a negative scale, a positive extreme gets the one code that has no opposite.
            scales = scales._replace(lowest=-scales.highest)
            factors += tuple(-factor for factor in factors_between(0.65, 1.25, 32))
        block = 1, self.group_size(weight.cols)
        codes = Numbers(self.bits, 1, -middle, middle - 1)
        return Grid(codes, scales, block, factors, has_zeros=not self.is_symmetric)

    def pack(self, codes: Array, scales: Array, zeros: Array | None) -> tuple[Array, ...]:
        middle = 1 << (self.bits - 1)
        stored = (codes + middle).astype(U8)
        if self.bits == 4:
            stored = pack_across(stored)
        parts = (
            as_signed(stored) if self.has_dynamic_inputs else stored,
            scales.astype(self.scale_dtype),
        )
        return parts if zeros is None else (*parts, (zeros + middle).astype(U8))

    def _round(self, values: Array) -> tuple[Array, Array, Array | None]:
        if self.bits == 8:
            return *integers.quantize_int8(values, self.scale_dtype, self.has_dynamic_inputs), None
        size = self.group_size(values.shape[1])
        return integers.quantize_int4(
            values, size, self.is_symmetric, self.scale_search, self.scale_dtype
        )

    def decode(
        self, name: str, parts: Mapping[Part, Tensor], inputs: InputQuantization | None
    ) -> Tensor:
        """The codes and the zeros come as `Codes`."""
        codes, groups = parts["codes"], parts.get("groups")
        assert isinstance(codes, Codes)
        if groups and (groups.dtype.kind != "i" or groups.shape != (codes.cols,)):
            raise WrongPartError(groups, f"one integer for each of {codes.cols} columns")
        scales = self.as_table(parts["scales"], codes)
        if not scales.is_float:
            raise WrongPartError(scales, "made of floats")
        zeros = None if self.is_symmetric else parts["zeros"]
        size = self.group_size(codes.cols)
        return IntegerTensor(name, _encoding(self, inputs), size, codes, scales, zeros, groups)

    def as_table(self, part: Tensor, codes: Tensor) -> Tensor:
        """Returns scales or zeros as a matrix. A single column may be stored as a vector."""
        shape = self.table_shape(codes.rows, codes.cols)
        if part.shape == shape:
            return part
        if shape[1] == 1 and len(part.shape) < 2 and part.cols == shape[0]:
            return Reshaped(part.name, shape, part)
        raise WrongPartError(part, f"{list(shape)}, {self.describe(codes)}")

    def describe(self, weight: Tensor) -> str:
        scope = f"group of {self.covers}" if isinstance(self.covers, int) else self.covers
        return f"for {list(weight.shape)} codes of {self.bits} bits with a scale for each {scope}"


@lru_cache(maxsize=64)  # A large model's weights share a few encodings.
def _encoding(scheme: Integers, inputs: InputQuantization | None) -> Encoding:
    covers = scheme.covers
    tolerance = tolerance_of(scheme.bits, "group" if isinstance(covers, int) else covers)
    return Encoding(scheme.name, tolerance, inputs=inputs)
