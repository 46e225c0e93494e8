"""Goes from two models' logits to the figures of each token, with no array in between."""

import numpy as np

from weighbridge_kernels import _native
from weighbridge_kernels.dtypes import Array


def score_tokens(ours: Array, theirs: Array, targets: Array, threads: int = 1) -> Array:
    """Returns float64 [tokens, 4]: our loss, theirs, KL(theirs || ours), and 1 if top-1 agrees.

    Logits are float32 [tokens, vocabulary], and `targets` int64. A NaN spoils its row's figures.
    """
    scores = np.empty((len(targets), 4), np.float64)
    _native.scores_score_tokens(ours, theirs, targets, threads, scores)
    return scores
