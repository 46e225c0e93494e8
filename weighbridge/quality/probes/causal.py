"""Causal language models are scored on a text, and continue some prompts."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
import transformers

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.quality.probes.predictions import Samples, measurement_of, take_samples
from weighbridge.quality.probes.trial import Measurement, Trial
from weighbridge.quality.scoring import Scores, layer_drift
from weighbridge.runner.faults import UnknownClassError
from weighbridge.runner.forward import Hidden, Tokens, batches, log_probabilities, run_body
from weighbridge.runner.models import Model
from weighbridge.runner.progress import layer_by_layer
from weighbridge.runner.sampling import continue_prompts
from weighbridge.runner.windows import context_length, make_windows


class CausalProbe:
    def suits(self, model_class: Any) -> bool:
        is_model = issubclass(model_class, transformers.PreTrainedModel)
        return (
            is_model and model_class.can_generate() and model_class.main_input_name == "input_ids"
        )

    def measure(self, trial: Trial) -> Measurement:
        scores, samples = score_and_sample(trial)
        return measurement_of(
            trial, scores, samples, f"It was run on {scores.tokens} tokens of text."
        )


def score_and_sample(trial: Trial) -> tuple[Scores, Samples]:
    config, validation = trial.models[0].module.config, trial.validation
    context, vocabulary = (
        context_length(config),
        getattr(config.get_text_config(), "vocab_size", None),
    )
    if not vocabulary:
        raise UnknownClassError("it has no one vocabulary")
    windows = make_windows(
        trial.tokenizer, trial.documents, validation.tokens, context, "validation.text_uri"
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
        with layer_by_layer(model, new_tokens, advance):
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
        with layer_by_layer(model, 1, advance):
            return run_body(model, [window[:-1] for window in batch])

    theirs, ours = trial.on_both(run)
    expected: Iterator[torch.Tensor | None] = repeat(None)
    if trial.reference and theirs:
        expected = log_probabilities(trial.reference, theirs, chunk)
        scores.drift = scores.drift or layer_drift(ours.probes, theirs.probes)
    actual = log_probabilities(trial.candidate, ours, chunk)
    for targets in torch.tensor([window[1:] for window in batch]).flatten().split(chunk):
        with trial.running(trial.models[0]):
            their_chunk = next(expected)
        with trial.running(trial.candidate):
            our_chunk = next(actual)
        scores.add(targets, our_chunk, their_chunk)
