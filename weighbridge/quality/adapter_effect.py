"""Compares the base model with the merged one, to show how much of a fine-tune has survived."""

from collections.abc import Sequence

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.report import Generation
from weighbridge.contract.request import JobRequest
from weighbridge.quality.model_run import Shelves, run_briefly
from weighbridge.quality.probes.trial import Measurement
from weighbridge.runner.texts import Text


def score_without_adapter(
    merged: Checkpoint,
    base: Checkpoint,
    texts: Sequence[Text],
    request: JobRequest,
    shelves: Shelves,
    of_result: Measurement,
) -> tuple[Generation | None, list[Finding]]:
    """Returns the base model's figures, and a finding that sets the result's beside them."""
    of_base = run_briefly(merged, base, texts, request, shelves).measurement
    if of_base is None:
        return None, []
    name = "KL" if "max_kl_mean" in of_result.figures else "1 - cosine"
    ours, theirs = (
        each.figures["max_kl_mean"] if name == "KL" else 1 - each.figures.get("min_cosine", 1)
        for each in (of_result, of_base)
    )
    message = (
        f"From the merged model, the result is {ours:.3g} away in {name}, and the base model "
        f"{theirs:.3g}."
    )
    is_lost = ours >= theirs and ours > 0
    if is_lost and request.validation.text_uri:
        message += " Rounding moves it more than the fine-tune did; use a finer format."
    elif ours > theirs / 2 and not request.validation.text_uri:
        message += " The fine-tune shows little on our text; set `validation.text_uri` to its task."
    warns = is_lost and request.validation.text_uri
    note = finding("warn" if warns else "info", FindingCode.ADAPTER_EFFECT, message)
    return of_base.generation, [note]
