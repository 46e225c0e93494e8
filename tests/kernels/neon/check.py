"""Cross-compiles the NEON kernels, runs them under QEMU and compares them with the references.

Needs Debian's g++-aarch64-linux-gnu and qemu-user. Run: python -m tests.kernels.neon.check
"""

import io
import itertools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.kernels.arrays import (
    assert_same_bits,
    assert_same_sums,
    every_value,
    fp4_cases,
    hard_inputs,
    ragged_cases,
    staircase_cases,
)
from tests.kernels.integer_cases import hard_groups, ordinary_groups, stored_matrices
from tests.kernels.logits import assert_scores
from tests.kernels.test_ggml import TYPES, expected_values, random_blocks
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.torch.qdq import round_inputs
from weighbridge_kernels import ggml
from weighbridge_kernels.dtypes import BF16, E4M3, F32, FLOATS, I8, U8
from weighbridge_kernels.fp4 import nvfp4_factors
from weighbridge_kernels.reference import amx, floats, fp4, fp8, int8, integers

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[2] / "kernels" / "csrc"
COMPILE = ["aarch64-linux-gnu-g++", "-std=c++20", "-O3", "-ffp-contract=off", f"-I{SOURCES}"]


def build_drivers(folder):
    objects = []
    for body in SOURCES.glob("*/body.cpp"):
        for name in ("BASELINE", "NEON"):
            objects.append(folder / f"{body.parent.name}-{name}.o")
            command = [*COMPILE, f"-DWEIGHBRIDGE_{name}", "-c", body, "-o", objects[-1]]
            subprocess.run(command, check=True)
    drivers = [
        folder / f"{name}driver"
        for name in ("", "packing_", "ggml_", "fp4_", "integers_", "model_")
    ]
    for driver in drivers:
        sources = [HERE / f"{driver.name}.cpp", SOURCES / "dispatch.cpp"]
        subprocess.run([*COMPILE, "-static", *sources, *objects, "-o", driver], check=True)
    return drivers


def cases():
    """(values, codes, scales, block)"""
    for dtype in FLOATS:
        values = hard_inputs(dtype)
        codes = np.resize(every_value(E4M3), values.shape)
        for scale in (1, 0.0123, 2.0**-126):
            yield values, codes, np.float32([[scale]]), values.shape
    for values, block in ragged_cases():
        scales = fp8.scales_for(floats.amax(values, block), 448, F32)
        yield values, fp8.quantize(values, scales, block), scales, block
    for values, scales, block in staircase_cases():
        yield values, fp8.quantize(values, scales, block), scales, block


def expected_results(values, codes, scales, block):
    """In the order that the driver writes them."""
    for dtype in FLOATS:
        yield floats.cast(values, dtype)
        yield fp8.dequantize(codes, scales, block, dtype)
    yield floats.amax(values, block)
    yield fp8.quantize(values, scales, block)
    yield from fp8.quantize_rows(values, 448)
    sums = fp8.row_errors(values, codes, scales, block)
    yield from (sums, sums)


def check(driver, values, codes, scales, block):
    numbers = (FLOATS.index(values.dtype), *values.shape, *block, *scales.shape)
    inputs = b"".join(array.tobytes() for array in (values, codes, scales))
    command = ["qemu-aarch64", driver, *map(str, numbers)]
    output = io.BytesIO(subprocess.check_output(command, input=inputs))
    for expected in expected_results(values, codes, scales, block):
        found = np.frombuffer(output.read(expected.nbytes), expected.dtype).reshape(expected.shape)
        if expected.dtype == np.float64:
            finite = np.isfinite(expected).all(axis=1)
            np.testing.assert_array_equal(np.isfinite(found).all(axis=1), finite)
            assert_same_sums(found[finite], expected[finite])
        else:
            assert_same_bits(found, expected)


def check_packing(driver, rows, cols):
    values = np.random.default_rng(0).normal(size=(rows, cols)).astype(F32)
    codes, scales = int8.quantize_rows(values)
    expected = [codes, scales, int8.dequantize(codes, scales)]
    for packed in (
        amx.pack_scales(codes),
        *(amx.pack(codes.view(dtype)) for dtype in (E4M3, BF16, I8, U8)),
    ):
        expected += [packed, codes]
    command = ["qemu-aarch64", driver, str(rows), str(cols)]
    output = subprocess.check_output(command, input=values.tobytes())
    assert output == b"".join(array.tobytes() for array in expected)


@np.errstate(all="ignore")
def check_ggml(driver, name):
    blocks, scales = random_blocks(name, 40, 3), np.full(40, 0.3, F32)
    inputs = b"".join(array.tobytes() for array in (blocks, ggml._grid(name), scales))
    command = ["qemu-aarch64", driver, name, "40", "3"]
    output = io.BytesIO(subprocess.check_output(command, input=inputs))
    for dtype in FLOATS:
        expected = (expected_values(blocks, name) * scales[0]).astype(dtype).reshape(-1)
        assert_same_bits(np.frombuffer(output.read(expected.nbytes), dtype), expected)


