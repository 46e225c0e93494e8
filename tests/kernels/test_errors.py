import itertools

import numpy as np
import pytest

from tests.kernels.arrays import assert_same_sums, ragged_cases
from weighbridge_kernels import errors
from weighbridge_kernels.dtypes import BF16, F32, FLOATS
from weighbridge_kernels.reference import errors as reference

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sums_equal_the_reference_on_ragged_shapes(dtype):
    random = np.random.default_rng(0)
    for values, _ in ragged_cases():
        noisy = (values.astype(F32) * random.normal(1, 0.05, values.shape)).astype(dtype)
        assert_same_sums(errors.row_errors(values, noisy), reference.row_errors(values, noisy))


def test_sums_are_right_at_every_pair_of_magnitudes():
    magnitudes = [0, 1e-43, 1e-30, 1e-21, 1e-13, 1, 1e16, 1e19, 1e30, 2e38]
    pairs = np.array(list(itertools.product(magnitudes, repeat=2)))
    random = np.random.default_rng(0)
    left, right = (
        (random.uniform(0.5, 1.5, (len(pairs), 99)) * pairs[:, [side]]).astype(F32)
        for side in (0, 1)
    )
    np.testing.assert_allclose(
        errors.row_errors(left, right), reference.row_errors(left, right), rtol=5e-6
    )


def test_rounding_does_not_build_up_along_a_row():
    left, right = np.full((1, 2**20), 0.1, F32), np.full((1, 2**20), 0.13, F32)
    assert_same_sums(errors.row_errors(left, right), reference.row_errors(left, right))


@pytest.mark.parametrize("magnitude", [0, 1e-40, 1e-30, 1, 1e30])
def test_error_is_zero_only_for_equal_rows(magnitude):
    values = np.ones((37, 37), BF16)
    np.fill_diagonal(values, magnitude)
    widened = values.astype(F32)
    assert not errors.row_errors(values, widened)[:, 1].any()
    np.fill_diagonal(widened, np.nextafter(widened[0, 0], np.float32(np.inf)))
    assert (errors.row_errors(values, widened)[:, 1] > 0).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_value_spoils_only_its_own_row(poison):
    clean = np.ones((3, 21), F32)
    spoiled = clean.copy()
    spoiled[1, 20] = poison
    np.testing.assert_array_equal(errors.row_errors(clean, spoiled)[:, 1], [0, poison, 0])
    np.testing.assert_array_equal(errors.row_errors(spoiled, clean)[:, 1], [0, poison, 0])
