"""Compiles every Triton kernel as a launch would, and reads what the interpreter cannot show."""

import importlib
import pkgutil
import re
from types import SimpleNamespace

import pytest
import torch

from weighbridge_kernels import gpu


def launch_everything():
    from weighbridge_kernels.gpu import (
        activations,
        errors,
        floats,
        fp4,
        fp8,
        integers,
        scores,
        swizzle,
    )

    values, factors = torch.empty((256, 4096), dtype=torch.bfloat16), torch.empty((1, 256))
    fp8.quantize_rows(values, 448)
    fp8.quantize_blocks(values, values.shape, 448)
    stored = *fp8.quantize_blocks(values, (128, 128), 448), (128, 128)
    fp8.quantize(values.half(), *stored[1:])
    fp8.dequantize(*stored, torch.bfloat16)
    fp8.row_errors(values, *stored)
    fp4.quantize_nvfp4(values, 1, False)
    fp4.quantize_nvfp4(values, 1, True)
    stored = *fp4.quantize_mxfp4(values), factors, 32
    fp4.dequantize(*stored, torch.float16)
    fp4.row_errors(values, *stored)
    swizzle.swizzle(stored[1])
    scores.score_tokens(values.float(), values.float(), torch.zeros(256, dtype=torch.long))
    errors.row_errors(values.float(), values)
    integers.quantize_int4(values, 128, True, True, torch.bfloat16)
    integers.quantize_int4(values, 32, False, True, torch.float16)
    stored = *integers.quantize_int4(values, 64, False, False, torch.float32), 4, 64
    integers.dequantize(*stored, 4096, torch.bfloat16)
    integers.row_errors(values, *stored)
    integers.row_errors(values, *integers.quantize_int8(values, torch.float32, True), None, 8, 4096)
    for block, codes, scale_dtype, static in [
        ((1, 4096), "int8", "bfloat16", None),
        ((1, 128), "e4m3", "e8m0", None),
        ((256, 4096), "e4m3", "float32", 0.5),
        ((1, 16), "nvfp4", "float32", 0.5),
        ((1, 32), "mxfp4", "float32", None),
    ]:
        activations.round_blocks(values.float(), block, codes, scale_dtype, 448, 448, static)

    # Triton compiles an argument of 1 as a constant, which has none of a tensor's methods.
    one = torch.empty((1, 1))
    floats.amax(one, (1, 1))
    fp8.row_errors(one, *fp8.quantize_rows(one, 448), (1, 1))
    integers.dequantize(*integers.quantize_int8(one, torch.float32, False), None, 8, 1, 1)
    swizzle.swizzle(fp4.quantize_mxfp4(torch.empty((1, 32)))[1])


def kernel_names():
    modules = pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")
    kernels = (item for m in modules for item in vars(importlib.import_module(m.name)).items())
    return {
        f"{k.__module__}.{name}"
        for name, k in kernels
        if re.fullmatch(r"_\w+_kernel", name) and hasattr(k, "warmup")
    }


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_to_exact_arithmetic(capability, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    compiled, run = [], jit.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        made = run(kernel, *arguments, warmup=True, **options)
        compiled.append((f"{kernel.__module__}.{kernel.__name__}", made.asm))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    launch_everything()

    assert {name for name, _ in compiled} == kernel_names()
    for name, forms in compiled:
        assert forms["cubin"] and f".target sm_{capability}" in forms["ptx"]
        code = re.sub(r"//.*", "", forms["ptx"])
        arithmetic = set(re.findall(r"\b(?:add|sub|mul|div|rcp|fma|mad)\.[\w.]*f(?:32|64)", code))
        # Without `.rn`, the assembler may still fuse a product with a sum.
        assert all(re.fullmatch(r"(add|sub|mul|div|rcp)\.rn\.f\d\d", op) for op in arithmetic), name
        assert ".ftz" not in code, name
        divides = re.search(r"\._(quantize|quantize_blocks|nvfp4|mxfp4|int[48]|round)_kernel", name)
        assert ("div.rn.f32" in arithmetic) == bool(divides), name
