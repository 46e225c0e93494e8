"""Scores causal language models on a text, and on a picture too if they take one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch
import transformers

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.quality.probes.measurements import Samples, measurement_of, take_samples
from weighbridge.quality.probes.media import CAPTION, media_inputs
from weighbridge.quality.probes.trial import Measurement, Trial
from weighbridge.quality.scoring import Scores, layer_drift, mean_cosine
from weighbridge.runner.faults import CannotRun, UnknownClassError, lacks_library
from weighbridge.runner.forward import (
    Hidden,
    batches,
    continue_prompts,
    log_probabilities,
    progress_by_layer,
    run_body,
)
from weighbridge.runner.models import Model, arguments_of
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


def _score_and_sample(trial: Trial) -> tuple[Scores, Samples]:
    config, validation = trial.models[0].module.config, trial.validation
    context = context_length(config)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    if not vocabulary:
        raise UnknownClassError("it has no one vocabulary")
    windows = make_windows(
        trial.tokenizer, trial.texts, validation.tokens, context, "validation.text_uri"
    )
    work = batches(windows, trial.footprint.batch_tokens)

    def advance(part: float) -> None:
        """A step is one model's pass over a batch, or its continuing the prompts."""
        trial.advance(part / (len(trial.models) * (len(work) + 1)))

    def answer(model: Model, prompts: Sequence[str]) -> list[Tokens]:
        encoded = [trial.tokenizer.encode(prompt) or [0] for prompt in prompts]
        new_tokens = min(validation.max_new_tokens, context - max(map(len, encoded), default=0))
        if new_tokens < 1:
            raise RequestError(
                ErrorCode.INVALID_REQUEST,
                f"validation.prompts: a prompt fills the model's {context} positions; shorten it",
            )
        with progress_by_layer(model, new_tokens, advance):
            return continue_prompts(model, encoded, new_tokens)

    scores = Scores()
    chunk = max(16, trial.footprint.chunk_logits // vocabulary)
    for batch in work:
        _score_batch(trial, scores, batch, chunk, advance)
    return scores, take_samples(trial, answer)


def _score_batch(
    trial: Trial, scores: Scores, batch: list[Tokens], chunk: int, advance: Callable[[float], None]
) -> None:
    def run(model: Model) -> Hidden:
        with progress_by_layer(model, 1, advance):
            return run_body(model, [window[:-1] for window in batch])

    theirs, ours = trial.on_both(run)
    expected: Iterator[torch.Tensor | None] = repeat(None)
    if trial.reference and theirs:
        expected = log_probabilities(trial.reference, theirs, chunk)
        scores.drift = scores.drift or layer_drift(ours.layer_samples, theirs.layer_samples)
    actual = log_probabilities(trial.candidate, ours, chunk)
    for targets in torch.tensor([window[1:] for window in batch]).flatten().split(chunk):
        with trial.running(trial.models[0]):
            their_chunk = next(expected)
        with trial.running(trial.candidate):
            our_chunk = next(actual)
        scores.add(targets, our_chunk, their_chunk)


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
        scores.add(torch.tensor(caption[1:]), ours[1], theirs[1] if theirs else None)
        account = f"{on_text}, and on a picture with its caption."
        measured = measurement_of(trial, scores, samples, account)
        # The text would drown a broken tower in the mean KL, so the tower has a gate of its own.
        of_tower = {"min_cosine": mean_cosine(theirs[0], ours[0])} if theirs else {}
        return replace(measured, figures={**measured.figures, **of_tower}, is_cosine_of_tower=True)


def _run_on_picture(
    model: Model, start: Tokens, caption: Tokens
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns what the tower makes of the picture, and the log-probabilities of its caption."""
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
    return features, logits.log_softmax(-1)
