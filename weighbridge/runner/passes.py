"""Takes batches of windows through a model's body, from where its shelf says that they stand."""

from collections.abc import Callable, Sequence
from itertools import groupby

from weighbridge.runner.blocks import States, run_blocks
from weighbridge.runner.memory import Footprint
from weighbridge.runner.models import Model
from weighbridge.runner.parts import Part
from weighbridge.runner.shelves import Shelf, fetch, key_of, store
from weighbridge.runner.texts import Tokens

Batch = list[Tokens]


def batches(windows: Sequence[Tokens], tokens: int) -> list[Batch]:
    """Groups the windows in order. Only those of one length go together, so none is padded."""
    made = []
    for length, group in groupby(windows, key=len):
        alike, size = list(group), max(1, tokens // length)
        made += [alike[start : start + size] for start in range(0, len(alike), size)]
    return made


def input_batches(windows: Sequence[Tokens], footprint: Footprint) -> list[Batch]:
    """Returns the windows in batches, each without its last token, which is only predicted."""
    return batches([window[:-1] for window in windows], footprint.batch_tokens)


def run_body(
    model: Model, batch: Batch, advance: Callable[[float], None] = lambda _: None
) -> States:
    """Returns the states after all blocks. `advance` is told of each block, in shares of them."""
    states, count = _stored(model, batch), len(model.blocks)
    if states.blocks_done == count:
        advance(1)
        return states
    steps = Steps(count - states.blocks_done, advance)
    states = run_blocks(model, batch, states, count, steps.take)
    steps.finish()
    if model.shelf:
        _store(model, model.shelf, batch, states)
    return states


def run_part(
    part: Part,
    results: Shelf,
    model: Model,
    work: Sequence[Batch],
    footprint: Footprint,
    advance: Callable[[float], None],
) -> bool:
    """Takes the part's batches through its blocks, and stores their states in `results`.

    All batches pass one block before the next, whose weights are thus read once. Returns whether
    they are through all of the model's blocks.
    """
    work, stop = work[part.group :: part.groups], part.stop(len(model.blocks))
    states = [_stored(model, batch) for batch in work]
    start = min((each.blocks_done for each in states), default=stop)
    steps = Steps(sum(max(0, stop - each.blocks_done) for each in states), advance)
    is_alone = len(work) == 1
    for cut in [stop] if is_alone else range(start + 1, stop + 1):
        with model.loader.keeping(0 if is_alone else footprint.block_bytes):
            for number, batch in enumerate(work):
                states[number] = run_blocks(model, batch, states[number], cut, steps.take)
    for batch, done in zip(work, states, strict=True):
        _store(model, results, batch, done)
        if model.shelf and start < done.blocks_done == len(model.blocks):
            _store(model, model.shelf, batch, done)
    steps.finish()
    return all(done.blocks_done == len(model.blocks) for done in states)


def _stored(model: Model, batch: Batch) -> States:
    stored = fetch(model.shelf, key_of("states", batch), model.loader.device)
    if not stored:
        return States()
    model.loader.observations.add_plain(stored["observations"])
    samples = [sample.cpu() for sample in stored["layer_samples"]]
    return States(stored["blocks_done"], stored["values"], samples)


def _store(model: Model, shelf: Shelf, batch: Batch, states: States) -> None:
    observations = model.loader.observations.as_plain()
    store(shelf, key_of("states", batch), vars(states) | {"observations": observations})


class Steps:
    """Reports progress in shares that add up to 1, even if there are more or fewer steps."""

    def __init__(self, count: int, advance: Callable[[float], None]) -> None:
        self._left = self._count = max(count, 1)
        self._advance = advance

    def take(self, *_: object) -> None:
        self._advance(bool(self._left) / self._count)
        self._left = max(self._left - 1, 0)

    def finish(self) -> None:
        self._advance(self._left / self._count)