def check_fp4(driver, values, unit):
    factors = nvfp4_factors(unit)
    expected = [*fp4.quantize_mxfp4(values)]
    for search in (False, True):
        stored = fp4.quantize_nvfp4(values, unit, search)
        expected += [*stored, fp4.dequantize(*stored, factors, 16)]
    inputs = b"".join(array.tobytes() for array in (values, np.float32(unit), factors))
    command = ["qemu-aarch64", driver, *map(str, values.shape)]
    output = io.BytesIO(subprocess.check_output(command, input=inputs))
    for array in expected:
        found = np.frombuffer(output.read(array.nbytes), array.dtype).reshape(array.shape)
        assert_same_bits(found, array)


def check_integer_quantizers(driver, values, group_size, scale_dtype):
    expected = [*integers.quantize_int8(values, scale_dtype, True)]
    for symmetric, search in itertools.product((True, False), (False, True)):
        made = integers.quantize_int4(values, group_size, symmetric, search, scale_dtype)
        expected += made[:2] if symmetric else made
    numbers = (*values.shape, group_size, FLOATS.index(values.dtype), FLOATS.index(scale_dtype))
    command = ["qemu-aarch64", driver, "quantize", *map(str, numbers)]
    output = io.BytesIO(subprocess.check_output(command, input=values.tobytes()))
    for array in expected:
        found = np.frombuffer(output.read(array.nbytes), array.dtype).reshape(array.shape)
        assert_same_bits(found, array)


def check_integer_decoding(driver, codes, scales, zeros, bits, group_size, columns):
    stored = codes, scales, zeros, bits, group_size
    values = np.random.default_rng(0).normal(size=(len(codes), columns)).astype(F32)
    kind = 2 if codes.dtype == I8 else int(zeros is not None)
    numbers = (*values.shape, group_size, bits, codes.shape[1], kind)
    inputs = b"".join(a.tobytes() for a in (values, codes, scales, zeros) if a is not None)
    command = ["qemu-aarch64", driver, "decode", *map(str, numbers)]
    output = subprocess.check_output(command, input=inputs)
    decoded = np.frombuffer(output[: values.nbytes], F32).reshape(values.shape)
    assert_same_bits(decoded, integers.dequantize(*stored, columns))
    sums = np.frombuffer(output[values.nbytes :], np.float64).reshape(-1, 3)
    assert_same_sums(sums, integers.row_errors(values, *stored))


def check_integers(driver):
    hard = [(hard_groups(dtype), 32, scales) for dtype in FLOATS for scales in FLOATS]
    for case in [*ordinary_groups(), *hard]:
        check_integer_quantizers(driver, *case)
    for stored in stored_matrices():
        check_integer_decoding(driver, *stored)


def check_model(driver):
    values = np.random.default_rng(0).normal(size=(71, 83)).astype(F32)
    command = ["qemu-aarch64", driver, *map(str, values.shape)]
    output = io.BytesIO(subprocess.check_output(command, input=values.tobytes()))

    def take(*shape, dtype=F32):
        return np.frombuffer(output.read(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    np.testing.assert_allclose(take(71, 71), values @ values.T, atol=1e-4)
    head = torch.from_numpy(values)[None]
    attend = torch.nn.functional.scaled_dot_product_attention
    np.testing.assert_allclose(
        take(1, 71, 83), attend(head, head, head, is_causal=True, scale=0.01), atol=1e-5
    )
    for codes in ("e4m3", "int8", "nvfp4", "mxfp4"):
        scheme = InputQuantization("group", 127, group_size=16, codes=codes)
        expected = round_inputs(head[0], scheme, 0.5 if codes == "nvfp4" else None)
        assert_same_bits(take(71, 83), expected.numpy())
    scores = torch.tensor(take(1, 4, dtype=np.dtype(np.float64)))
    assert_scores(scores, head[:, 0], head[:, 1], torch.tensor([1]))


def main():
    all_cases = list(cases())
    with tempfile.TemporaryDirectory() as folder:
        driver, packing_driver, ggml_driver, fp4_driver, integers_driver, model_driver = (
            build_drivers(Path(folder))
        )
        check_model(model_driver)
        check_integers(integers_driver)
        check_packing(packing_driver, 96, 192)
        for name in sorted({*TYPES} - {"F8_E4M3"}):
            check_ggml(ggml_driver, name)
        for values, unit in fp4_cases():
            if values.size and values.shape[1] % 32 == 0:
                check_fp4(fp4_driver, values.astype(F32), unit)
        for case in all_cases:
            check(driver, *case)
    print(f"NEON equals the references on {len(all_cases)} matrices")


if __name__ == "__main__":
    main()
