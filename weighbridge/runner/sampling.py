"""Has a language model continue prompts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from weighbridge.runner.models import Model
from weighbridge.runner.passes import Steps
from weighbridge.runner.shelves import fetch, key_of, store
from weighbridge.runner.texts import Tokens

_SMALLEST_BUCKET = 16


def continue_prompts(
    model: Model,
    prompts: Sequence[Tokens],
    new_tokens: int,
    advance: Callable[[float], None] = lambda _: None,
) -> list[Tokens]:
    """Continues greedily, unless the model's shelf has the answers."""
    key = key_of("answers", prompts, new_tokens)
    steps = Steps(new_tokens * len(model.blocks), advance)
    answers: list[Tokens] | None = fetch(model.shelf, key, model.loader.device) if prompts else []
    if answers is None:
        with ExitStack() as hooks:
            for block in model.blocks:
                hooks.enter_context(block.register_forward_hook(steps.take))
            answers = _continue_in_batches(model, prompts, new_tokens)
        if model.shelf:
            store(model.shelf, key, answers)
    steps.finish()
    return answers


def _continue_in_batches(model: Model, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
    """Prompts of like length share a batch, so padding at most doubles it."""
    buckets: dict[int, list[int]] = {}
    for number, prompt in enumerate(prompts):
        buckets.setdefault((max(len(prompt), _SMALLEST_BUCKET) - 1).bit_length(), []).append(number)
    ends = model.module.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else ends or []
    model.module.generation_config = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=new_tokens, eos_token_id=ends or None, pad_token_id=0
    )
    continued: dict[int, Tokens] = {}
    for numbers in buckets.values():
        rows = generate(model, [prompts[number] for number in numbers])
        for number, tokens in zip(numbers, rows, strict=True):
            length = next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))
            continued[number] = tokens[:length]
    return [continued[number] for number in range(len(prompts))]


def generate(model: Model, prompts: list[Tokens], **options: Any) -> list[Tokens]:
    """Returns the new tokens that the module's `generation_config` calls for."""
    width, device = max(map(len, prompts)), model.loader.device
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.module.generate(
        torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        **model.cache_options(keeps_states=True),
        **options,
    )
    rows: list[Tokens] = output[:, width:].tolist()
    return rows
