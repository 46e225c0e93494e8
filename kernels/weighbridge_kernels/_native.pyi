# Trailing array arguments are outputs. bfloat16 travels as uint16, and E4M3 as uint8.
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import Array

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str) -> None: ...

# amx: both matrices travel as bytes
def amx_units(source: Array, unit: int, packs: bool, target: Array) -> None: ...
def amx_int8(source: Array, packs: bool, target: Array) -> bool: ...
def amx_nibbles(source: Array, packs: bool, target: Array) -> None: ...

# errors
def errors_row_errors(reference: Array, candidate: Array, sums: Array) -> None: ...

# floats
def floats_cast(values: Array, output: Array) -> None: ...
def floats_amax(values: Array, block: Block, maxima: Array) -> None: ...

# fp4
def fp4_quantize_nvfp4(
    values: Array, global_scale: float, search: bool, codes: Array, scales: Array
) -> None: ...
def fp4_quantize_mxfp4(values: Array, codes: Array, scales: Array) -> None: ...
def fp4_dequantize(
    codes: Array, scales: Array, factors: Array, block: int, values: Array
) -> None: ...
def fp4_row_errors(
    reference: Array, codes: Array, scales: Array, factors: Array, block: int, sums: Array
) -> None: ...

# fp8
def fp8_quantize(values: Array, scales: Array, block: Block, codes: Array) -> None: ...
def fp8_quantize_rows(values: Array, limit: float, codes: Array, scales: Array) -> None: ...
def fp8_dequantize(codes: Array, scales: Array, block: Block, values: Array) -> None: ...
def fp8_row_errors(
    reference: Array, codes: Array, scales: Array, block: Block, sums: Array
) -> None: ...

# ggml
def ggml_block_size(type: str) -> tuple[int, int]: ...
def ggml_dequantize(
    type: str, blocks: Array, grid: Array, row_scales: Array, values: Array
) -> None: ...

# int8
def int8_quantize_rows(values: Array, codes: Array, scales: Array) -> None: ...
def int8_dequantize(codes: Array, scales: Array, values: Array) -> None: ...

# integers: without zeros, codes are symmetric
def integers_quantize_int4(
    values: Array, group_size: int, search: bool, codes: Array, scales: Array, zeros: Array | None
) -> None: ...
def integers_quantize_int8(values: Array, codes: Array, scales: Array) -> None: ...
def integers_dequantize(
    codes: Array, scales: Array, zeros: Array | None, bits: int, group_size: int, values: Array
) -> None: ...
def integers_row_errors(
    reference: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None,
    bits: int,
    group_size: int,
    sums: Array,
) -> None: ...

# activations: `codes` and `scale_type` are places in the lists of activations.py
def activations_round_rows(
    values: Array,
    group_size: int,
    codes: int,
    scale_type: int,
    limit: float,
    largest_code: float,
    static_scale: float | None,
    threads: int,
    rounded: Array,
) -> None: ...

# products
def products_pack(values: Array, panels: Array) -> None: ...
def products_multiply(
    inputs: Array,
    panels: Array,
    scales: Array | None,
    may_be_rough: bool,
    threads: int,
    outputs: Array,
) -> None: ...
def products_add_outer_products(
    left: Array, right: Array, lower_half: bool, may_be_rough: bool, threads: int, sums: Array
) -> None: ...
def products_attend(
    queries: Array, keys: Array, values: Array, scale: float, threads: int, outputs: Array
) -> None: ...

# rounding
_Numbers = tuple[int, float, float, float]

def rounding_search(
    values: Array,
    importance: Array,
    feedback: Array | None,
    keeps_nearest: bool,
    factors: Array,
    codes: _Numbers,
    scale_numbers: _Numbers,
    threads: int,
    scales: Array,
    zeros: Array | None,
) -> None: ...
def rounding_round(
    values: Array,
    feedback: Array | None,
    groups: Array,
    scales: Array,
    zeros: Array | None,
    codes: _Numbers,
    threads: int,
    steps: Array,
) -> None: ...

# scores
def scores_score_tokens(
    ours: Array, theirs: Array, targets: Array, threads: int, scores: Array
) -> None: ...
