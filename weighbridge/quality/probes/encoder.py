"""Compares embedders, classifiers and other encoders by their outputs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers

from weighbridge.checkpoint.embedder import read_embedder
from weighbridge.quality.probes.measurements import Cosines
from weighbridge.quality.probes.media import MEDIA_ARGUMENTS, media_inputs
from weighbridge.quality.probes.trial import Arguments, Measurement, Trial
from weighbridge.runner.embedding import embed
from weighbridge.runner.faults import UnknownClassError
from weighbridge.runner.models import Model, arguments_of
from weighbridge.runner.passes import batches
from weighbridge.runner.texts import Tokens, context_length, frame_of, passages

# These are the lengths of a query and of a paragraph.
_PASSAGE_TOKENS = (16, 112)
_MEDIA_INPUTS = 4
_BATCH_TOKENS = 1024
# The cosine of so few logits says little more than their signs.
_MIN_LOGITS = 16
_OUTPUTS = ("last_hidden_state", "text_embeds", "image_embeds", "audio_embeds", "logits")

Batch = Callable[[Model], Arguments]


class EncoderProbe:
    def suits(self, model_class: Any) -> bool:
        return (
            issubclass(model_class, transformers.PreTrainedModel)
            and not model_class.can_generate()
            and model_class.main_input_name in ("input_ids", *MEDIA_ARGUMENTS)
            and _needs_only_main_input(model_class)
        )

    def measure(self, trial: Trial) -> Measurement:
        first, cosines = trial.models[0], Cosines()
        modules = read_embedder(first.checkpoint.side_files)
        is_text = first.module.main_input_name == "input_ids"
        is_embedder = is_text and modules is not None
        work, kind = list(_batches(trial)), "embedding"
        for batch in work:
            if is_embedder:
                cosines.add(*trial.on_both(partial(_embedding, batch)))
            else:
                theirs, ours = trial.on_both(partial(_outputs, batch))
                kind = "logits" if "logits" in ours else "hidden_states"
                cosines.add(list(theirs.values()) if theirs else None, list(ours.values()))
            trial.advance(1 / len(work))
        given = "texts" if is_text else "seeded pictures or sounds"
        how = ", with its own pooling" if is_embedder else ""
        return cosines.measurement(kind, f"It was run on {cosines.inputs} {given}{how}.")


def _needs_only_main_input(model_class: Any) -> bool:
    _, *parameters = inspect.signature(model_class.forward).parameters.values()
    named = {each.name: each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}
    main = named.pop(model_class.main_input_name, None)
    return main is not None and all(each.default is not each.empty for each in named.values())


def _batches(trial: Trial) -> Iterator[Batch]:
    module = trial.models[0].module
    if module.main_input_name != "input_ids":
        for seed in range(_MEDIA_INPUTS):
            yield partial(media_inputs, argument=module.main_input_name, seed=seed)
        return
    before, after = frame_of(trial.tokenizer)
    room = context_length(module.config) - len(before + after) - 2
    texts = []
    for length, share in zip(_PASSAGE_TOKENS, (1 / 8, 7 / 8), strict=True):
        count = int(share * trial.validation.tokens)
        for text in passages(trial.tokenizer, trial.texts, count, min(length, room)):
            texts.append(before + text + after)
    # A model of two towers, such as CLIP, must be given both inputs.
    is_dual = hasattr(module, "get_text_features") and hasattr(module, "get_image_features")
    for seed, batch in enumerate(batches(texts, _BATCH_TOKENS)):
        yield partial(_text_inputs, batch, seed if is_dual else None)


def _text_inputs(batch: list[Tokens], picture_seed: int | None, model: Model) -> Arguments:
    ids = torch.tensor(batch, device=model.loader.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if picture_seed is not None:
        pixels = media_inputs(model, "pixel_values", picture_seed)
        inputs |= {name: value.expand(len(ids), *value.shape[1:]) for name, value in pixels.items()}
    return inputs


def _embedding(batch: Batch, model: Model) -> list[torch.Tensor]:
    body = model.module.base_model
    body = body.get_encoder() if "decoder_input_ids" in arguments_of(body.forward) else body
    states = body(**batch(model), return_dict=True).last_hidden_state
    return [embed(states, read_embedder(model.checkpoint.side_files))]


def _outputs(batch: Batch, model: Model) -> dict[str, torch.Tensor]:
    """Returns the body's last states, and what a head makes of them."""
    inputs, found = batch(model), {}
    if model.takes("decoder_input_ids") and "input_ids" in inputs:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    # A pooler with weights is often not stored, and then gives random values.
    kept = _OUTPUTS if hasattr(model.module.base_model, "pooler") else (*_OUTPUTS, "pooler_output")

    def keep(module: Any, arguments: Any, output: Any) -> None:
        if isinstance(output, Mapping):
            found.update({name: output[name] for name in kept if torch.is_tensor(output.get(name))})

    with model.module.base_model.register_forward_hook(keep):
        keep(None, None, model.module(**inputs, return_dict=True))
    if not found:
        raise UnknownClassError(f"Weighbridge knows no output of a {type(model.module).__name__}")
    if "logits" in found and found["logits"].shape[-1] < _MIN_LOGITS:
        logits = found["logits"]
        # All of a batch's logits then count as one output, and a constant keeps it from being zero.
        joined = torch.cat([logits.flatten(), logits.new_ones(logits.numel())])
        found["logits"] = joined.expand(len(logits), -1)
    return found
