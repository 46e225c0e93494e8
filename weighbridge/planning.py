"""From a request and its inputs' headers to all that the job will do. Jobs are refused here."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from weighbridge.blueprint import Blueprint
from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.errors import RequestError
from weighbridge.formats.registry import as_seen_by, design_output, read_checkpoint
from weighbridge.formats.side_files import has_tokenizer
from weighbridge.inputs import Inputs, pin_inputs
from weighbridge.job import Plan, PlannedFile
from weighbridge.quality.evaluation_text import read_text
from weighbridge.report import Finding
from weighbridge.request import JobRequest
from weighbridge.stages.protocol import MANIFEST_NAME, REPORT_NAME
from weighbridge.storage.files import File

Level = Literal["generation", "weights", "none"]


@dataclass(frozen=True)
class Conversion:
    """A pure function of the request and the pinned inputs, so each worker derives its own."""

    request: JobRequest
    inputs: Inputs
    source: Checkpoint
    reference: Checkpoint
    blueprint: Blueprint
    level: Level
    findings: Sequence[Finding]

    @property
    def side_files(self) -> dict[str, File]:
        ours = {*self.blueprint.documents, *(file.name for file in self.blueprint.files)}
        return {name: file for name, file in self.source.side_files.items() if name not in ours}

    @property
    def output_bytes(self) -> int:
        return sum(file.size for file in self.blueprint.files)

    @property
    def is_staged(self) -> bool:
        """Whether the weight files wait under other names until the verdict."""
        return self.blueprint.loads_without_config or self.blueprint.config is None

    @property
    def seal(self) -> str:
        """The file that is written last, and whose presence means that all is published."""
        return MANIFEST_NAME if self.blueprint.config is None else CONFIG_NAME

    def output_names(self) -> list[str]:
        weights = [file.name for file in self.blueprint.files]
        small = [*self.side_files, *self.blueprint.documents, REPORT_NAME, MANIFEST_NAME, self.seal]
        return list(dict.fromkeys(weights + small))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for file in self.blueprint.files:
            digest.update(repr((file.name, [(s.tensor, s.size) for s in file.segments])).encode())
        return digest.hexdigest()

    def to_plan(self) -> Plan:
        quantized = {fate.name for fate in self.blueprint.fates if fate.action == "quantize"}
        taken = sum(t.stored_bytes for name, t in self.source.tensors.items() if name in quantized)
        return Plan(
            source=self.source.uri,
            source_format=self.source.format,
            source_bytes=self.source.stored_bytes,
            output_bytes=self.output_bytes,
            quantized_share=round(taken / max(self.source.stored_bytes, 1), 4),
            tensor_parallel_sizes=self.blueprint.tensor_parallel_sizes,
            files=[PlannedFile(name=file.name, size=file.size) for file in self.blueprint.files],
            side_files=list(self.side_files),
            tensors=list(self.blueprint.fates),
            findings=list(self.findings),
        )


def plan_request(request: JobRequest, allow: Sequence[str] | None = None) -> Plan:
    return plan_conversion(request, pin_inputs(request, allow)).to_plan()


def plan_conversion(request: JobRequest, inputs: Inputs) -> Conversion:
    source = read_checkpoint(
        inputs["source"], inputs.get("config_from"), request.keeps_stored_names
    )
    source = reference = as_seen_by(request.target, source)
    if "reference" in inputs:
        reference = read_checkpoint(inputs["reference"], None, request.keeps_stored_names)
        reference = as_seen_by(request.target, reference)
    blueprint = design_output(source, request.target)
    level, notes = _choose_level(request, source, reference)
    if level == "generation":
        read_text(inputs.get("validation.text_uri"))
    findings = [*source.findings, *blueprint.findings, *notes]
    return Conversion(request, inputs, source, reference, blueprint, level, findings)


def _choose_level(
    request: JobRequest, source: Checkpoint, reference: Checkpoint
) -> tuple[Level, list[Finding]]:
    level = request.validation.level
    if level == "weights" or level == "none":
        return level, []
    if obstacle := _generation_obstacle(source, reference):
        return "weights", [skip_generation(request, obstacle)]
    return "generation", []


def _generation_obstacle(source: Checkpoint, reference: Checkpoint) -> str | None:
    for checkpoint in (source, reference):
        if checkpoint.config is None:
            return f"{checkpoint.uri} has no {CONFIG_NAME}"
        classes = str(checkpoint.setting("architectures") or checkpoint.setting("_class_name", ""))
        if classes and not any(end in classes for end in ("CausalLM", "LMHead", "Generation")):
            return f"{checkpoint.uri} is not a causal language model"
    if not has_tokenizer(source.side_files):
        return f"{source.uri} has no tokenizer"
    return None


def skip_generation(request: JobRequest, obstacle: str) -> Finding:
    """Raises if generation was asked for by name."""
    if request.validation.level == "generation":
        raise RequestError(
            "cannot_generate",
            f"validation.level: the model cannot be run, as {obstacle}; use `weights` or `auto`",
        )
    return Finding(
        severity="info",
        code="generation_skipped",
        message=f"Only the weights were checked, as {obstacle}.",
    )
