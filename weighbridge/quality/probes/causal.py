"""Scores causal language models on a text, and on a picture too if they take one."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
import transformers

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.quality.probes.measurements import (
    Samples,
    measurement_of,
    prompts_of,
    take_samples,
)
from weighbridge.quality.probes.media import CAPTION, media_inputs
from weighbridge.quality.probes.trial import Advance, Measurement, Trial
from weighbridge.quality.scoring import Scores, layer_drift, mean_cosine
from weighbridge.runner.blocks import States
from weighbridge.runner.faults import CannotRun, UnknownClassError, attempt, lacks_library
from weighbridge.runner.head import logits_of
from weighbridge.runner.models import Model, arguments_of
from weighbridge.runner.passes import Batch, input_batches, run_body
from weighbridge.runner.sampling import continue_prompts
from weighbridge.runner.texts import Tokens, context_length, make_windows

_MAX_CAPTION_TOKENS = 96


class CausalProbe:
    def suits(self, model_class: Any) -> bool:
        is_model = issubclass(model_class, transformers.PreTrainedModel)
        return (
            is_model and model_class.can_generate() and model_class.main_input_name == "input_ids"
        )

    def measure(self, trial: Trial) -> Measurement:
        scores, samples = _score_and_sample(trial)
        account = f"It was run on {scores.tokens} tokens of text."
        return measurement_of(trial, scores, samples, account)


class _Answers:
    """Has each model continue the prompts once. What fails early fails again when asked for."""

    def __init__(self, trial: Trial, context: int, step: float) -> None:
        self._trial, self._step = trial, step
        self._prompts = [trial.tokenizer.encode(prompt) or [0] for prompt in prompts_of(trial)]
        room = context - max(map(len, self._prompts), default=0)
        self._new_tokens = min(trial.validation.max_new_tokens, room)
        if room < 1:
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"validation.prompts: a prompt fills the model's {context} positions; shorten it",
            )
        self._by_loader: dict[int, list[Tokens]] = {}
        self._candidate_is_taken = threading.Lock()

    def of(self, model: Model, advance: Advance | None = None) -> list[Tokens]:
        key, report = id(model.loader), advance or self._trial.advance  # A twin shares its loader.
        if key not in self._by_loader:
            self._by_loader[key] = continue_prompts(
                model, self._prompts, self._new_tokens, lambda share: report(share * self._step)
            )
        return self._by_loader[key]

    def make_early(self, model: Model, advance: Advance) -> None:
        with suppress(CannotRun), attempt("it does not run"):
            self.of(model, advance)

    def make_candidates_early(self, idle: Model, advance: Advance) -> None:
        """The thread whose model is `idle` first does this. A cached reference's is at once."""
        make = (lambda: idle) if idle is self._trial.candidate else self._trial.twin_of_candidate
        if make and self._prompts and self._candidate_is_taken.acquire(blocking=False):
            self.make_early(make(), advance)


