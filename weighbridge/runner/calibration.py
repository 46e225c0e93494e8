"""Runs a model on a text, and notes the largest input of each layer and of each KV cache."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.request import Calibration, JobRequest
from weighbridge.families.kv_cache import kv_key
from weighbridge.runner.devices import choose_device
from weighbridge.runner.faults import attempt
from weighbridge.runner.forward import batches, log_probabilities, run_body
from weighbridge.runner.memory import Footprint, run_within_memory
from weighbridge.runner.models import load_model
from weighbridge.runner.processors import load_tokenizer
from weighbridge.runner.texts import Text, context_length, make_windows


def measure_peaks(
    source: Checkpoint,
    texts: Sequence[Text],
    request: JobRequest,
    with_head: bool,
    on_progress: Callable[[float], None],
) -> tuple[dict[str, float], int]:
    """Returns the largest magnitudes, by a weight's name or a `kv_key`, and the count of tokens."""
    device, tokens = choose_device(request.device), (request.calibration or Calibration()).tokens

    def measure(
        footprint: Footprint, advance: Callable[[float], None]
    ) -> tuple[dict[str, float], int]:
        peaks: dict[str, torch.Tensor] = {}
        model = load_model(source, device, footprint.resident, footprint.prefetch_bytes)
        model.loader.on_input = partial(_note_peak, peaks)
        model.on_kv = partial(_note_kv_peak, peaks) if request.calibrates_kv_cache else None
        context, tokenizer = context_length(model.module.config), load_tokenizer(source)
        windows = make_windows(tokenizer, texts, tokens, context, "calibration.text_uri")
        inputs = batches([window[:-1] for window in windows], footprint.batch_tokens)
        with attempt("it does not run"):
            for batch in inputs:
                hidden = run_body(model, batch)
                if with_head:
                    for _ in log_probabilities(model, hidden, 256):
                        pass
                advance(1 / len(inputs))
        count = sum(len(window) - 1 for window in windows)
        return {name: float(peak) for name, peak in peaks.items()}, count

    return run_within_memory(measure, [source], device, on_progress, may_keep_weights=False)


def _note_peak(peaks: dict[str, torch.Tensor], name: str, values: torch.Tensor) -> None:
    if values.numel():
        least, most = values.aminmax()
        peaks[name] = torch.stack([-least, most, peaks.get(name, most)]).max()


def _note_kv_peak(
    peaks: dict[str, torch.Tensor], layer: int, part: str, states: torch.Tensor
) -> torch.Tensor:
    _note_peak(peaks, kv_key(layer, part), states)
    return states
