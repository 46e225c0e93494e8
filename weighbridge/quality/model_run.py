"""Loads a model beside its reference, and has the probe for its kind measure both."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.config import model_dtype
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.request import JobRequest, Validation
from weighbridge.families.catalog import family_name, is_diffusers
from weighbridge.quality.checks import Examination, not_run
from weighbridge.quality.gates import verdict_of
from weighbridge.quality.loading import check_loading
from weighbridge.quality.names_and_shapes import absurd_counts, has_own_code
from weighbridge.quality.probes import probe_for
from weighbridge.quality.probes.causal import CausalProbe
from weighbridge.quality.probes.trial import CandidateFailsError, Measurement, Probe, Trial
from weighbridge.runner.classes import class_of, load_config
from weighbridge.runner.devices import choose_device
from weighbridge.runner.faults import CannotRun, UnknownClassError, attempt
from weighbridge.runner.float16 import watching_float16_range
from weighbridge.runner.memory import Footprint, run_within_memory
from weighbridge.runner.models import Model, load_model, twin_of
from weighbridge.runner.parts import Part
from weighbridge.runner.passes import input_batches, run_part
from weighbridge.runner.processors import load_tokenizer
from weighbridge.runner.session import torch_session
from weighbridge.runner.shelves import Shelf
from weighbridge.runner.texts import Text, context_length, make_windows
from weighbridge_kernels.dtypes import F16

# With the same weights on both sides there is no noise: all that differs is due to the settings.
_MAX_KL_FROM_SETTINGS = 0.001
_MIN_COSINE_FROM_SETTINGS = 0.999999
_TOKENS_FOR_SETTINGS = 512
_ERROR_OF_LOADING_FAILURE: dict[str, ErrorCode] = {
    FindingCode.CONFIG_MISMATCH: ErrorCode.CONFIG_MISMATCH,
    FindingCode.MISSING_TENSOR: ErrorCode.MISSING_TENSOR,
    FindingCode.UNLOADABLE: ErrorCode.UNLOADABLE,
    FindingCode.WRONG_SHAPE: ErrorCode.WRONG_SHAPE,
}


@dataclass(frozen=True)
class ModelRun:
    loading: Examination
    measurement: Measurement | None = None
    findings: Sequence[Finding] = ()
    obstacle: CannotRun | None = None
    """This says why the model was not measured, if that is no verdict on it."""


class Shelves(NamedTuple):
    reference: Shelf | None = None
    candidate: Shelf | None = None


def run_model(
    reference: Checkpoint | None,
    candidate: Checkpoint,
    texts: Sequence[Text],
    request: JobRequest,
    settings_differ: bool,
    shelves: Shelves,
    on_progress: Callable[[float], None],
) -> ModelRun:
    with torch_session():
        device = choose_device(request.device)
        try:
            classes = _classes(reference, candidate)
            loading = check_loading(candidate, classes[-1])
        except UnknownClassError as obstacle:
            loading = not_run("loading", f"It was not built, as {obstacle}.")
            return ModelRun(loading, obstacle=obstacle)
        except CannotRun as obstacle:
            message = f"{candidate.uri} does not load, as {obstacle}."
            refused = finding("fail", FindingCode.INVALID_CONFIG, message)
            return ModelRun(Examination(name="loading", account="", findings=[refused]))
        if verdict_of(loading.findings) == "fail":
            return ModelRun(loading)
        try:
            if (
                reference
                and _outline(reference, classes[0]) != _outline(candidate, classes[1])
                and (failures := _loading_failures(reference, classes[0]))
            ):
                raise CannotRun(f"the reference does not load: {failures[0].message}")
            probe = probe_for(classes[0])
            models = _Models(reference, candidate, classes, probe, texts, device, shelves)
            measurement = models.measure(request.validation, on_progress)
            findings = list(measurement.findings)
            if settings_differ:
                findings += models.effect_of_settings(request.validation)
        except CandidateFailsError as obstacle:
            message = f"The reference runs, but the candidate fails, as {obstacle}."
            return ModelRun(loading, findings=[finding("fail", FindingCode.DOES_NOT_RUN, message)])
        except CannotRun as obstacle:
            return ModelRun(loading, obstacle=obstacle)
        return ModelRun(loading, measurement, findings)


def run_briefly(
    reference: Checkpoint,
    candidate: Checkpoint,
    texts: Sequence[Text],
    request: JobRequest,
    shelves: Shelves,
) -> ModelRun:
    """Measures a further model beside the candidate proper, and takes no samples of it."""
    validation = request.validation.model_copy(update={"prompts": ()})
    brief = request.model_copy(update={"validation": validation})
    return run_model(reference, candidate, texts, brief, False, shelves, lambda share: None)


@dataclass(frozen=True)
class Scorer:
    """A scorer runs parts of one model's pass over the text, which `run_model` then takes up."""

    checkpoint: Checkpoint
    reference: Checkpoint | None
    tokenizers: Sequence[Checkpoint]
    """The first of these that has a tokenizer gives the tokens."""

    texts: Sequence[Text]
    request: JobRequest
    shelf: Shelf
    on_progress: Callable[[float], None]

    def run_part(self, part: Part, results: Shelf) -> bool:
        """Returns whether the pass is over. Why a model does not run is left for `run_model`."""
        try:
            with torch_session():
                theirs, ours = _classes(self.reference, self.checkpoint)
                if not isinstance(probe_for(theirs), CausalProbe):
                    return True
                if part.run == 0 and _loading_failures(self.checkpoint, ours):
                    return True
                device = choose_device(self.request.device)
                work = partial(self._run_within, part, results, ours, device)
                return run_within_memory(work, [self.checkpoint], device, self.on_progress, False)
        except CannotRun:
            return True

    def _run_within(
        self,
        part: Part,
        results: Shelf,
        model_class: Any,
        device: torch.device,
        footprint: Footprint,
        advance: Callable[[float], None],
    ) -> bool:
        context = context_length(load_config(self.reference or self.checkpoint))
        tokenizer, tokens = load_tokenizer(*self.tokenizers), self.request.validation.tokens
        windows = make_windows(tokenizer, self.texts, tokens, context, "validation.text_uri")
        model = load_model(self.checkpoint, device, False, footprint.prefetch_bytes, model_class)
        model.shelf = self.shelf
        with (
            attempt("it does not run"),
            nullcontext() if part.side == "reference" else _watching(model),
        ):
            return run_part(
                part, results, model, input_batches(windows, footprint), footprint, advance
            )


