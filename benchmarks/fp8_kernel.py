"""The FP8 kernels on one thread, against eager torch and against a plain copy.

Run from the checkout: python -m benchmarks.fp8_kernel
"""

import numpy as np
import torch

from benchmarks.timing import best_seconds, processor_name, set_up_one_thread
from weighbridge_kernels import cpu, errors, floats, fp8
from weighbridge_kernels.dtypes import BF16, F32, Array, DType

BACKED_OFF_LIMIT = fp8.E4M3_MAX * 0.5
EAGER = "eager torch, per tensor"
COPY = "plain copy"


def quantize_eagerly(weight: torch.Tensor) -> torch.Tensor:
    """The scale-weight recipe of Intel Neural Compressor's DeepSeek example, all in bfloat16."""
    scale = weight.abs().max() / BACKED_OFF_LIMIT
    return (weight / scale).clamp(-fp8.E4M3_MAX, fp8.E4M3_MAX).to(torch.float8_e4m3fn)


def quantize_natively(weight: Array, block: tuple[int, int], limit: float, dtype: DType) -> Array:
    scales = fp8.scales_for(floats.amax(weight, block), limit, dtype)
    return fp8.quantize(weight, floats.cast(scales, F32), block)


def measure(size: int, rounds: int) -> dict[str, float]:
    """Every rival allocates its own output, so page faults are counted for all."""
    weight = floats.cast(np.random.default_rng(0).standard_normal((size, size), F32) * 0.02, BF16)
    tensor = torch.from_numpy(weight.view(np.uint16)).view(torch.bfloat16)
    stored = (*fp8.quantize_rows(weight, fp8.E4M3_MAX), (1, size))
    restored = fp8.dequantize(*stored, BF16)
    rivals = {
        EAGER: lambda: quantize_eagerly(tensor),
        COPY: weight.view(np.uint16).copy,
        "quantize, per tensor": lambda: quantize_natively(
            weight, (size, size), BACKED_OFF_LIMIT, BF16
        ),
        "quantize, per row": lambda: fp8.quantize_rows(weight, fp8.E4M3_MAX),
        "quantize, 128 x 128": lambda: quantize_natively(weight, (128, 128), fp8.E4M3_MAX, F32),
        "dequantize to bf16": lambda: fp8.dequantize(*stored, BF16),
        "row errors, FP8": lambda: fp8.row_errors(weight, *stored),
        "row errors, bf16": lambda: errors.row_errors(weight, restored),
    }
    return best_seconds(rivals, rounds)


def main() -> None:
    options = set_up_one_thread(__doc__, rounds=5)
    seconds = measure(options.size, options.rounds)
    print(f"{processor_name()}, {cpu.instruction_set()}, one thread, torch {torch.__version__}")
    print(f"{options.size} x {options.size} bf16, best of {options.rounds}\n")
    print(f"{'':24}{'ms':>8}{'vs torch':>10}{'vs copy':>10}")
    for name, taken in seconds.items():
        versus_torch = f"{seconds[EAGER] / taken:.1f}x" if name.startswith("quantize") else ""
        print(f"{name:24}{taken * 1e3:8.1f}{versus_torch:>10}{seconds[COPY] / taken:9.2f}x")


if __name__ == "__main__":
    main()
