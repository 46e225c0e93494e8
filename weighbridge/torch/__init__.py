"""These parts of Weighbridge work on torch tensors and modules."""

from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.torch.amx_ops import amx_pack_module
from weighbridge.torch.fp4 import (
    Fp4QuantizedTensor,
    compute_swizzled_sf_shape,
    fp4_scale_infer_shape,
    get_fp4_shape,
    reswizzle_sf,
    swizzle_sf,
    unswizzle_sf,
)
from weighbridge.torch.loading import iter_weights, load_state_dict
from weighbridge.torch.qdq import QdqLinear

__all__ = [
    "Fp4QuantizedTensor",
    "InputQuantization",
    "QdqLinear",
    "amx_pack_module",
    "compute_swizzled_sf_shape",
    "fp4_scale_infer_shape",
    "get_fp4_shape",
    "iter_weights",
    "load_state_dict",
    "reswizzle_sf",
    "swizzle_sf",
    "unswizzle_sf",
]
