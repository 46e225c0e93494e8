"""Quantizes activations and decodes them again, as `weighbridge.torch.qdq` states in torch."""

import torch
import triton.language as tl

from weighbridge_kernels.blocks import Block
from weighbridge_kernels.gpu import floats
from weighbridge_kernels.gpu.elements import (
    INFINITY,
    MAGNITUDE,
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    encode_e4m3,
    load_floats,
    mxfp4_exponent,
    nearest_bf16_bits,
    store_floats,
)
from weighbridge_kernels.gpu.launch import FLOATS, Value, jit, require
from weighbridge_kernels.gpu.tiling import Tiling, block_maxima, locate


def round_blocks(
    values: torch.Tensor,
    block: Block,
    codes: str,
    scale_dtype: str,
    limit: float,
    largest_code: float,
    static_scale: float | None,
) -> torch.Tensor:
    """A block's largest magnitude is scaled to `limit`, and E4M3 codes stop at `largest_code`."""
    require("values", values, FLOATS)
    needs_amax = static_scale is None or codes in ("nvfp4", "mxfp4")
    tiling = Tiling.of(values.shape, block, whole_blocks=needs_amax)
    maxima = floats.amax(values, block) if needs_amax and tiling.pieces > 1 else None
    rounded = torch.empty_like(values)
    numbers = float(limit), float(largest_code), static_scale
    tiling.launch(
        _round_kernel, values, maxima, *numbers, rounded, CODES=codes, SCALE_DTYPE=scale_dtype
    )
    return rounded


@jit
def _scales(
    amax: Value, limit: Value, static: Value, CODES: tl.constexpr, SCALE_DTYPE: tl.constexpr
) -> Value:
    bits = amax.to(tl.int32, bitcast=True)
    if CODES == "mxfp4":
        power = tl.where(bits < INFINITY, tl.maximum(mxfp4_exponent(bits), 1) << 23, bits)
        scale = power.to(tl.float32, bitcast=True)
    elif static is not None:
        scale = tl.full(amax.shape, static, tl.float32)
        if CODES == "nvfp4":
            scale *= decode_e4m3(encode_e4m3(tl.div_rn(tl.div_rn(amax, 6.0), scale)))
    else:
        scale = tl.div_rn(amax, limit)
        if SCALE_DTYPE == "e8m0":
            finite = tl.minimum(scale.to(tl.int32, bitcast=True) & MAGNITUDE, INFINITY)
            power = tl.maximum((finite + 0x7FFFFF) & INFINITY, 1 << 23)
            scale = tl.where(bits < INFINITY, power, bits).to(tl.float32, bitcast=True)
        elif SCALE_DTYPE == "bfloat16":
            scale = nearest_bf16_bits(scale).to(tl.float32, bitcast=True)
    return scale


@jit
def _round_kernel(
    values: Value,
    maxima: Value,
    limit: Value,
    largest_code: Value,
    static: Value,
    rounded: Value,
    geometry: Value,
    TILE: tl.constexpr,
    CODES: tl.constexpr,
    SCALE_DTYPE: tl.constexpr,
) -> None:
    blocks, exists, offsets, inside = locate(geometry, TILE)
    tile = load_floats(values + offsets, inside)
    amax = block_maxima(tile, maxima, blocks, exists)
    scale = _scales(amax, limit, static, CODES, SCALE_DTYPE)
    quotients = tl.div_rn(tile, tl.where(scale == 0, 1.0, scale))
    sizes = tl.abs(quotients)
    if CODES == "int8":
        nearest = (tl.minimum(sizes, tl.where(quotients < 0, 128.0, 127.0)) + 2.0**23) - 2.0**23
    elif CODES == "e4m3":
        nearest = decode_e4m3(encode_e4m3(tl.minimum(sizes, largest_code)))
    else:
        nearest = decode_e2m1(encode_e2m1(sizes))
    bits = quotients.to(tl.int32, bitcast=True)
    signed = nearest.to(tl.int32, bitcast=True) | (bits ^ (bits & MAGNITUDE))
    codes = tl.where((bits & MAGNITUDE) > INFINITY, bits, signed).to(tl.float32, bitcast=True)
    store_floats(rounded + offsets, codes * scale, inside)
