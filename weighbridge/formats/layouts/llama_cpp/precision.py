"""Finds the dtype that a model had before it became a GGUF, which widens all small tensors."""

from collections import Counter
from collections.abc import Collection, Mapping

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import Reshaped, Transposed
from weighbridge.storage.parallel import Pool
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import BF16, F32, DType

_SAMPLE_ELEMENTS = 1 << 14


def prevailing_dtype(tensors: Collection[Tensor]) -> DType:
    """Returns the dtype of most weights. Quantized ones count as bfloat16."""
    elements: Counter[DType] = Counter()
    for tensor in tensors:
        if tensor.is_float:
            dtype = BF16 if tensor.encoding.quantized else tensor.dtype
            elements[dtype] += tensor.rows * tensor.cols
    return max(elements, key=elements.__getitem__, default=BF16)


def original_dtypes(tensors: Mapping[str, Tensor], dtype: DType) -> dict[str, DType]:
    """Returns `dtype` for each float32 tensor whose first rows show that it was widened from it."""

    def was_widened(tensor: Tensor) -> bool:
        # A transpose that is only begun would go on holding its whole matrix.
        while isinstance(tensor, Reshaped | Transposed):
            tensor = tensor.whole
        values = tensor.read(0, min(tensor.rows, -(-_SAMPLE_ELEMENTS // tensor.cols)))
        return floats.cast(floats.cast(values, dtype), F32).tobytes() == values.tobytes()

    if dtype == F32:
        return {}
    wide = [t for t in tensors.values() if t.dtype == F32 and not t.encoding.quantized]
    with Pool(any(tensor.remote for tensor in wide)) as pool:
        answers = pool.map(was_widened, wide)
        return {t.name: dtype for t, widened in zip(wide, answers, strict=True) if widened}
