"""Inside kernels: loading, storing and rounding, bit for bit as in `csrc/simd`.

Division is always `div_rn`, as `/` compiles to an approximation.
"""

import triton.language as tl

from weighbridge_kernels.gpu.launch import Value, jit

MAGNITUDE = tl.constexpr(0x7FFFFFFF)
"""Under this mask float32 bits sort like the magnitudes, with NaN above infinity."""

INFINITY = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
SIX = tl.constexpr(0x40C00000)
_E4M3_MAX = tl.constexpr(0x43E00000)


@jit
def load_floats(pointers: Value, mask: Value) -> Value:
    """As float32, with zeros outside the mask. bfloat16 arrives as int16."""
    stored = tl.load(pointers, mask, other=0)
    if stored.dtype == tl.int16:
        values = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@jit
def store_floats(pointers: Value, values: Value, mask: Value) -> None:
    if pointers.dtype.element_ty == tl.int16:
        tl.store(pointers, (nearest_bf16_bits(values) >> 16).to(tl.int16), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@jit
def nearest_bf16_bits(values: Value) -> Value:
    """Still in the place that they have in a float32."""
    bits = values.to(tl.int32, bitcast=True)
    rounded = tl.where((bits & MAGNITUDE) > INFINITY, NAN, bits)
    return (rounded + 0x7FFF + ((rounded >> 16) & 1)) & -0x10000


@jit
def encode_e4m3(values: Value) -> Value:
    """Clamps to 448 and rounds to nearest even. NaN becomes 0x7F.

    Adding 2^20 times a value's power of two leaves the count of its steps in the sum's mantissa.
    """
    bits = values.to(tl.int32, bitcast=True)
    clamped = tl.minimum(bits & MAGNITUDE, _E4M3_MAX)
    exponent = tl.maximum(clamped & INFINITY, 121 << 23)
    # The change of bias, -121 * 8 in one byte, rides along. It is even, so ties are unmoved.
    rounder = (exponent + ((20 << 23) + 56)).to(tl.float32, bitcast=True)
    steps = (clamped.to(tl.float32, bitcast=True) + rounder).to(tl.int32, bitcast=True)
    codes = (steps + (exponent >> 20)) | ((bits >> 24) & 0x80)
    return tl.where((bits & MAGNITUDE) > INFINITY, 0x7F, codes).to(tl.uint8)


@jit
def decode_e4m3(codes: Value) -> Value:
    """Moved into a float16, a code reads as its value / 256, subnormals too."""
    wide = codes.to(tl.int32)
    fields = tl.where((wide & 0x7F) == 0x7F, 0x7E00, (wide & 0x7F) << 7)
    half = (fields | ((wide & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256.0


@jit
def encode_e2m1(values: Value) -> Value:
    """Clamps to 6 and rounds to nearest even, by the same addition. -0.0 gets code 0."""
    clamped = tl.minimum(values.to(tl.int32, bitcast=True) & MAGNITUDE, SIX)
    exponent = tl.maximum(clamped & INFINITY, 127 << 23)
    rounder = (exponent + ((22 << 23) + 2)).to(tl.float32, bitcast=True)
    steps = (clamped.to(tl.float32, bitcast=True) + rounder).to(tl.int32, bitcast=True)
    return ((steps + (exponent >> 22)) & 7) | tl.where(values < 0, 8, 0)


@jit
def decode_e2m1(codes: Value) -> Value:
    """Of the low four bits of an int32. In a float16 they read as their value / 2^14."""
    half = (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 16384.0


@jit
def mxfp4_exponent(amax_bits: Value) -> Value:
    """Biased, and not yet clamped. A mantissa of 1.75 or more carries; 2^2 is E2M1's largest."""
    return ((tl.minimum(amax_bits, INFINITY) + (1 << 21)) >> 23) - 2
