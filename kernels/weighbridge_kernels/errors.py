"""The sums from which SQNR and gain follow."""

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.backend import replaceable
from weighbridge_kernels.dtypes import Array, native_view


@replaceable
def row_errors(reference: Array, candidate: Array) -> Array:
    """Float64 [rows, 3]: each row's sums of r^2, (r - c)^2 and r * c.

    The sums hold about six digits at any magnitude. The second is zero exactly when the rows are
    equal and finite; a NaN or an infinity in either row makes it non-finite.
    """
    sums = np.empty((*reference.shape[:1], 3), np.float64)
    _native.errors_row_errors(native_view(reference), native_view(candidate), sums)
    return sums
