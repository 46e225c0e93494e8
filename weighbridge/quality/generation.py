"""Scores a model against its reference on a text, and lets both continue some prompts."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch

from weighbridge.checkpoint import Checkpoint
from weighbridge.errors import RequestError
from weighbridge.formats.side_files import has_tokenizer
from weighbridge.quality.scoring import Scores, layer_drift
from weighbridge.quality.texts import DEFAULT_PROMPTS, Document
from weighbridge.report import Finding, Generation, Sample
from weighbridge.request import JobRequest, Validation
from weighbridge.runner.devices import choose_device
from weighbridge.runner.forward import Tokens, batches, log_probabilities, run_body
from weighbridge.runner.memory import Footprint, run_within_memory
from weighbridge.runner.models import (
    CannotRun,
    Model,
    attempt,
    load_config,
    load_model,
    load_tokenizer,
    quiet_transformers,
)
from weighbridge.runner.progress import layer_by_layer
from weighbridge.runner.sampling import continue_prompts
from weighbridge.runner.windows import context_length, make_windows

_STEADY_TOKENS = 512
# A model that has learned nothing has a perplexity near the size of its vocabulary.
_NEAR_CHANCE = 0.1


class _CandidateFails(Exception):
    pass


@contextmanager
def _as_candidate(is_alone: bool) -> Iterator[None]:
    """What fails where the reference ran is the candidate's fault. Alone, it may be ours."""
    try:
        with attempt("it does not run"):
            yield
    except CannotRun as obstacle:
        if is_alone:
            raise
        raise _CandidateFails(str(obstacle)) from obstacle


