from tests.kernels.logits import assert_scores, logit_cases
from weighbridge_kernels.gpu.scores import score_tokens


def test_the_figures_are_those_of_float64(device):
    for case in logit_cases():
        assert_scores(score_tokens(*(part.to(device) for part in case)).cpu(), *case)
