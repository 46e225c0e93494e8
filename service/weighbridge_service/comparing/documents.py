"""A comparison as it is served, printed with `--json`, and saved."""

from typing import Any, Literal

from weighbridge.contract.document import Document
from weighbridge.contract.report import LayerDrift, Sample, Verdict
from weighbridge.contract.runtimes import RuntimeStatus

MAX_RESULTS = 50


class LayerNoise(Document):
    layer: int
    """The first number in the tensors' names."""

    sqnr_db: float
    """The lowest SQNR among the layer's tensors."""


class Ties(Document):
    """Two figures tie if they differ by no more than the sum of their standard errors."""

    kl_mean: list[int]
    """The `number` of each result whose KL ties with this one's."""

    top1_agreement: list[int]
    """The same for top-1 agreement."""

    perplexity: list[int]
    """The same for perplexity."""


class ComparedResult(Document):
    number: int
    """The result's place in the comparison, from 1."""

    name: str
    """The folder, the file or the job's id, as it was given."""

    title: str
    """Its format, and its model where the models differ, for people."""

    output_bytes: int
    """The size of its weights. For a job that only validated, it is that of the checkpoint."""

    bits_per_weight: float | None
    """The size over the number of weights that were checked. Null if none was."""

    verdict: Verdict | None
    """Null at level `none`."""

    level: str
    """The level of validation that ran."""

    checks_not_run: list[str]
    """The checks of which the verdict says nothing."""

    kl_mean: float | None = None
    """Mean KL divergence from the reference, in nats per token. Null where it was not measured."""

    kl_standard_error: float | None = None
    """The standard error of `kl_mean`."""

    top1_agreement: float | None = None
    """The share of tokens for which it and the reference predict the same."""

    top1_standard_error: float | None = None
    """The standard error of `top1_agreement`."""

    perplexity: float | None = None
    """Its perplexity on the text."""

    perplexity_standard_error: float | None = None
    """The standard error of `perplexity`, given the reference's."""

    cosine_mean: float | None = None
    """For a model that predicts no tokens, the cosine between its outputs and the reference's."""

    runtimes: dict[str, RuntimeStatus]
    """Each runtime's status. Empty for a report of the first release."""

    options: dict[str, Any] | None
    """Its values of the options in which the requests differ. Null if its request is not known."""

    standing: Literal["best", "beaten", "failed", "unmeasured", "not_comparable"] = "unmeasured"
    """`best` means that no result of its size or less is closer to the reference."""

    reason: str = ""
    """The standing in a sentence."""

    beaten_by: list[int] = []  # noqa: RUF012 - pydantic copies defaults
    """The `number` of each result that is no larger, and closer by more than their errors."""

    ties: Ties = Ties(kl_mean=[], top1_agreement=[], perplexity=[])
    """The comparable results whose figures are within their errors of this one's."""

    request_to_compare: dict[str, Any] | None = None
    """A job that would measure a result that is `not_comparable` or `unmeasured`, to rank it."""

    drift: list[LayerDrift] = []  # noqa: RUF012
    """The error of each layer's output."""

    noise: list[LayerNoise] = []  # noqa: RUF012
    """The error of each layer's weights."""

    samples: list[Sample] = []  # noqa: RUF012
    """Its continuations of the prompts."""


class Comparison(Document):
    results: list[ComparedResult]
    """The results, in the order in which they were given."""

    summary: list[str]
    """The choice in a few sentences, from the smallest of the best results to the closest."""