def _score_and_sample(trial: Trial) -> tuple[Scores, Samples]:
    config, validation = trial.models[0].module.config, trial.validation
    context = context_length(config)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    if not vocabulary:
        raise UnknownClassError("it has no one vocabulary")
    windows = make_windows(
        trial.tokenizer, trial.texts, validation.tokens, context, "validation.text_uri"
    )
    work = input_batches(windows, trial.footprint)

    # A step is one model's pass over a batch, or its continuing the prompts.
    step = 1 / (len(trial.models) * (len(work) + 1))
    answers = _Answers(trial, context, step)

    def run(batch: Batch, model: Model, advance: Advance) -> States:
        # Answering is mostly Python, so it is done while the other thread multiplies.
        answers_now = trial.runs_side_by_side and batch is work[0]
        if answers_now and model is trial.reference:
            answers.make_early(model, advance)
        states = run_body(model, batch, lambda share: advance(share * step))
        if answers_now:
            answers.make_candidates_early(model, advance)
        return states

    scores = Scores()
    chunk = max(16, trial.footprint.chunk_logits // vocabulary)
    scores.windows = [len(window) - 1 for window in windows]
    predicted = torch.tensor([token for window in windows for token in window[1:]])
    sizes = [len(batch) * len(batch[0]) for batch in work]
    for batch, targets in zip(work, predicted.split(sizes), strict=True):
        theirs, ours = trial.side_by_side(partial(run, batch))
        _score_batch(trial, scores, batch, targets, chunk, theirs, ours)
    return scores, take_samples(trial, lambda model, _: answers.of(model))


def _score_batch(
    trial: Trial,
    scores: Scores,
    batch: Batch,
    targets: torch.Tensor,
    chunk: int,
    theirs: States | None,
    ours: States,
) -> None:
    expected: Iterator[torch.Tensor | None] = repeat(None)
    if trial.reference and theirs:
        expected = logits_of(trial.reference, batch, theirs.values, chunk)
        scores.drift = scores.drift or layer_drift(ours.layer_samples, theirs.layer_samples)
    actual = logits_of(trial.candidate, batch, ours.values, chunk)
    for chunk_targets in targets.split(chunk):
        with trial.running(trial.models[0]):
            their_chunk = next(expected)
        with trial.running(trial.candidate):
            scores.add(chunk_targets, next(actual), their_chunk)
        trial.advance(0)


class VisionLanguageProbe(CausalProbe):
    def suits(self, model_class: Any) -> bool:
        return super().suits(model_class) and "pixel_values" in arguments_of(model_class.forward)

    def measure(self, trial: Trial) -> Measurement:
        scores, samples = _score_and_sample(trial)
        on_text = f"It was run on {scores.tokens} tokens of text"
        caption = trial.tokenizer.encode(CAPTION, add_special_tokens=False)[:_MAX_CAPTION_TOKENS]
        start = trial.tokenizer.encode("Picture:")[:2]
        try:
            theirs, ours = trial.on_both(lambda model: _run_on_picture(model, start, caption))
        except CannotRun as obstacle:
            reason = f"No picture went through the tower, as {obstacle}."
            measured = measurement_of(trial, scores, samples, f"{on_text}. {reason}")
            is_our_limit = isinstance(obstacle, UnknownClassError) or lacks_library(obstacle)
            not_run = finding("info" if is_our_limit else "warn", FindingCode.TOWER_NOT_RUN, reason)
            return replace(measured, findings=[*measured.findings, not_run])
        scores.windows.append(len(caption) - 1)
        scores.add(torch.tensor(caption[1:]), ours[1], theirs[1] if theirs else None)
        account = f"{on_text}, and on a picture with its caption."
        measured = measurement_of(trial, scores, samples, account)
        # The text would drown a broken tower in the mean KL, so the tower has a gate of its own.
        of_tower = {"min_cosine": mean_cosine(theirs[0], ours[0])} if theirs else {}
        return replace(measured, figures={**measured.figures, **of_tower}, is_cosine_of_tower=True)


def _run_on_picture(
    model: Model, start: Tokens, caption: Tokens
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns what the tower makes of the picture, and the logits of its caption."""
    module = model.module
    holder = module if hasattr(module, "get_image_features") else module.base_model
    mark = getattr(module.config, "image_token_id", None)
    if not hasattr(holder, "get_image_features") or mark is None:
        raise UnknownClassError(f"{type(module).__name__} does not put pictures among its tokens")
    pixels = media_inputs(model, "pixel_values", seed=0)
    taken = arguments_of(holder.get_image_features)
    output = holder.get_image_features(**{n: v for n, v in pixels.items() if n in taken})
    parts = getattr(output, "pooler_output", output)
    features = torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
    ids = torch.tensor([[*start, *[mark] * len(features), *caption]], device=features.device)
    names = filter(model.takes, ("mm_token_type_ids", "token_type_ids"))
    kinds = {name: (ids == mark).long() for name in names}
    options = model.cache_options(keeps_states=False) | kinds | pixels
    logits = module(input_ids=ids, **options).logits[0, -len(caption) : -1]
    return features, logits
