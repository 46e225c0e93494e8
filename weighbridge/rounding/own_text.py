"""Has the source model write its own calibration text, which then suits it whatever it knows."""

from collections.abc import Callable
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

import torch
import transformers

from weighbridge.runner.models import Model
from weighbridge.runner.passes import Steps
from weighbridge.runner.sampling import generate
from weighbridge.runner.texts import Tokens

_LIKELIEST = 64
"""Only so many tokens are drawn from, as the tail leads a small model into nonsense."""


def sample_passages(
    model: Model, tokenizer: Any, numbers: range, length: int, advance: Callable[[float], None]
) -> list[Tokens]:
    """Returns the passages of these numbers. Each begins with an opener, and has its own seed."""
    prompts = [
        _shorten(_encode(tokenizer, opener), length * 3 // 4)
        for opener in islice(cycle(_openers()), numbers.start, numbers.stop)
    ]
    new_tokens = length - min(map(len, prompts))
    model.module.generation_config = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=new_tokens, pad_token_id=0
    )
    steps = Steps(new_tokens, advance)
    draw = _Draw(numbers, new_tokens, steps.take)
    written = generate(model, prompts, logits_processor=[draw])
    steps.finish()
    return [(prompt + rest)[:length] for prompt, rest in zip(prompts, written, strict=True)]


def _openers() -> list[str]:
    text = (files("weighbridge.runner") / "text" / "openers.txt").read_text("utf-8")
    return [line.replace("\\n", "\n") for line in text.splitlines()]


def _encode(tokenizer: Any, opener: str) -> Tokens:
    """An opener that is a whole sentence is put to a chat model as a user's message."""
    if tokenizer.chat_template and opener.endswith((".", "?")):
        turns = [{"role": "user", "content": opener}]
        try:
            opener = tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # A template may raise anything, and plain text serves too.
            return list(tokenizer.encode(opener))
        return list(tokenizer.encode(opener, add_special_tokens=False))
    return list(tokenizer.encode(opener)) or [0]


def _shorten(prompt: Tokens, most: int) -> Tokens:
    """Cuts out the middle, where a chat template may have a long system prompt."""
    start = most // 8
    return prompt if len(prompt) <= most else prompt[:start] + prompt[start - most :]


class _Draw(transformers.LogitsProcessor):
    """Draws each row's token, and leaves greedy search nothing else to take."""

    def __init__(self, seeds: range, count: int, on_token: Callable[[], None]) -> None:
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        draws = torch.stack([torch.rand(count, 1, generator=each) for each in generators], dim=1)
        self._draws, self._on_token = iter(draws), on_token

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        logits, tokens = scores.topk(min(_LIKELIEST, scores.shape[-1]))
        below = logits.softmax(-1).cpu().cumsum(-1) < next(self._draws)
        places = below.sum(-1, keepdim=True).clamp(max=tokens.shape[-1] - 1).to(tokens.device)
        self._on_token()
        return scores.zero_().scatter_(-1, tokens.gather(-1, places), 1)