def require_language_model(source: Checkpoint) -> None:
    """Raises unless the source is a causal language model whose tensors fill its class."""
    model_class = class_of(source)
    if not isinstance(probe_for(model_class), CausalProbe):
        raise CannotRun(f"{source.uri} is not a causal language model")
    if failures := _loading_failures(source, model_class):
        raise CheckpointError(_ERROR_OF_LOADING_FAILURE[failures[0].code], failures[0].message)


def _classes(reference: Checkpoint | None, candidate: Checkpoint) -> list[Any]:
    """Returns both classes. Within a family the reference's serves both, so they answer alike."""
    try:
        ours = class_of(candidate)
    except CannotRun as obstacle:
        if has_own_code(candidate):
            raise UnknownClassError(str(obstacle)) from obstacle
        if isinstance(obstacle, UnknownClassError) and reference and _has_class(reference):
            if is_diffusers(reference):  # Pipelines name its class themselves.
                return [class_of(reference)] * 2
            raise CannotRun(str(obstacle)) from obstacle
        raise
    if reference is None or not _has_class(reference):
        return [ours, ours]
    theirs = class_of(reference)
    return [theirs, theirs if family_name(reference) == family_name(candidate) else ours]


def _has_class(checkpoint: Checkpoint) -> bool:
    try:
        return not absurd_counts(checkpoint) and bool(class_of(checkpoint))
    except CannotRun:
        return False


def _outline(checkpoint: Checkpoint, model_class: Any) -> object:
    """Returns all that decides whether the checkpoint loads."""
    return model_class, checkpoint.config, {n: t.shape for n, t in checkpoint.tensors.items()}


