import numpy as np
import pytest
import torch

from tests.kernels.logits import assert_scores, logit_cases
from weighbridge_kernels.scores import score_tokens


def test_the_figures_are_those_of_float64(instruction_set):
    for case in logit_cases():
        found = score_tokens(*(part.numpy() for part in case), threads=3)
        assert_scores(torch.from_numpy(found), *case)


def test_equal_logits_diverge_by_exactly_nothing(instruction_set):
    for _, theirs, targets in logit_cases():
        found = score_tokens(theirs.numpy(), theirs.numpy(), targets.numpy())
        assert (found[:, 2:] == [0, 1]).all()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_broken_logit_spoils_its_row(instruction_set, fault, side):
    logits = np.zeros((2, 37, 37), np.float32)
    np.fill_diagonal(logits[side], fault)
    found = score_tokens(*logits, np.zeros(37, np.int64))
    assert np.isnan(found[:, [side, 2]]).all()


@pytest.mark.parametrize("target", [-1, 4])
def test_a_target_needs_a_logit(target):
    logits = np.zeros((1, 4), np.float32)
    with pytest.raises(ValueError, match="targets"):
        score_tokens(logits, logits, np.array([target]))
