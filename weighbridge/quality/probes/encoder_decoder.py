"""Gives encoder-decoder models a text, a sound or a picture, and scores them on a text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from weighbridge.quality.probes.measurements import measurement_of, take_samples
from weighbridge.quality.probes.media import MEDIA_ARGUMENTS, media_inputs
from weighbridge.quality.probes.trial import Measurement, Trial
from weighbridge.quality.scoring import Scores, mean_cosine
from weighbridge.quality.vocabulary import GENERATION_NAME, read_side_file
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.models import Model, arguments_of
from weighbridge.runner.texts import Tokens, context_length, frame_of, passages

_PASSAGE_TOKENS = 64
_PASSAGES_PER_BATCH = 8
_MEDIA = {"pixel_values": "pictures", "input_features": "sounds", "input_values": "sounds"}


class EncoderDecoderProbe:
    def suits(self, model_class: Any) -> bool:
        return (
            issubclass(model_class, transformers.PreTrainedModel)
            and model_class.can_generate()
            and "decoder_input_ids" in arguments_of(model_class.forward)
            and model_class.main_input_name in ("input_ids", *MEDIA_ARGUMENTS)
        )

    def measure(self, trial: Trial) -> Measurement:
        """Scores the passages. A text model writes each after reading the one before it."""
        module, scores, cosines = trial.models[0].module, Scores(), []
        length = min(_PASSAGE_TOKENS, context_length(module.config) // 2)
        texts = passages(trial.tokenizer, trial.texts, trial.validation.tokens, length)
        starts = range(0, len(texts), _PASSAGES_PER_BATCH)
        for start in starts:
            written = texts[start : start + _PASSAGES_PER_BATCH]
            read = [texts[start + place - 1] for place in range(len(written))]
            theirs, ours = trial.on_both(partial(_run, trial, read, written, start))
            scores.windows += map(len, written)
            scores.add(torch.tensor(written).flatten(), ours[1], theirs[1] if theirs else None)
            cosines += list(map(mean_cosine, theirs[0], ours[0])) if theirs else []
            trial.advance(1 / len(starts))
        is_text = module.main_input_name == "input_ids"
        samples = take_samples(trial, partial(_answer, trial)) if is_text else ([], [])
        medium = _MEDIA.get(module.main_input_name)
        given = f"{len(texts)} passages" if is_text else f"{len(starts)} seeded {medium}"
        scored = f"{scores.tokens} tokens of text"
        account = f"Its encoder was run on {given}, and its decoder on {scored}."
        measured = measurement_of(trial, scores, samples, account)
        # A decoder hardly attends to an input that has nothing to do with its text.
        of_encoder = {"min_cosine": float(torch.tensor(cosines).min())} if cosines else {}
        return replace(measured, figures={**measured.figures, **of_encoder})


def _run(
    trial: Trial, read: list[Tokens], written: list[Tokens], seed: int, model: Model
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the encoder's states, and the logits of each token that is written."""
    module, device = model.module, model.loader.device
    before, after = frame_of(trial.tokenizer)
    prefix = [_start_token(model)]
    if module.main_input_name == "input_ids":
        framed = [before + text + after for text in read]
        inputs = {"input_ids": torch.tensor(framed, device=device)}
    else:
        inputs = media_inputs(model, module.main_input_name, seed)
        inputs.pop("attention_mask", None)
    prefix += [token for token in before if token != prefix[0]]
    ids = torch.tensor([prefix + text[:-1] for text in written], device=device)
    encoded = module.get_encoder()(**inputs, return_dict=True)
    states = encoded.last_hidden_state
    encoded.last_hidden_state = states.expand(len(ids), *states.shape[1:])
    logits = module(encoder_outputs=encoded, decoder_input_ids=ids, use_cache=False).logits
    return states, logits[:, len(prefix) - 1 :].flatten(0, 1)


def _start_token(model: Model) -> int:
    """Returns the decoder's first token. As in `generate`, the generation config goes first."""
    stored = read_side_file(model.checkpoint, GENERATION_NAME)
    for name in ("decoder_start_token_id", "bos_token_id"):
        for token in (stored.get(name), getattr(model.module.config, name, None)):
            if type(token) is int:
                return token
    raise CannotRun("its config has no `decoder_start_token_id`")


def _answer(trial: Trial, model: Model, prompts: Sequence[str]) -> list[Tokens]:
    settings = transformers.GenerationConfig(
        do_sample=False,
        max_new_tokens=trial.validation.max_new_tokens,
        decoder_start_token_id=_start_token(model),
        eos_token_id=model.module.generation_config.eos_token_id,
    )
    model.module.generation_config, answers = settings, []
    for prompt in prompts:
        ids = torch.tensor([trial.tokenizer.encode(prompt) or [0]], device=model.loader.device)
        answers.append(model.module.generate(ids)[0, 1:].tolist())
        trial.advance(0)
    return answers
