"""Runs a model on a text, and notes the largest input of each layer and of each KV cache."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.request import Calibration, JobRequest
from weighbridge.families.kv_cache import kv_key
from weighbridge.runner.devices import choose_device
from weighbridge.runner.faults import attempt
from weighbridge.runner.forward import batches, log_probabilities, run_body
from weighbridge.runner.memory import Footprint, run_within_memory
from weighbridge.runner.models import load_model
from weighbridge.runner.processors import load_tokenizer
from weighbridge.runner.texts import Text
from weighbridge.runner.windows import context_length, make_windows


class _Peaks:
    def __init__(self) -> None:
        self.by_name: dict[str, torch.Tensor] = {}

    def note(self, name: str, values: torch.Tensor) -> None:
        if values.numel():
            least, most = values.aminmax()
            self.by_name[name] = torch.stack([-least, most, self.by_name.get(name, most)]).max()

    def on_input(self, weight: Tensor, inputs: torch.Tensor) -> None:
        self.note(weight.name, inputs)

    def on_kv(self, layer: int, part: str, states: torch.Tensor) -> torch.Tensor:
        self.note(kv_key(layer, part), states)
        return states


def measure_peaks(
    source: Checkpoint,
    documents: Sequence[Text],
    request: JobRequest,
    with_head: bool,
    on_progress: Callable[[float], None],
) -> tuple[dict[str, float], int]:
    """Largest magnitudes, by a weight's name or a `kv_key`, and the number of tokens."""
    device = choose_device(request.device)
    work = partial(_measure, source, documents, request, with_head, device)
    return run_within_memory(work, [source], device, on_progress, may_keep_weights=False)


def _measure(
    source: Checkpoint,
    documents: Sequence[Text],
    request: JobRequest,
    with_head: bool,
    device: torch.device,
    footprint: Footprint,
    on_progress: Callable[[float], None],
) -> tuple[dict[str, float], int]:
    peaks, tokens = _Peaks(), (request.calibration or Calibration()).tokens
    model = load_model(source, device, footprint.resident, footprint.prefetch_bytes)
    model.loader.on_input = peaks.on_input
    model.on_kv = peaks.on_kv if request.calibrates_kv_cache else None
    context = context_length(model.module.config)
    tokenizer = load_tokenizer(source)
    windows = make_windows(tokenizer, documents, tokens, context, "calibration.text_uri")
    inputs = batches([window[:-1] for window in windows], footprint.batch_tokens)
    with attempt("it does not run"):
        for batch in inputs:
            hidden = run_body(model, batch)
            for _ in log_probabilities(model, hidden, 256) if with_head else ():
                pass
            on_progress(1 / len(inputs))
    count = sum(len(window) - 1 for window in windows)
    return {name: float(peak) for name, peak in peaks.by_name.items()}, count
