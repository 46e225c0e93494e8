"""Tells a full GPU from other faults. This is safe to import without torch."""

import re

# Only torch's own allocator raises OutOfMemoryError. The others come from CUDA, Triton and cuBLAS.
_WORDS = re.compile(r"CUDA error: out of memory|\[CUDA\]: out of memory|_STATUS_ALLOC_FAILED")


def is_out_of_gpu_memory(error: Exception) -> bool:
    return type(error).__name__ == "OutOfMemoryError" or bool(_WORDS.search(str(error)))