@dataclass(frozen=True)
class _Trial:
    reference: Model | None
    candidate: Model
    vocabulary: int
    footprint: Footprint
    advance: Callable[[float], None]
    """By a share of one step: a model's pass over a batch, or its continuing the prompts."""

    def score(self, windows: list[Tokens]) -> dict[str, Any]:
        scores, drift = Scores(), None
        chunk = max(16, self.footprint.chunk_logits // self.vocabulary)
        for batch in batches(windows, self.footprint.batch_tokens):
            inputs = [window[:-1] for window in batch]
            expected: Iterator[torch.Tensor | None] = repeat(None)
            if self.reference:
                with attempt("it does not run"), layer_by_layer(self.reference, 1, self.advance):
                    theirs = run_body(self.reference, inputs)
                expected = log_probabilities(self.reference, theirs, chunk)
            with _as_candidate(not self.reference), layer_by_layer(self.candidate, 1, self.advance):
                ours = run_body(self.candidate, inputs)
            actual = log_probabilities(self.candidate, ours, chunk)
            for targets in torch.tensor([window[1:] for window in batch]).flatten().split(chunk):
                with attempt("it does not run"):
                    their_chunk = next(expected)
                with _as_candidate(not self.reference):
                    scores.add(targets, next(actual), their_chunk)
            if drift is None:
                drift = layer_drift(ours.probes, theirs.probes) if self.reference else []
        return scores.figures() | {"drift": drift}

    def sample(
        self, tokenizer: Any, prompts: Sequence[str], context: int, new_tokens: int
    ) -> list[Sample]:
        encoded = [tokenizer.encode(prompt) or [0] for prompt in prompts]
        new_tokens = min(new_tokens, context - max(map(len, encoded), default=0))
        if new_tokens < 1:
            raise RequestError(
                "invalid_request",
                f"validation.prompts: a prompt fills the model's {context} positions; shorten it",
            )
        expected: Sequence[Tokens | None] = [None] * len(prompts)
        if self.reference:
            with attempt("it does not generate"):
                expected = self._continue(self.reference, encoded, new_tokens)
        with _as_candidate(not self.reference):
            actual = self._continue(self.candidate, encoded, new_tokens)
        return [_sample(tokenizer, *one) for one in zip(prompts, expected, actual, strict=True)]

    def _continue(self, model: Model, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        with layer_by_layer(model, new_tokens, self.advance):
            return continue_prompts(model, prompts, new_tokens)


@torch.no_grad()
def compare_generation(
    reference: Checkpoint | None,
    candidate: Checkpoint,
    documents: Sequence[Document],
    request: JobRequest,
    on_progress: Callable[[float], None],
) -> tuple[Generation | None, list[Finding]]:
    """Raises `CannotRun` if the reference cannot, or a candidate that has none."""
    device = choose_device(request.device)
    checkpoints = [candidate] if reference is None else [reference, candidate]
    work = partial(_compare, checkpoints, documents, request.validation, device)
    return run_within_memory(work, checkpoints, device, on_progress, may_keep_weights=True)


def _compare(
    checkpoints: Sequence[Checkpoint],
    documents: Sequence[Document],
    validation: Validation,
    device: torch.device,
    footprint: Footprint,
    on_progress: Callable[[float], None],
) -> tuple[Generation | None, list[Finding]]:
    reference, candidate = checkpoints[0] if len(checkpoints) > 1 else None, checkpoints[-1]
    placing = device, footprint.resident, footprint.prefetch_bytes
    with quiet_transformers():
        config = load_config(checkpoints[0])
        context, vocabulary = context_length(config), config.get_text_config().vocab_size
        try:
            tokenizer = load_tokenizer(*reversed(checkpoints))
        except CannotRun as obstacle:
            if reference is None or not has_tokenizer(reference.side_files):
                raise
            load_tokenizer(reference)
            return None, [_does_not_run(obstacle)]
        windows = make_windows(
            tokenizer, documents, validation.tokens, context, "validation.text_uri"
        )
        steps = len(checkpoints) * (len(batches(windows, footprint.batch_tokens)) + 1)
        theirs = load_model(reference, *placing) if reference else None
        try:
            with _as_candidate(reference is None):
                ours = load_model(candidate, *placing)
            for model in (ours, theirs):
                if model and any(finding.severity == "fail" for finding in model.findings):
                    return None, model.findings
            trial = _Trial(
                theirs, ours, vocabulary, footprint, lambda part: on_progress(part / steps)
            )
            figures = trial.score(windows)
            samples, notes = _samples(trial, tokenizer, context, validation)
        except _CandidateFails as obstacle:
            return None, [_does_not_run(obstacle)]
    generation = Generation(samples=samples, streamed=not footprint.resident, **figures)
    doubts = _doubts(generation, vocabulary)
    return generation, [*ours.findings, *ours.unrounded_inputs(), *doubts, *notes]


def _does_not_run(obstacle: Exception) -> Finding:
    message = f"The reference runs, but the candidate fails, as {obstacle}."
    return Finding(severity="fail", code="does_not_run", message=message)


def _samples(
    trial: _Trial, tokenizer: Any, context: int, validation: Validation
) -> tuple[list[Sample], list[Finding]]:
    """The figures stand, and are held to their gates, even where no prompt can be continued."""
    prompts = validation.prompts
    if prompts is None and not trial.candidate.loader.resident:
        message = (
            "The model was streamed, and is read again for each new token, so it continued no "
            "prompts. Set `validation.prompts` to have it do so."
        )
        return [], [Finding(severity="info", code="no_samples", message=message)]
    try:
        prompts = DEFAULT_PROMPTS if prompts is None else prompts
        return trial.sample(tokenizer, prompts, context, validation.max_new_tokens), []
    except CannotRun as obstacle:
        message = f"The model was scored, but continued no prompts, as {obstacle}."
        return [], [Finding(severity="warn", code="no_samples", message=message)]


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


def _doubts(generation: Generation, vocabulary: int) -> list[Finding]:
    findings = []
    is_alone = generation.reference_perplexity is None
    perplexity = generation.candidate_perplexity if is_alone else generation.reference_perplexity
    if is_alone and not math.isfinite(perplexity or math.nan):
        message = "The model's predictions hold NaN or Inf."
        findings.append(Finding(severity="fail", code="does_not_run", message=message))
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
        findings.append(Finding(severity="warn", code="near_chance", message=message))
    if generation.tokens < _STEADY_TOKENS:
        message = f"Only {generation.tokens} tokens were scored, so the figures are rough."
        findings.append(Finding(severity="info", code="few_tokens", message=message))
    return findings
