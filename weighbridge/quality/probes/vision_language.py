"""Vision-language models are run as language models, and on a picture with its caption."""

from dataclasses import replace
from typing import Any

import torch

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import finding
from weighbridge.quality.probes.causal import CausalProbe, score_and_sample
from weighbridge.quality.probes.media import CAPTION, media_inputs
from weighbridge.quality.probes.predictions import measurement_of
from weighbridge.quality.probes.trial import Measurement, Trial, arguments_of
from weighbridge.quality.scoring import mean_cosine
from weighbridge.runner.faults import CannotRun, UnknownClassError, lacks_library
from weighbridge.runner.forward import Tokens
from weighbridge.runner.models import Model

_MAX_CAPTION_TOKENS = 96


class VisionLanguageProbe(CausalProbe):
    def suits(self, model_class: Any) -> bool:
        return super().suits(model_class) and "pixel_values" in arguments_of(model_class.forward)

    def measure(self, trial: Trial) -> Measurement:
        scores, samples = score_and_sample(trial)
        on_text = f"It was run on {scores.tokens} tokens of text"
        caption = trial.tokenizer.encode(CAPTION, add_special_tokens=False)[:_MAX_CAPTION_TOKENS]
        start = trial.tokenizer.encode("Picture:")[:2]
        try:
            theirs, ours = trial.on_both(lambda model: _look(model, start, caption))
        except CannotRun as obstacle:
            reason = f"No picture went through the tower, as {obstacle}."
            measured = measurement_of(trial, scores, samples, f"{on_text}. {reason}")
            is_beyond_us = isinstance(obstacle, UnknownClassError) or lacks_library(obstacle)
            not_run = finding("info" if is_beyond_us else "warn", FindingCode.TOWER_NOT_RUN, reason)
            return replace(measured, findings=[*measured.findings, not_run])
        scores.add(torch.tensor(caption[1:]), ours[1], theirs[1] if theirs else None)
        measured = measurement_of(
            trial, scores, samples, f"{on_text}, and on a picture with its caption."
        )
        # The text would drown a broken tower in the mean KL, so the tower has a gate of its own.
        of_tower = {"min_cosine": mean_cosine(theirs[0], ours[0])} if theirs else {}
        return replace(measured, figures={**measured.figures, **of_tower}, is_cosine_of_tower=True)


def _look(model: Model, start: Tokens, caption: Tokens) -> tuple[torch.Tensor, torch.Tensor]:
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
    kinds = {
        name: (ids == mark).long()
        for name in ("mm_token_type_ids", "token_type_ids")
        if model.takes(name)
    }
    options = model.cache_options(keeps_states=False) | kinds | pixels
    logits = module(input_ids=ids, **options).logits[0, -len(caption) : -1]
    return features, logits.log_softmax(-1)
