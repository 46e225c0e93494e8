"""Quantizes activations and decodes them again, as `weighbridge.torch.qdq` states in torch."""

from weighbridge_kernels import _native
from weighbridge_kernels.dtypes import Array

_CODES = ("e4m3", "int8", "nvfp4", "mxfp4")
_SCALE_DTYPES = ("float32", "bfloat16", "e8m0")


def round_rows(
    values: Array,
    group_size: int,
    codes: str,
    scale_dtype: str,
    limit: float,
    largest_code: float,
    static_scale: float | None,
    rounded: Array,
    threads: int = 1,
) -> None:
    """Writes the float32 values to `rounded`, with a scale for each group of a row.

    A group's largest magnitude is scaled to `limit`, and E4M3 codes stop at `largest_code`.
    """
    kinds = _CODES.index(codes), _SCALE_DTYPES.index(scale_dtype)
    _native.activations_round_rows(
        values, group_size, *kinds, limit, largest_code, static_scale, threads, rounded
    )
