"""Runs a model on a text, and notes the largest input of each layer and of each KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.request import Calibration, JobRequest
from weighbridge.families.kv_cache import kv_key
from weighbridge.runner.devices import choose_device
from weighbridge.runner.faults import attempt
from weighbridge.runner.head import logits_of
from weighbridge.runner.memory import Footprint, run_within_memory
from weighbridge.runner.models import Model, load_model
from weighbridge.runner.parts import Part
from weighbridge.runner.passes import Batch, input_batches, run_body, run_part
from weighbridge.runner.processors import load_tokenizer
from weighbridge.runner.shelves import Shelf
from weighbridge.runner.texts import Text, context_length, make_windows

R = TypeVar("R")


@dataclass(frozen=True)
class Calibrator:
    source: Checkpoint
    texts: Sequence[Text]
    request: JobRequest
    shelf: Shelf | None
    on_progress: Callable[[float], None]

    def measure_peaks(self, with_head: bool) -> tuple[dict[str, float], int]:
        """Returns the largest magnitudes, by a weight's name or a `kv_key`, and a token count."""

        def measure(
            model: Model, work: list[Batch], footprint: Footprint, advance: Callable[[float], None]
        ) -> tuple[dict[str, float], int]:
            for batch in work:
                states = run_body(model, batch, lambda share: advance(share / len(work)))
                if with_head:
                    for _ in logits_of(model, batch, states.values, 256):
                        pass
            count = sum(len(window) for batch in work for window in batch)
            return model.loader.observations.as_plain()["peaks"], count

        return self._run(measure)

    def run_part(self, part: Part, results: Shelf) -> bool:
        return self._run(partial(run_part, part, results))

    def _run(self, run: Callable[[Model, list[Batch], Footprint, Callable[[float], None]], R]) -> R:
        source, device = self.source, choose_device(self.request.device)
        tokens = (self.request.calibration or Calibration()).tokens

        def run_within(footprint: Footprint, advance: Callable[[float], None]) -> R:
            model = load_model(source, device, footprint.resident, footprint.prefetch_bytes)
            model.shelf, model.loader.notes_peaks = self.shelf, True
            model.on_kv = (
                partial(_note_kv_peak, model) if self.request.calibrates_kv_cache else None
            )
            context, tokenizer = context_length(model.module.config), load_tokenizer(source)
            windows = make_windows(tokenizer, self.texts, tokens, context, "calibration.text_uri")
            with attempt("it does not run"):
                return run(model, input_batches(windows, footprint), footprint, advance)

        return run_within_memory(
            run_within, [source], device, self.on_progress, may_keep_weights=False
        )


def _note_kv_peak(model: Model, layer: int, part: str, states: torch.Tensor) -> torch.Tensor:
    model.loader.observations.note_peak(kv_key(layer, part), states)
    return states
