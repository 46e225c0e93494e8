import numpy as np

from weighbridge_kernels.amx import BLOCK_ROWS, is_small
from weighbridge_kernels.dtypes import F32, I8, U8, Array


def pack(weight: Array) -> Array:
    if is_small(weight.shape):
        return np.ascontiguousarray(weight.T.astype(F32))
    if weight.ndim == 3:
        return np.stack([pack(expert) for expert in weight])
    blocks = [weight[row : row + BLOCK_ROWS] for row in range(0, len(weight), BLOCK_ROWS)]
    return np.concatenate([_pack_block(block) for block in blocks]).reshape(len(weight), -1)


def pack_scales(scales: Array) -> Array:
    blocks = scales.reshape(-1, BLOCK_ROWS, scales.shape[-1])
    return blocks.transpose(0, 2, 1).reshape(scales.shape)


def _pack_block(block: Array) -> Array:
    if block.dtype == I8:
        compensation = (128 * block.sum(axis=1)).astype("<i4")
        return np.concatenate([_interleave(block, 4), compensation.view(I8)])
    if block.dtype == U8:
        codes = np.stack([block & 15, block >> 4], axis=2).reshape(BLOCK_ROWS, -1)
        return _interleave(codes[:16] | codes[16:] << 4, 2)
    return _interleave(block, 2)


def _interleave(block: Array, group: int) -> Array:
    """The first `group` columns of every row, then the next."""
    return block.reshape(len(block), -1, group).transpose(1, 0, 2).ravel()
