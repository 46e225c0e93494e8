"""How torch's pickles name dtypes."""

import numpy as np

from weighbridge.formats.containers.safetensors.header import DTYPES
from weighbridge_kernels.dtypes import BF16, DType

BY_NAME: dict[str, DType] = {f"torch.{dtype.name}": dtype for dtype in DTYPES.values()}

# Dtypes that came later have no storage class, and are named beside an untyped storage.
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
BY_STORAGE: dict[str, DType] = {
    "torch.BFloat16Storage": BF16,
    "torch.HalfStorage": np.dtype(np.float16),
    "torch.FloatStorage": np.dtype(np.float32),
    "torch.DoubleStorage": np.dtype(np.float64),
    "torch.BoolStorage": np.dtype(np.bool_),
    "torch.ByteStorage": np.dtype(np.uint8),
    "torch.CharStorage": np.dtype(np.int8),
    "torch.ShortStorage": np.dtype(np.int16),
    "torch.IntStorage": np.dtype(np.int32),
    "torch.LongStorage": np.dtype(np.int64),
    "torch.ComplexFloatStorage": np.dtype(np.complex64),
}
