"""Takes the calibration's batches through a run of a model's blocks, and rounds their layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from weighbridge.checkpoint import Tensor
from weighbridge.rounding import scratch as scratches
from weighbridge.rounding.compensated import Compensator
from weighbridge.rounding.output import Output
from weighbridge.rounding.recording import Recorder, as_rows
from weighbridge.rounding.scratch import Held, Scratch
from weighbridge.rounding.weighted import Weigher
from weighbridge.runner.blocks import States, run_blocks
from weighbridge.runner.head import logits_of
from weighbridge.runner.lazy_weights import dense_weights
from weighbridge.runner.models import Model
from weighbridge.runner.passes import Batch
from weighbridge_kernels.cpu import release_freed_memory

_HEAD_TOKENS = 64


@dataclass
class Cursor:
    """A cursor says how far one batch has come."""

    batch: Batch
    blocks_done: int = 0
    values: Held | None = None
    """These are the source model's states."""

    drift: Held | None = None
    """The rounded model's lie so far from them."""


@dataclass
class BlockRounder:
    model: Model
    scratch: Scratch
    output: Output
    is_compensated: bool
    block_bytes: int
    advance: Callable[[float], None]
    """This is given the work that has been done, in blocks."""

    def run(self, cursors: Sequence[Cursor], stop: int) -> None:
        """Goes on to the last block if the model cannot be cut at `stop`."""
        round_up_to = self._compensate if self.is_compensated else self._weigh
        self.model.trims_memory = False  # The next batch would only fault the same pages in again.
        while (start := min(each.blocks_done for each in cursors)) < stop:
            count = self._blocks_at_once(cursors, start)
            round_up_to(cursors, start, min(stop, start + count))
            if count == 1 or start + count >= len(self.model.blocks):
                release_freed_memory()  # Narrow blocks have room to spare, and use the pages again.

    def _blocks_at_once(self, cursors: Sequence[Cursor], start: int) -> int:
        """Each cut costs a call of the whole model, so narrow blocks go several at a time."""
        weights = list(dense_weights(self.model.blocks[start].parameters()))
        tokens = sum(len(window) for each in cursors for window in each.batch)
        recorded = 4 * tokens * sum(weight.cols for weight in weights) * self.is_compensated
        size = recorded + 4 * sum(weight.rows * weight.cols for weight in weights)
        return max(1, scratches.MEMORY_BYTES * 3 // 2 // max(size, 1))

    def _run_source(self, cursor: Cursor, stop: int, share: float) -> States:
        before = States(cursor.blocks_done, cursor.values and cursor.values.get())
        states = run_blocks(self.model, cursor.batch, before, stop, partial(self.advance, share))
        cursor.blocks_done, cursor.values = states.blocks_done, self.scratch.hold(states.values)
        return states

    def _head_inputs(self, cursor: Cursor, states: States) -> Iterator[tuple[torch.Tensor, Tensor]]:
        """Yields each layer after the body that is to be rounded, with its inputs."""
        if states.blocks_done < len(self.model.blocks):
            return
        loader, found = self.model.loader, dict[Tensor, list[torch.Tensor]]()

        def note(inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
            if weight.name in self.output.schemes:
                found.setdefault(weight, []).append(as_rows(inputs))
            if weight.rows > 4 * weight.cols:  # These are the logits, which nothing here needs.
                return inputs.new_zeros(()).expand(*inputs.shape[:-1], weight.rows).clone()
            return loader.multiply(inputs, weight)

        with loader.intercepting(note):
            for _ in logits_of(self.model, cursor.batch, states.values, _HEAD_TOKENS):
                if not found:
                    break
        yield from ((torch.cat(inputs), weight) for weight, inputs in found.items())

    def _weigh(self, cursors: Sequence[Cursor], start: int, stop: int) -> None:
        loader, weigher = self.model.loader, Weigher(self.output)

        def linear(seen: set[Tensor], inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
            # A batch runs twice where the model turns out not to be cut.
            if not loader.observations.is_paused and weight not in seen:
                seen.add(weight)
                weigher.add(inputs, weight)
            return loader.multiply(inputs, weight)

        with loader.keeping(self.block_bytes):
            for cursor in cursors:
                with loader.intercepting(partial(linear, set())):
                    states = self._run_source(cursor, stop, 1 / len(cursors))
                for inputs, weight in self._head_inputs(cursor, states):
                    weigher.add(inputs, weight)
        weigher.round_all(partial(self.advance, 0))

    def _compensate(self, cursors: Sequence[Cursor], start: int, stop: int) -> None:
        loader, blocks = self.model.loader, dict(list(enumerate(self.model.blocks))[start:])
        recorders = [Recorder(loader, self.scratch, self.output.schemes) for _ in cursors]
        with loader.keeping(self.block_bytes):
            for cursor, recorder in zip(cursors, recorders, strict=True):
                with recorder.recording(blocks):
                    states = self._run_source(cursor, stop, 0.3 / len(cursors))
                for inputs, weight in self._head_inputs(cursor, states):
                    recorder.note_unpaired(inputs, weight)
        compensator = Compensator(loader, self.scratch, self.output, partial(self.advance, 0))
        unpaired = compensator.round_unpaired([recorder.unpaired for recorder in recorders])
        for number in blocks:
            met = [
                (cursor, call)
                for cursor, recorder in zip(cursors, recorders, strict=True)
                if (call := recorder.calls.pop(number, None))
            ]
            if met:
                calls, drifts = [call for _, call in met], [cursor.drift for cursor, _ in met]
                for (cursor, _), drift in zip(
                    met, compensator.round_block(calls, drifts, unpaired), strict=True
                ):
                    cursor.drift = drift
                self.advance(0.7)
