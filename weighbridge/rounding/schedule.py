"""Divides the stage `round` into tasks, from the request and the headers alone, with no torch."""

from collections.abc import Iterator, Sequence
from typing import Literal

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.document import Document
from weighbridge.contract.request import Calibration, JobRequest
from weighbridge.families.experts import expert_stack_of
from weighbridge.runner.parts import count_blocks
from weighbridge.runner.texts import BATCH_TOKENS

PASSAGE_TOKENS = 128
FEW_TOKENS = 4096
"""So many tokens are enough for scales and for sensitivities."""

TRIALS = 5
"""So many mixes are tried at most on the way to `max_kl`."""

WORK_PER_TASK = 2e12
"""So many multiply-adds take one core about half a minute."""

_MAX_TASKS = 128
_MULTIPLY_ADDS_PER_SECOND = 5e10
_CACHE_BYTES = 1 << 30
_MOST_PASSAGES_AT_ONCE = 128
# The work of each kind of task, in forward passes over its tokens.
_PASSES = {"sample": 4, "weigh": 9, "weighted": 1.3, "compensated": 3.5, "try": 3}


class Task(Document):
    kind: Literal["sample", "weigh", "round", "try"]
    """A task samples passages, weighs sensitivity, rounds a run of blocks, or tries a mix."""

    number: int
    count: int
    """It is one of so many that share one piece of work."""

    trial: int = 0
    seconds: float
    """One core may take so long."""

    def share_of(self, total: int) -> range:
        return range(total * self.number // self.count, total * (self.number + 1) // self.count)


def calibration_tokens(request: JobRequest) -> int:
    """Only `compensated` gains much from a long text, so the others take one only if asked."""
    calibration = request.calibration or Calibration()
    is_asked = calibration.tokens != Calibration().tokens
    return calibration.tokens if is_asked or request.rounding == "compensated" else FEW_TOKENS


def passage_count(request: JobRequest) -> int:
    return -(-calibration_tokens(request) // PASSAGE_TOKENS)


def passages_at_once(source: Checkpoint) -> int:
    """Returns how many passages' keys and values fit in a fixed amount of memory."""
    width, heads, shared = (
        value if type(value := source.setting(key)) is int and value > 0 else None
        for key in ("hidden_size", "num_attention_heads", "num_key_value_heads")
    )
    per_token = (
        8
        * max(count_blocks(source), 1)
        * (width or 4096)
        * (shared / heads if heads and shared else 1)
    )
    return max(1, min(int(_CACHE_BYTES / (per_token * PASSAGE_TOKENS)), _MOST_PASSAGES_AT_ONCE))


def schedule(request: JobRequest, source: Checkpoint) -> Iterator[Task]:
    tokens, weights = calibration_tokens(request), _active_weights(source)

    def tasks(kind: str, passes: float, tokens: int, most: int, trial: int = 0) -> Iterator[Task]:
        work = passes * tokens * weights
        count = max(1, min(round(work / WORK_PER_TASK), most, _MAX_TASKS))
        share = {
            "count": count,
            "trial": trial,
            "seconds": work / count / _MULTIPLY_ADDS_PER_SECOND,
        }
        return (Task.model_validate(share | {"kind": kind, "number": n}) for n in range(count))

    if not (request.calibration and request.calibration.text_uri):
        batches = -(-passage_count(request) // passages_at_once(source))
        yield from tasks("sample", _PASSES["sample"], tokens, batches)
    if request.has_budget:
        weighed = min(tokens, FEW_TOKENS)
        yield from tasks("weigh", _PASSES["weigh"], weighed, -(-weighed // BATCH_TOKENS))
    for trial in range(TRIALS if request.max_kl else 1):
        if request.rounding != "nearest":
            yield from tasks(
                "round", _PASSES[request.rounding], tokens, count_blocks(source), trial
            )
        if request.max_kl:
            yield from tasks("try", _PASSES["try"], request.validation.tokens, 1, trial)


def expected_seconds(tasks: Sequence[Task]) -> int:
    """Most searches for `max_kl` end with their second trial."""
    return round(sum(task.seconds for task in tasks if task.trial < 2))


def _active_weights(source: Checkpoint) -> float:
    counts = map(source.setting, ("num_experts", "num_local_experts", "n_routed_experts"))
    experts, used = next(filter(None, counts), None), source.setting("num_experts_per_tok")
    share = used / experts if type(experts) is int and type(used) is int else 1
    sizes = ((t.rows * t.cols, expert_stack_of(name)) for name, t in source.tensors.items())
    return sum(size * (share if stack else 1) for size, stack in sizes)
