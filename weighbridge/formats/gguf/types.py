"""ggml's tensor types: their sizes, and which of their bytes depend on the byte order."""

from dataclasses import dataclass

import gguf
import numpy as np

from weighbridge_kernels.dtypes import BF16, F16, F32, DType

Field = tuple[int, int]
"""The offset and size of a number inside a block."""


@dataclass(frozen=True)
class GgmlType:
    id: int
    name: str
    block_elements: int
    block_bytes: int

    @property
    def plain_dtype(self) -> DType | None:
        """None for a quantized type."""
        return _PLAIN.get(self.name)

    @property
    def is_weight_type(self) -> bool:
        return self.name not in ("Q8_1", "Q8_K")

    @property
    def wide_fields(self) -> tuple[Field, ...] | None:
        """A float comes first. None where llama.cpp defines no big-endian form."""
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

TYPES = {
    kind.id: kind
    for kind in (
        *(GgmlType(int(kind), kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()),
        # gguf 0.19 has the first one's size wrong, and lacks the others.
        GgmlType(9, "Q8_1", 32, 36),
        GgmlType(42, "Q2_0", 64, 18),
        GgmlType(43, "F8_E4M3", 1, 1),
    )
}
