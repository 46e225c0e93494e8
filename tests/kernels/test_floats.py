import itertools

import numpy as np
import pytest

from tests.kernels.arrays import assert_same_bits, hard_inputs, ragged_cases
from weighbridge_kernels import floats
from weighbridge_kernels.dtypes import BF16, F32, FLOATS
from weighbridge_kernels.reference import floats as reference

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_cast_equals_the_reference_on_every_value_and_tie(source, target):
    values = hard_inputs(source)
    assert_same_bits(floats.cast(values, target), reference.cast(values, target))


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 0, 3), (3, 5, 7)])
def test_cast_keeps_any_shape(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(F32)
    assert_same_bits(floats.cast(values, BF16), values.astype(BF16))


def test_cast_to_the_same_dtype_does_not_copy():
    values = np.ones(3, BF16)
    assert floats.cast(values, BF16) is values


def test_amax_equals_the_reference_on_ragged_shapes():
    for values, block in ragged_cases():
        assert_same_bits(floats.amax(values, block), reference.amax(values, block))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_amax_of_one_element_is_its_magnitude(dtype):
    values = hard_inputs(dtype)
    assert_same_bits(floats.amax(values, (1, 1)), np.abs(reference.cast(values, F32)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf, -np.inf])
def test_amax_shows_a_non_finite_value_wherever_it_is(dtype, poison):
    for position in np.ndindex(2, 71):
        values = np.ones((4, 71), dtype)
        values[position] = poison
        np.testing.assert_array_equal(floats.amax(values, (2, 2**62)), [[abs(poison)], [1]])