def _loading_failures(checkpoint: Checkpoint, model_class: Any) -> list[Finding]:
    findings = check_loading(checkpoint, model_class, as_stored=False).findings
    return [each for each in findings if each.severity == "fail"]


@dataclass(frozen=True)
class _Models:
    reference: Checkpoint | None
    candidate: Checkpoint
    classes: Sequence[Any]
    probe: Probe
    texts: Sequence[Text]
    device: torch.device
    shelves: Shelves

    def measure(self, validation: Validation, on_progress: Callable[[float], None]) -> Measurement:
        checkpoints = [each for each in (self.reference, self.candidate) if each]
        work = partial(self._measure_within, validation)
        return run_within_memory(work, checkpoints, self.device, on_progress, may_keep_weights=True)

    def _measure_within(
        self, validation: Validation, footprint: Footprint, advance: Callable[[float], None]
    ) -> Measurement:
        placing = self.device, footprint.resident, footprint.prefetch_bytes
        theirs = load_model(self.reference, *placing, self.classes[0]) if self.reference else None
        ours = load_model(self.candidate, *placing, self.classes[1])
        if theirs:
            theirs.shelf = self.shelves.reference
        ours.shelf = self.shelves.candidate
        # A twin would not be watched for overflows, and a prefetcher serves one thread.
        is_single = _is_float16(self.candidate) or footprint.prefetch_bytes
        twin = None if is_single else partial(twin_of, ours)
        with _watching(ours):
            trial = Trial(theirs, ours, self.texts, validation, footprint, advance, twin)
            measured = self.probe.measure(trial)
        overflow = _overflow(ours.loader.observations.overflows)
        in_range = " It stays within float16's range." if _is_float16(self.candidate) else ""
        findings = [*overflow, *ours.unrounded_inputs(), *measured.findings]
        return replace(measured, findings=findings, account=measured.account + in_range)

    def effect_of_settings(self, validation: Validation) -> list[Finding]:
        """Runs the reference's own weights under the candidate's settings, where they fit them."""
        if self.reference is None:
            return []
        mixed = replace(
            self.reference, config=self.candidate.config, side_files=self.candidate.side_files
        )
        if _loading_failures(mixed, self.classes[1]):
            return []
        tokens = min(validation.tokens, _TOKENS_FOR_SETTINGS)
        brief = validation.model_copy(update={"tokens": tokens, "prompts": ()})
        models = replace(self, candidate=mixed, shelves=Shelves(self.shelves.reference))
        figures = models.measure(brief, lambda _: None).figures
        divergence, cosine = figures.get("max_kl_mean", 0), figures.get("min_cosine", 1)
        if not divergence <= _MAX_KL_FROM_SETTINGS:
            effect = f"a KL of {divergence:.3g}"
        elif not cosine >= _MIN_COSINE_FROM_SETTINGS:
            effect = f"a cosine of {cosine:.6f}"
        else:
            return []
        message = (
            f"The settings that differ change the model: under them, the reference's own weights "
            f"give {effect} to the reference. Restore them or, if the change is meant, make it in "
            "the reference too."
        )
        return [finding("fail", FindingCode.SETTINGS_CHANGE_OUTPUTS, message)]


def _watching(candidate: Model) -> AbstractContextManager[None]:
    if not _is_float16(candidate.checkpoint):
        return nullcontext()
    return watching_float16_range(candidate.module, candidate.loader.observations.note_overflow)


def _is_float16(checkpoint: Checkpoint) -> bool:
    """Goes by the config's dtype, or by the tensors' if it names none, as loaders do."""
    if checkpoint.setting("dtype") or checkpoint.setting("torch_dtype"):
        return model_dtype(checkpoint) == F16
    return any(tensor.dtype == F16 for tensor in checkpoint.tensors.values())


def _overflow(peaks: dict[str, float]) -> list[Finding]:
    if not peaks:
        return []
    module, peak = next(iter(peaks.items()))
    message = (
        f"In {module} an activation reaches {peak:.3g}, and float16 ends at 65504, so in float16 "
        "the model gives Inf or NaN; use bfloat16."
    )
    return [finding("fail", FindingCode.FLOAT16_OVERFLOW, message)]
