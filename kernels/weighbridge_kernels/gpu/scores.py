"""Goes from two models' logits to the figures of each token, as the CPU's `scores` does."""

import torch
import triton.language as tl

from weighbridge_kernels.gpu.launch import Value, jit, launch, require

_COLS = tl.constexpr(2048)


def score_tokens(ours: torch.Tensor, theirs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    rows, cols = require("theirs", theirs, [torch.float32], require("ours", ours, [torch.float32]))
    (our_peaks, our_tops), (their_peaks, their_tops) = ours.max(1), theirs.max(1)
    sums = ours.new_empty((rows, 3), dtype=torch.float64)
    launch(_exponential_sums_kernel, rows, ours, theirs, our_peaks, their_peaks, sums, cols)
    our_sums, their_sums, gap_sums = sums.T
    index = targets.unsqueeze(1)
    figures = [
        our_sums.log() + our_peaks - ours.gather(1, index)[:, 0],
        their_sums.log() + their_peaks - theirs.gather(1, index)[:, 0],
        gap_sums / their_sums - (their_sums / our_sums).log(),
        (our_tops == their_tops).double(),
    ]
    return torch.stack(figures, 1)


@jit
def _exponential_sums_kernel(
    ours: Value, theirs: Value, our_peaks: Value, their_peaks: Value, sums: Value, cols: Value
) -> None:
    row, nothing = tl.program_id(0).to(tl.int64), -float("inf")
    our_peak, their_peak = tl.load(our_peaks + row), tl.load(their_peaks + row)
    our_sums = tl.zeros((_COLS,), tl.float32)
    their_sums, gap_sums = our_sums, our_sums
    left = tl.zeros((), tl.int64)
    while left < cols:
        col = left + tl.arange(0, _COLS)
        our_logits = tl.load(ours + row * cols + col, col < cols, nothing) - our_peak
        their_logits = tl.load(theirs + row * cols + col, col < cols, nothing) - their_peak
        weights = tl.exp(their_logits)
        our_sums += tl.exp(our_logits)
        their_sums += weights
        gap_sums += tl.where(their_logits == nothing, 0.0, weights * (their_logits - our_logits))
        left += _COLS
    tl.store(sums + 3 * row, tl.sum(our_sums.to(tl.float64)))
    tl.store(sums + 3 * row + 1, tl.sum(their_sums.to(tl.float64)))
    tl.store(sums + 3 * row + 2, tl.sum(gap_sums.to(tl.float64)))
