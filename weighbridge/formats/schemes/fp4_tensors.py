"""Stored MXFP4 and NVFP4 weights, and the ways in which their codes go into another result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from weighbridge.checkpoint import Band, Tensor
from weighbridge.checkpoint.encoding import Encoding
from weighbridge.checkpoint.views import RowRange, View
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.fusion import fusion_key
from weighbridge.formats.schemes.ggml import GgmlTensor
from weighbridge.formats.schemes.integers.codes import pack_across
from weighbridge.formats.schemes.scheme import Part, WrongPartError, number_reader
from weighbridge_kernels import fp4, swizzle
from weighbridge_kernels.dtypes import E4M3, E8M0, F32, U8, Array, DType

_GGML_BLOCK_BYTES = 17


class Fp4Tensor(Tensor):
    """This is MXFP4, unless a subclass gives the scales another meaning."""

    block = fp4.MXFP4_BLOCK
    scale_dtypes: tuple[DType, ...] = (U8, E8M0)

    def __init__(self, name: str, parts: Mapping[Part, Tensor], encoding: Encoding) -> None:
        self.codes, self.scales = codes, scales = parts["codes"], parts["scales"]
        blocks, rest = divmod(2 * codes.cols, self.block)
        if rest:
            raise WrongPartError(codes, f"made of whole blocks of {self.block // 2} bytes")
        if scales.dtype not in self.scale_dtypes or scales.shape != (codes.rows, blocks):
            expected = f"{self.scale_dtypes[0]} {[codes.rows, blocks]}, not swizzled"
            raise WrongPartError(scales, expected)
        size = codes.stored_bytes + scales.stored_bytes
        super().__init__(name, (codes.rows, 2 * codes.cols), F32, encoding, size, codes.remote)

    def _factors(self) -> Array:
        return fp4.MXFP4_FACTORS

    def decoder(self, start: int, stop: int) -> partial[Array]:
        codes, scales = self.codes.read(start, stop).view(U8), self.scales.read(start, stop)
        return partial(fp4.dequantize, codes, scales, self._factors(), self.block)

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return self.decoder(start, stop)(dtype)

    def row_errors(self, reference: Array, start: int, stop: int) -> Array:
        return fp4.row_errors(reference, *self.decoder(start, stop).args)


class Nvfp4Tensor(Fp4Tensor):
    """Its faults are found band by band, as one unit could not fetch every expert's scales."""

    block, scale_dtypes = fp4.NVFP4_BLOCK, (E4M3,)
    fused_with: "Nvfp4Tensor | None" = None
    swizzled: Tensor | None = None

    def __init__(
        self, name: str, parts: Mapping[Part, Tensor], encoding: Encoding, is_inverted: bool
    ) -> None:
        self._read_global_scale = number_reader(parts["global_scale"])
        self.is_inverted = is_inverted
        super().__init__(name, parts, encoding)

    def beside(self, fused_with: "Nvfp4Tensor | None", swizzled: Tensor | None) -> Self:
        """Returns a copy that must agree with its group's first weight, and with these tiles."""
        linked = copy(self)
        linked.fused_with, linked.swizzled = fused_with, swizzled
        return linked

    @cached_property
    def global_scale(self) -> float:
        return self._read_global_scale()

    def _factors(self) -> Array:
        return fp4.nvfp4_factors(self.global_scale, self.is_inverted)

    def fault(self, start: int, stop: int) -> Finding | None:
        if self.fused_with and self.fused_with.global_scale != self.global_scale:
            message = (
                f"{self.name} has the global scale {self.global_scale:g} and "
                f"{self.fused_with.name} has {self.fused_with.global_scale:g}; runtimes fuse "
                "them, and keep only one"
            )
            return finding("fail", FindingCode.UNSHARED_GLOBAL_SCALE, message)
        # These are the tiles that begin in the band.
        first, end = (swizzle.padded_shape(row, 0)[0] for row in (start, stop))
        if self.swizzled and first < end:
            expected = swizzle.swizzle(self.scales.read(first, min(end, self.rows)))
            if self.swizzled.read(first, end).tobytes() != expected.tobytes():
                message = f"{self.swizzled.name} does not hold {self.scales.name}"
                return finding("fail", FindingCode.WRONG_SWIZZLED_SCALES, message)
        return None


