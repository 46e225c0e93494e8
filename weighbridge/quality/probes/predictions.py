"""What all probes of models that predict tokens share: samples, and the figures for the gates."""

import math
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.report import Generation, Sample
from weighbridge.quality.probes.trial import Measurement, Trial
from weighbridge.quality.scoring import Scores
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.forward import Tokens
from weighbridge.runner.models import Model
from weighbridge.runner.texts import DEFAULT_PROMPTS

_STEADY_TOKENS = 512
# A model that has learned nothing has a perplexity near the size of its vocabulary.
_NEAR_CHANCE = 0.1

Samples = tuple[list[Sample], list[Finding]]


def take_samples(trial: Trial, answer: Callable[[Model, Sequence[str]], list[Tokens]]) -> Samples:
    """The figures stand, and are held to their gates, even where no prompt can be continued."""
    prompts = trial.validation.prompts
    if prompts is None and not trial.footprint.resident:
        message = (
            "The model was streamed, and is read again for each new token, so it continued no "
            "prompts. Set `validation.prompts` to have it do so."
        )
        return [], [finding("info", FindingCode.NO_SAMPLES, message)]
    prompts = DEFAULT_PROMPTS if prompts is None else prompts
    try:
        expected, actual = trial.on_both(lambda model: answer(model, prompts))
    except CannotRun as obstacle:
        message = f"The model was scored, but continued no prompts, as {obstacle}."
        return [], [finding("warn", FindingCode.NO_SAMPLES, message)]
    rows = zip(prompts, expected or repeat(None), actual, strict=False)
    return [_sample(trial.tokenizer, *row) for row in rows], []


def _sample(tokenizer: Any, prompt: str, expected: Tokens | None, actual: Tokens) -> Sample:
    same = None
    if expected is not None and expected != actual:
        pairs = enumerate(zip(expected, actual, strict=False))
        same = next((i for i, (a, b) in pairs if a != b), min(len(expected), len(actual)))
    return Sample(
        prompt=prompt,
        reference=None
        if expected is None
        else tokenizer.decode(expected, skip_special_tokens=True),
        candidate=tokenizer.decode(actual, skip_special_tokens=True),
        first_divergence=same,
    )


def measurement_of(trial: Trial, scores: Scores, samples: Samples, account: str) -> Measurement:
    streamed = not trial.footprint.resident
    generation = Generation(samples=samples[0], streamed=streamed, **scores.figures())
    figures = {
        "max_kl_mean": generation.kl_mean,
        "max_perplexity_ratio": generation.perplexity_ratio,
        "min_top1_agreement": generation.top1_agreement,
    }
    return Measurement(
        account=account,
        figures={gate: value for gate, value in figures.items() if value is not None},
        generation=generation,
        findings=[*_caveats(generation, scores.vocabulary), *samples[1]],
    )


def _caveats(generation: Generation, vocabulary: int) -> list[Finding]:
    findings = []
    is_alone = generation.reference_perplexity is None
    perplexity = generation.candidate_perplexity if is_alone else generation.reference_perplexity
    if is_alone and not math.isfinite(perplexity or math.nan):
        findings.append(
            finding("fail", FindingCode.DOES_NOT_RUN, "The model's predictions hold NaN or Inf.")
        )
    elif (perplexity or 0) > _NEAR_CHANCE * vocabulary:
        whose, so = (
            ("model", "it may be broken")
            if is_alone
            else ("reference", "agreeing with it proves little")
        )
        message = (
            f"The {whose}'s perplexity, {perplexity:.0f}, is near chance for {vocabulary} tokens, "
            f"so {so}."
        )
        findings.append(finding("warn", FindingCode.NEAR_CHANCE, message))
    if generation.tokens < _STEADY_TOKENS:
        message = f"Only {generation.tokens} tokens were scored, so the figures are rough."
        findings.append(finding("info", FindingCode.FEW_TOKENS, message))
    return findings
