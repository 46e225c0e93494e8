"""Turns a probe's predictions, samples or outputs into the figures for the gates."""

import math
from collections.abc import Callable, Sequence
from itertools import repeat, zip_longest
from typing import Any

import torch

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.report import Generation, Outputs, Sample
from weighbridge.quality.probes.trial import Measurement, Trial
from weighbridge.quality.scoring import Scores, mean_cosine
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.models import Model
from weighbridge.runner.texts import DEFAULT_PROMPTS, Tokens

_STEADY_TOKENS = 512
# A model that has learned nothing has a perplexity near the size of its vocabulary.
_NEAR_CHANCE = 0.1

Samples = tuple[list[Sample], list[Finding]]


def prompts_of(trial: Trial) -> Sequence[str]:
    if trial.validation.prompts is None:
        return DEFAULT_PROMPTS if trial.footprint.resident else ()
    return trial.validation.prompts


def take_samples(trial: Trial, answer: Callable[[Model, Sequence[str]], list[Tokens]]) -> Samples:
    """Continues the prompts. A failure only warns, as the figures stand without samples."""
    if trial.validation.prompts is None and not trial.footprint.resident:
        message = (
            "The model was streamed, and is read again for each new token, so it continued no "
            "prompts. Set `validation.prompts` to have it do so."
        )
        return [], [finding("info", FindingCode.NO_SAMPLES, message)]
    prompts = prompts_of(trial)
    try:
        expected, actual = trial.on_both(lambda model: answer(model, prompts))
    except CannotRun as obstacle:
        message = f"The model was scored, but continued no prompts, as {obstacle}."
        return [], [finding("warn", FindingCode.NO_SAMPLES, message)]
    rows = zip(prompts, expected or repeat(None), actual, strict=False)
    return [_sample(trial.tokenizer, *row) for row in rows], []


def _sample(tokenizer: Any, prompt: str, expected: Tokens | None, actual: Tokens) -> Sample:
    divergence = reference = None
    if expected is not None:
        reference = tokenizer.decode(expected, skip_special_tokens=True)
        if expected != actual:
            divergence = next(i for i, (a, b) in enumerate(zip_longest(expected, actual)) if a != b)
    text = tokenizer.decode(actual, skip_special_tokens=True)
    return Sample(prompt=prompt, reference=reference, candidate=text, first_divergence=divergence)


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
        message = "The model's predictions hold NaN or Inf."
        findings.append(finding("fail", FindingCode.DOES_NOT_RUN, message))
    elif (perplexity or 0) > _NEAR_CHANCE * vocabulary:
        whose = "model" if is_alone else "reference"
        so = "it may be broken" if is_alone else "agreeing with it proves little"
        message = (
            f"The {whose}'s perplexity, {perplexity:.0f}, is near chance for {vocabulary} tokens, "
            f"so {so}."
        )
        findings.append(finding("warn", FindingCode.NEAR_CHANCE, message))
    if generation.tokens < _STEADY_TOKENS:
        message = f"Only {generation.tokens} tokens were scored, so the figures are rough."
        findings.append(finding("info", FindingCode.FEW_TOKENS, message))
    return findings


class Cosines:
    """This gathers one cosine for each input. Of an input's several outputs, the worst counts."""

    def __init__(self) -> None:
        self.inputs = 0
        self._cosines: list[float] = []
        self._is_finite = True

    def add(self, theirs: Sequence[torch.Tensor] | None, ours: Sequence[torch.Tensor]) -> None:
        """Takes the outputs for one batch, each with the batch as its first axis."""
        self.inputs += len(ours[0])
        self._is_finite &= all(bool(output.isfinite().all()) for output in ours)
        if theirs is not None:
            by_output = [list(map(mean_cosine, *pair)) for pair in zip(theirs, ours, strict=True)]
            self._cosines += torch.tensor(by_output).amin(0).tolist()

    def measurement(self, kind: str, account: str) -> Measurement:
        if not self._cosines:
            message = "The model's outputs hold NaN or Inf."
            broken = [] if self._is_finite else [finding("fail", FindingCode.DOES_NOT_RUN, message)]
            outputs = Outputs(kind=kind, inputs=self.inputs)
            return Measurement(account, outputs=outputs, findings=broken)
        cosines = torch.tensor(self._cosines, dtype=torch.float64)
        mean, least = float(cosines.mean()), float(cosines.min())
        outputs = Outputs(kind=kind, inputs=self.inputs, cosine_mean=mean, cosine_min=least)
        return Measurement(account, {"min_cosine": least}, outputs=outputs)
