import gguf
import numpy as np
import pytest

from tests.kernels.arrays import assert_same_bits
from weighbridge_kernels import ggml
from weighbridge_kernels.dtypes import BF16, E4M3, F32, FLOATS

KNOWN_TO_GGUF = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]
BLOCK_BYTES = {kind.name: size for kind, (_, size) in gguf.GGML_QUANT_SIZES.items()}
BLOCK_BYTES |= {"Q2_0": 18, "F8_E4M3": 1}
TYPES = sorted({*KNOWN_TO_GGUF, "Q1_0", "Q2_0", "F8_E4M3"})


def random_blocks(name, rows=300, per_row=7):
    """Any bytes are a block, so scales are also subnormal, infinite and NaN. Odd alignment."""
    size = rows * per_row * BLOCK_BYTES[name]
    data = np.random.default_rng(TYPES.index(name)).bytes(size + 1)
    return np.frombuffer(data, np.uint8, offset=1).reshape(rows, -1)


def expected_values(blocks, name):
    if name in KNOWN_TO_GGUF:
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    if name == "F8_E4M3":
        return blocks.view(E4M3).astype(F32)
    each = blocks.reshape(-1, 18)
    bits = np.unpackbits(each[:, 2:], axis=1, bitorder="little").astype(F32)
    levels = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (levels * each[:, :2].copy().view(np.float16).astype(F32)).reshape(len(blocks), -1)


@pytest.mark.parametrize("name", TYPES)
def test_any_block_decodes_to_the_bits_of_the_gguf_package(name, instruction_set):
    blocks = random_blocks(name)
    scales = np.random.default_rng(0).uniform(1e-3, 3, (len(blocks), 1)).astype(F32)
    with np.errstate(all="ignore"):
        expected = expected_values(blocks, name)
        for dtype in FLOATS:
            assert_same_bits(ggml.dequantize(blocks, name, dtype), expected.astype(dtype))
        scaled = (expected * scales).astype(BF16)
    assert_same_bits(ggml.dequantize(blocks, name, BF16, scales), scaled)


def test_no_rows_give_no_values():
    assert ggml.dequantize(np.empty((0, 68), np.uint8), "Q8_0", F32).shape == (0, 64)


@pytest.mark.parametrize(
    ("blocks", "name", "scales", "error", "argument"),
    [
        (np.zeros((2, 35), np.uint8), "Q8_0", None, ValueError, "blocks"),
        (np.zeros((2, 34), np.int8), "Q8_0", None, TypeError, "blocks"),
        (np.zeros((2, 34), np.uint8), "Q9_9", None, ValueError, "Q9_9"),
        (np.zeros((2, 34), np.uint8), "Q8_0", np.ones((1, 1), F32), ValueError, "row_scales"),
    ],
)
def test_wrong_arguments_are_named(blocks, name, scales, error, argument):
    with pytest.raises(error, match=argument):
        ggml.dequantize(blocks, name, F32, scales)
