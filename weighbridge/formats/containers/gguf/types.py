"""Lists ggml's tensor types: their sizes, and which of their bytes depend on the byte order."""

import re
from dataclasses import dataclass

import numpy as np

from weighbridge.storage.storable import storable
from weighbridge_kernels.dtypes import BF16, F16, F32, DType

Field = tuple[int, int]
"""A field is the offset and size of a number inside a block."""


@storable
@dataclass(frozen=True)
class GgmlType:
    id: int
    name: str
    block_elements: int
    block_bytes: int

    @property
    def plain_dtype(self) -> DType | None:
        """A quantized type has no plain dtype."""
        return _PLAIN.get(self.name)

    @property
    def is_weight_type(self) -> bool:
        return self.name not in ("Q8_1", "Q8_K")

    @property
    def wide_fields(self) -> tuple[Field, ...] | None:
        """Returns the fields to swap, a float first, or None if there is no big-endian form."""
        return ((0, self.block_bytes),) if self.name in _PLAIN else _WIDE_FIELDS.get(self.name)

    def size_of(self, elements: int) -> int:
        return elements // self.block_elements * self.block_bytes


_PLAIN: dict[str, DType] = {
    "F32": F32,
    "F16": F16,
    "BF16": BF16,
    "F64": np.dtype(np.float64),
    **{f"I{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
}
_WIDE_FIELDS: dict[str, tuple[Field, ...]] = {
    **dict.fromkeys(("Q4_0", "Q8_0", "IQ4_NL", "Q1_0", "Q2_0"), ((0, 2),)),
    **dict.fromkeys(("Q4_1", "Q4_K", "Q5_K", "IQ4_XS"), ((0, 2), (2, 2))),
    **dict.fromkeys(("MXFP4", "NVFP4", "F8_E4M3"), ()),
    "Q5_0": ((0, 2), (2, 4)),
    "Q5_1": ((0, 2), (2, 2), (4, 4)),
    "Q2_K": ((80, 2), (82, 2)),
    "Q3_K": ((108, 2),),
    "Q6_K": ((208, 2),),
    "TQ1_0": ((52, 2),),
    "TQ2_0": ((64, 2),),
}

# A type has a name, an id, and its block's elements and bytes.
# The `gguf` package lacks some of them, and takes longer to import than planning does.
_BLOCKS = """
    F32 0 1 4          F16 1 1 2          Q4_0 2 32 18       Q4_1 3 32 20       Q5_0 6 32 22
    Q5_1 7 32 24       Q8_0 8 32 34       Q8_1 9 32 36       Q2_K 10 256 84     Q3_K 11 256 110
    Q4_K 12 256 144    Q5_K 13 256 176    Q6_K 14 256 210    Q8_K 15 256 292    IQ2_XXS 16 256 66
    IQ2_XS 17 256 74   IQ3_XXS 18 256 98  IQ1_S 19 256 50    IQ4_NL 20 32 18    IQ3_S 21 256 110
    IQ2_S 22 256 82    IQ4_XS 23 256 136  I8 24 1 1          I16 25 1 2         I32 26 1 4
    I64 27 1 8         F64 28 1 8         IQ1_M 29 256 56    BF16 30 1 2        TQ1_0 34 256 54
    TQ2_0 35 256 66    MXFP4 39 32 17     NVFP4 40 64 36     Q1_0 41 128 18     Q2_0 42 64 18
    F8_E4M3 43 1 1
"""
TYPES = {
    int(number): GgmlType(int(number), name, int(elements), int(size))
    for name, number, elements, size in re.findall(r"(\w+) (\d+) (\d+) (\d+)", _BLOCKS)
}
