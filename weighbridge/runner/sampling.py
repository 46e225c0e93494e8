"""Greedy continuations of prompts."""

from collections.abc import Sequence

import torch
import transformers

from weighbridge.runner.forward import Tokens
from weighbridge.runner.models import Model

_SMALLEST_BUCKET = 16


def continue_prompts(model: Model, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
    """Prompts in the same power of two go in one batch, so padding at most doubles the work."""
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
        rows = _generate(model, [prompts[number] for number in numbers])
        for number, tokens in zip(numbers, rows, strict=True):
            length = next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))
            continued[number] = tokens[:length]
    return [continued[number] for number in range(len(prompts))]


def _generate(model: Model, prompts: list[Tokens]) -> list[Tokens]:
    width, device = max(map(len, prompts)), model.loader.device
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    output = model.module.generate(
        torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        **model.cache_options(keeps_states=True),
    )
    rows: list[Tokens] = output[:, width:].tolist()
    return rows
