"""Scores the stored model against the reference on a text, and lets both continue some prompts."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from weighbridge.checkpoint import Checkpoint
from weighbridge.errors import RequestError
from weighbridge.quality.evaluation_text import DEFAULT_PROMPTS
from weighbridge.quality.memory import available_bytes
from weighbridge.quality.models import (
    CannotRun,
    attempt,
    load_config,
    load_model,
    load_tokenizer,
    quiet_transformers,
)
from weighbridge.report import Finding, Generation, Sample
from weighbridge.request import JobRequest
from weighbridge_kernels.cpu import thread_count

_WINDOW_TOKENS = 512
_STEADY_TOKENS = 512
# A model that has learned nothing has a perplexity near the size of its vocabulary.
_NEAR_CHANCE = 0.1

Tokens = list[int]


@dataclass(frozen=True)
class _Trial:
    windows: list[Tokens]
    prompts: list[Tokens]
    max_new_tokens: int
    device: torch.device
    on_step: Callable[[], None]

    def log_probabilities(self, model: Any) -> Iterator[torch.Tensor]:
        """For each window, those of every token but its first."""
        for window in self.windows:
            inputs = torch.tensor([window[:-1]], device=self.device)
            yield model(inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()
            self.on_step()

    def continuations(self, model: Any) -> list[Tokens]:
        stops = model.generation_config.eos_token_id
        model.generation_config = transformers.GenerationConfig(
            do_sample=False, max_new_tokens=self.max_new_tokens, eos_token_id=stops
        )
        continued = []
        for prompt in self.prompts:
            inputs = torch.tensor([prompt], device=self.device)
            output = model.generate(inputs, attention_mask=torch.ones_like(inputs))
            continued.append(output[0, len(prompt) :].tolist())
            self.on_step()
        return continued


@torch.no_grad()
def compare_generation(
    reference: Checkpoint,
    candidate: Checkpoint,
    text: str,
    request: JobRequest,
    on_progress: Callable[[float], None],
) -> tuple[Generation | None, list[Finding]]:
    """Raises `CannotRun` if the reference cannot. A candidate that then cannot run has failed."""
    torch.set_num_threads(thread_count())
    prompts = DEFAULT_PROMPTS if request.validation.prompts is None else request.validation.prompts
    with quiet_transformers():
        config = load_config(reference).get_text_config()
        tokenizer = load_tokenizer(candidate)
        trial = _prepare(config, tokenizer, text, prompts, request, on_progress)
        _require_memory(reference, trial, config.vocab_size)

        # One model at a time, so that the largest that can be weighed is twice as large.
        model = load_model(reference, trial.device)
        if any(finding.severity == "fail" for finding in model.findings):
            return None, model.findings
        with attempt("it does not run"):
            expected = list(trial.log_probabilities(model.module))
            expected_texts = trial.continuations(model.module)
        del model
        gc.collect()
        try:
            model = load_model(candidate, trial.device)
            with attempt("it does not run"):
                scores = _score(trial, expected, trial.log_probabilities(model.module))
                texts = trial.continuations(model.module)
        except CannotRun as obstacle:
            message = f"The reference runs, but the result fails, as {obstacle}."
            return None, [Finding(severity="fail", code="does_not_run", message=message)]
    samples = [
        _sample(tokenizer, *both) for both in zip(prompts, expected_texts, texts, strict=True)
    ]
    generation = Generation(samples=samples, **scores)
    return generation, model.findings + _doubts(generation, config.vocab_size)


def _prepare(
    config: Any,
    tokenizer: Any,
    text: str,
    prompts: Sequence[str],
    request: JobRequest,
    on_progress: Callable[[float], None],
) -> _Trial:
    validation = request.validation
    context = getattr(config, "max_position_embeddings", None) or 1 << 20
    # Some families, Gemma among them, predict badly in a window that lacks their first token.
    first = [t for t in tokenizer.encode("a")[:1] if t == tokenizer.bos_token_id]
    tokens = tokenizer.encode(text, add_special_tokens=False)[: validation.tokens + 1]
    if len(tokens) < 2:
        raise RequestError("invalid_request", "validation.text_uri: the text is too short to score")
    step = min(_WINDOW_TOKENS, context)
    if first:
        tokens = tokens[: validation.tokens]
        windows = [first + tokens[i : i + step] for i in range(0, len(tokens), step)]
    else:
        windows = [tokens[i : i + step + 1] for i in range(0, len(tokens) - 1, step)]
    encoded = [tokenizer.encode(prompt) or tokens[:1] for prompt in prompts]
    room = context - max(map(len, encoded), default=0)
    if room < 1:
        raise RequestError(
            "invalid_request",
            f"validation.prompts: a prompt fills the model's {context} positions; shorten it",
        )
    steps = 2 * (len(windows) + len(prompts))
    new_tokens = min(validation.max_new_tokens, room)
    return _Trial(windows, encoded, new_tokens, _device(request), lambda: on_progress(1 / steps))


def _device(request: JobRequest) -> torch.device:
    if request.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if request.device == "gpu":
        raise RequestError("no_gpu", "device: torch finds no GPU here; use `auto` or `cpu`")
    return torch.device("cpu")


def _require_memory(reference: Checkpoint, trial: _Trial, vocabulary: int) -> None:
    weights = sum(tensor.rows * tensor.cols for tensor in reference.tensors.values())
    logits = (sum(map(len, trial.windows)) + 4 * _WINDOW_TOKENS) * vocabulary
    # transformers copies the experts of a layer when it stacks them.
    needed, free = 4 * (1.25 * weights + logits), available_bytes()
    if needed > free:
        raise CannotRun(
            f"running it takes {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} is free"
        )


def _score(
    trial: _Trial, expected: list[torch.Tensor], actual: Iterator[torch.Tensor]
) -> dict[str, Any]:
    count = agreed = 0
    divergence = reference_loss = candidate_loss = 0.0
    # `actual` comes first, so that it runs to its end and reports its last step.
    for ours, theirs, window in zip(actual, expected, trial.windows, strict=True):
        targets = torch.tensor(window[1:]).unsqueeze(1)
        count += len(targets)
        agreed += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
        reference_loss -= float(theirs.gather(1, targets).sum())
        candidate_loss -= float(ours.gather(1, targets).sum())
        terms = theirs.exp() * (theirs - ours)
        divergence += float(terms.masked_fill_(theirs == -math.inf, 0).sum(-1).sum())

    def perplexity(loss: float) -> float:
        return float(torch.tensor(loss / count, dtype=torch.float64).exp())

    return {
        "tokens": count,
        "kl_mean": divergence / count,
        "reference_perplexity": perplexity(reference_loss),
        "candidate_perplexity": perplexity(candidate_loss),
        "perplexity_ratio": perplexity(candidate_loss - reference_loss),
        "top1_agreement": agreed / count,
    }


def _sample(tokenizer: Any, prompt: str, expected: Tokens, actual: Tokens) -> Sample:
    same = next((i for i, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b), None)
    if same is None and len(expected) != len(actual):
        same = min(len(expected), len(actual))
    return Sample(
        prompt=prompt,
        reference=tokenizer.decode(expected, skip_special_tokens=True),
        candidate=tokenizer.decode(actual, skip_special_tokens=True),
        first_divergence=same,
    )


def _doubts(generation: Generation, vocabulary: int) -> list[Finding]:
    findings = []
    if (generation.reference_perplexity or 0) > _NEAR_CHANCE * vocabulary:
        message = (
            f"The reference's perplexity, {generation.reference_perplexity:.0f}, is near chance "
            f"for {vocabulary} tokens, so agreeing with it proves little."
        )
        findings.append(Finding(severity="warn", code="near_chance", message=message))
    if generation.tokens < _STEADY_TOKENS:
        message = f"Only {generation.tokens} tokens were scored, so the figures are rough."
        findings.append(Finding(severity="info", code="few_tokens", message=message))
    return findings
