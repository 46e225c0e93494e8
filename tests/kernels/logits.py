"""Pairs of logits, and their figures as torch gives them in float64."""

import torch


def logit_cases():
    """Yields our logits, theirs and the targets."""
    generator = torch.Generator().manual_seed(0)
    for vocabulary in (1, 5, 16, 531, 5000):
        theirs = 6 * torch.randn((8, vocabulary), generator=generator) + 30
        ours = (
            theirs
            + torch.randn(theirs.shape, generator=generator) * torch.logspace(-3, 1, 8)[:, None]
        )
        yield ours, theirs, torch.randint(vocabulary, (8,), generator=generator)
    ours, theirs = ours.clone(), theirs.clone()
    ours[0], theirs[0], ours[0, :40] = 1, 1, 0  # The first of equal logits is the top one.
    ours[1], theirs[1] = 1, 1
    ours[2, 7] = theirs[2, 7] = theirs[3, 9] = -torch.inf
    ours[4, 7] = theirs[4, 7] = torch.finfo(torch.float32).min
    ours[5, theirs[5].argmax()] = -torch.inf
    yield ours, theirs, torch.zeros(8, dtype=torch.long)


def assert_scores(found, ours, theirs, targets):
    our_logs, their_logs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
    terms = torch.where(their_logs == -torch.inf, 0, their_logs.exp() * (their_logs - our_logs))
    losses = [-logs.gather(1, targets[:, None])[:, 0] for logs in (our_logs, their_logs)]
    expected = [*losses, terms.sum(-1), (ours.argmax(-1) == theirs.argmax(-1)).double()]
    torch.testing.assert_close(found, torch.stack(expected, 1), rtol=1e-5, atol=1e-6)
