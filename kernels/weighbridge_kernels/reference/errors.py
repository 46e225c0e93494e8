"""Reference for `weighbridge_kernels.errors`."""

import numpy as np

from weighbridge_kernels.dtypes import Array


@np.errstate(all="ignore")
def row_errors(reference: Array, candidate: Array) -> Array:
    expected, found = reference.astype(np.float64), candidate.astype(np.float64)
    terms = (expected**2, (expected - found) ** 2, expected * found)
    return np.stack([term.sum(axis=1) for term in terms], axis=1)