def linked_in_groups(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Tells each NVFP4 weight of its fused group's first, whose global scale runtimes keep."""
    firsts: dict[tuple[str, int], Nvfp4Tensor] = {}
    for tensor in tensors:
        if isinstance(tensor, Nvfp4Tensor):
            first = firsts.setdefault(fusion_key(tensor), tensor)
            tensor = tensor if first is tensor else tensor.beside(first, None)
        yield tensor


class Fp4Rows(NamedTuple):
    """These are a weight's rows in a stored tensor of FP4 codes."""

    whole: Fp4Tensor
    first: int

    @property
    def is_mxfp4(self) -> bool:
        return not isinstance(self.whole, Nvfp4Tensor)

    def read(self, band: Band) -> tuple[Array, Array]:
        """Returns the band's codes and its block scales, both as bytes."""
        start, stop = (self.first + row for row in band)
        codes, scales = self.whole.codes.read(start, stop), self.whole.scales.read(start, stop)
        return codes.view(U8), scales.view(U8)


class _GgmlCodes(View):
    """ggml's block is a scale, and 16 bytes whose low halves come before their high halves."""

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        pairs = self.whole.read(start, stop).reshape(-1, _GGML_BLOCK_BYTES)[:, 1:]
        codes = np.concatenate([pairs & 15, pairs >> 4], axis=1).reshape(stop - start, -1)
        return pack_across(codes)


class _GgmlScales(View):
    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        return np.ascontiguousarray(self.whole.read(start, stop)[:, ::_GGML_BLOCK_BYTES])


def fp4_in(weight: Tensor) -> Fp4Rows | None:
    """Returns the codes that a weight's values come from, if they are FP4."""
    if isinstance(weight, RowRange) and (rows := fp4_in(weight.whole)):
        return Fp4Rows(rows.whole, rows.first + weight.first)
    if isinstance(weight, GgmlTensor) and weight.type.name == "MXFP4":
        parts: dict[Part, Tensor] = {
            "codes": _GgmlCodes(weight.blocks, (weight.rows, weight.cols // 2)),
            "scales": _GgmlScales(weight.blocks, (weight.rows, weight.cols // fp4.MXFP4_BLOCK)),
        }
        weight = Fp4Tensor(weight.name, parts, weight.encoding)
    return Fp4Rows(weight, 0) if isinstance(weight, Fp4Tensor) else None


def is_mxfp4(weight: Tensor) -> bool:
    return bool((rows := fp4_in(weight)) and rows.is_mxfp4)


def shared_global_scale(group: Sequence[Tensor]) -> Nvfp4Tensor | None:
    """Returns the group's first tensor, if all are NVFP4 under that one's global scale."""
    wholes = [rows and rows.whole for rows in map(fp4_in, group)]
    found = [each for each in wholes if isinstance(each, Nvfp4Tensor)]
    is_shared = len(found) == len(group) and len({each.global_scale for each in found}) == 1
    return found[0] if is_shared else None


def as_nvfp4(weight: Tensor, rows: Fp4Rows, global_scale: float, band: Band) -> tuple[Array, Array]:
    """Returns MXFP4's codes under NVFP4's scales. The global one must be a power of two.

    E4M3 has 18 powers of two. A block whose scale is none of those is rounded anew.
    """
    codes, exponents = rows.read(band)
    with np.errstate(all="ignore"):
        wanted = np.repeat(exponents.view(E8M0).astype(F32) / np.float32(global_scale), 2, axis=1)
        scales = wanted.astype(E4M3)
    fits = (scales.astype(F32) == wanted) & (wanted > 0)
    if fits.all():
        return codes, scales
    new_codes, new_scales = fp4.quantize_nvfp4(weight.read(*band), global_scale, True)
    by_byte = np.repeat(fits, fp4.NVFP4_BLOCK // 2, axis=1)
    return np.where(by_byte, codes, new_codes), np.where(fits, scales, new_scales)
