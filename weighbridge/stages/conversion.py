"""Plans all that a job will do from its request and its inputs' headers, or refuses the job."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.side_files import has_tokenizer
from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError, RequestError, about_field
from weighbridge.contract.file_names import CARD_NAME, MANIFEST_NAME, REPORT_NAME
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding, finding_of_error
from weighbridge.contract.job import Action, Plan, PlannedFile, StageName, TensorFate
from weighbridge.contract.request import Calibration, JobRequest
from weighbridge.contract.runtimes import Runtime
from weighbridge.families.catalog import architecture_of, generates_tokens, is_diffusers
from weighbridge.families.class_facts import facts_of
from weighbridge.families.drafts import draft_tensors
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.language_part import is_language_part, language_part
from weighbridge.formats.registry import design_output, edited_for, merge_adapter, read_checkpoint
from weighbridge.rounding.notes import planning_notes
from weighbridge.rounding.schedule import Task, expected_seconds, schedule
from weighbridge.runner.parts import Division, Side, divide
from weighbridge.runner.texts import BATCH_TOKENS, read_texts
from weighbridge.runtimes.choosing import assess_plan, choose_options
from weighbridge.runtimes.findings import runtime_findings, unfit_for
from weighbridge.runtimes.forms import planned_form, stored_form
from weighbridge.runtimes.table import Assessment, assess_all
from weighbridge.stages.destination import Destination
from weighbridge.stages.manifest import require_unmerged
from weighbridge.stages.model_card import with_card_renamed
from weighbridge.stages.protocol import JobContext
from weighbridge.storage.files import File
from weighbridge.storage.locations import is_local, require_text
from weighbridge.storage.parallel import map_in_threads
from weighbridge.storage.snapshot import Snapshot, take_snapshot
from weighbridge.writing.blueprint import Blueprint

Level = Literal["generation", "weights", "none"]

CHECK_UNIT_BYTES = 1_000_000_000
_MAX_CHECK_UNITS = 500
_NO_OUTPUT = Blueprint(files=[], config=None, fates=[], small_files={}, format="none")

Inputs = Mapping[str, Snapshot]
"""Inputs map each of the request's fields that names a location to its snapshot."""


class Summary(Document):
    """A summary holds what every unit knows of its plan. It does not grow with the tensors."""

    level: Level
    source_format: str
    source_bytes: int
    is_source_whole: bool
    has_reference: bool
    files: list[PlannedFile]
    output_names: list[str]
    is_staged: bool
    """The weight files wait under other names until the verdict."""
    last_file: str
    """This file is written last, so its presence means that all is published."""
    check_units: int
    needs_dequantize: bool = False
    divisions: dict[str, Division] = {}  # noqa: RUF012 - pydantic copies defaults
    """These stages run a model that is too large for one unit."""
    tasks: list[Task] = []  # noqa: RUF012
    """The units of the stage `round` do these, but for unit 0."""

    def model_unit_bytes(self, stage: str) -> list[int]:
        """Returns each unit's share of the progress, for a stage that runs a model."""
        division = self.divisions.get(stage)
        units = 1 + (len(division.parts()) if division else 0)
        return [self.source_bytes // units] * units

    @property
    def output_bytes(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Conversion:
    """A job's whole plan is a pure function of its request and its pinned inputs."""

    request: JobRequest
    """This has the options that were chosen for its runtime."""
    inputs: Inputs
    source: Checkpoint
    reference: Checkpoint | None
    blueprint: Blueprint
    """The blueprint is empty for a job that only validates."""

    level: Level
    findings: Sequence[Finding]
    assessments: Sequence[Assessment] = ()
    tasks: Sequence[Task] = ()
    unadapted: Checkpoint | None = None
    """This is the source before its adapter was merged in."""

    def runtimes(self, destination: str | None) -> list[Runtime]:
        is_changed = "config_from" in self.inputs or "adapter" in self.inputs
        is_whole = not self.inputs["source"].named and not is_changed
        folder = destination if self.request.target else self.source.uri if is_whole else None
        local = folder if folder and is_local(folder) else None
        return [each.to_runtime(local) for each in self.assessments]

    @property
    def needs_dequantize(self) -> bool:
        """Returns whether the snippet has transformers decode the weights as it loads them."""
        rules = (rule for each in self.assessments for rule in each.rules)
        return any("dequantize" in (rule.argument or "") for rule in rules)

    @property
    def rounded_inputs(self) -> list[str]:
        """Returns the weights whose inputs the request's runtime may round of its own accord."""
        wanted = (each for each in self.assessments if each.name == self.request.runtime)
        kinds = {rule.rounds for each in wanted for rule in each.rules}
        stored = (name for name, t in self.source.tensors.items() if t.encoding.quantized)
        weights = self.blueprint.quantized if self.request.target else stored
        if "inputs" in kinds:
            return list(weights)
        return list(filter(expert_stack_of, weights)) if "experts' inputs" in kinds else []

    @property
    def side_files(self) -> dict[str, File]:
        if self.request.target is None:
            return {}
        ours = {*self.blueprint.small_files, *(file.name for file in self.blueprint.files)}
        return with_card_renamed({n: f for n, f in self.source.side_files.items() if n not in ours})

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for file in self.blueprint.files:
            # This is `repr((name, segments))`, as every release hashes it, but piece by piece.
            digest.update(f"({file.name!r}, [".encode())
            for place, segment in enumerate(zip(file.map.tensors, file.map.sizes, strict=True)):
                digest.update(f"{', ' if place else ''}{segment!r}".encode())
            digest.update(b"])")
        return digest.hexdigest()

    def summary(self) -> Summary:
        blueprint, source = self.blueprint, self.source
        weights = [file.name for file in blueprint.files]
        last_file = MANIFEST_NAME if blueprint.config is None else CONFIG_NAME
        ours = [CARD_NAME, REPORT_NAME, MANIFEST_NAME]
        small = [*self.side_files, *blueprint.small_files, *ours, last_file]
        units_by_size = min(_MAX_CHECK_UNITS, 1 + source.stored_bytes // CHECK_UNIT_BYTES)
        return Summary(
            level=self.level,
            source_format=source.format,
            source_bytes=source.stored_bytes,
            is_source_whole=source.rules.holds_whole_model,
            has_reference=self.reference is not None,
            files=[PlannedFile(name=file.name, size=file.size) for file in blueprint.files],
            output_names=list(dict.fromkeys(weights + small)),
            is_staged=blueprint.loads_without_config or blueprint.config is None,
            last_file=last_file,
            check_units=len(weights) or units_by_size,
            needs_dequantize=self.needs_dequantize,
            divisions={stage: division for stage, division in self._divisions() if division},
            tasks=list(self.tasks),
        )

    def _divisions(self) -> Iterator[tuple[str, Division | None]]:
        request = self.request
        if request.needs_calibration:
            tokens = (request.calibration or Calibration()).tokens
            if "calibration.text_uri" not in self.inputs:
                tokens = min(tokens, BATCH_TOKENS)  # Our own text is about so long.
            yield StageName.CALIBRATE, divide(self.source, tokens, ["source"])
        if self.level == "generation":
            sides: list[Side] = ["reference", "candidate"] if self.reference else ["candidate"]
            if self.reference and self.rounded_inputs:
                sides.append("rounded")
            if self.reference and self.unadapted:
                sides.append("unadapted")
            yield StageName.GENERATE, divide(self.source, request.validation.tokens, sides)

    def to_plan(self) -> Plan:
        quantized = {fate.name for fate in self.blueprint.fates if fate.action is Action.QUANTIZE}
        taken = sum(t.stored_bytes for name, t in self.source.tensors.items() if name in quantized)
        summary, runtimes = self.summary(), self.runtimes(self.request.destination)
        return Plan(
            source=self.source.uri,
            source_format=summary.source_format,
            source_bytes=summary.source_bytes,
            output_bytes=summary.output_bytes if self.request.target else None,
            quantized_share=round(taken / max(summary.source_bytes, 1), 4),
            tensor_parallel_sizes=self.blueprint.tensor_parallel_sizes,
            files=summary.files,
            side_files=list(self.side_files),
            tensors=[TensorFate(**fate._asdict()) for fate in self.blueprint.fates],
            findings=[*unfit_for(self.request.runtime, runtimes), *self.findings],
            runtimes=runtimes,
            rounding_seconds=expected_seconds(self.tasks) if self.tasks else None,
        )


def plan_request(request: JobRequest, allow: Sequence[str] | None = None) -> Plan:
    """Returns the plan, or raises what the job would meet at its start."""
    plan = pin_and_plan(request, allow).to_plan()
    if request.destination:
        job = JobContext(
            id="plan", request=request, destination=request.destination, workspace="", allow=allow
        )
        with about_field("destination"):
            Destination(job).require_claimable()
    return plan


def pin_and_plan(
    request: JobRequest, allow: Sequence[str] | None, workspace: str | None = None
) -> Conversion:
    inputs = {}
    for field, location in request.locations().items():
        if field != "destination":
            with about_field(field):
                inputs[field] = take_snapshot(field, location, allow, workspace)
    with about_field("source", CheckpointError), about_field("target", RequestError):
        conversion = plan_conversion(request, inputs)
    if request.target:
        _require_copyable(inputs["source"], conversion.side_files)
    return conversion


def plan_conversion(
    request: JobRequest, inputs: Inputs, high: Set[str] | None = None
) -> Conversion:
    """`high` has the groups to which a mix gives 8 bits, once those have been measured."""
    reference, as_stored = None, request.keeps_stored_names
    if "reference" in inputs:
        with about_field("reference"):
            reference = read_checkpoint(inputs["reference"], None, as_stored)
    try:
        with about_field("source"):
            source = read_checkpoint(inputs["source"], inputs.get("config_from"), as_stored)
    except CheckpointError as error:
        if request.target or error.code != ErrorCode.INCONSISTENT_CHECKPOINT:
            raise
        # To a job that only validates, a checkpoint that contradicts itself is an answer.
        unread = Checkpoint(inputs["source"].uri, "unreadable", None, {}, {})
        findings = [finding_of_error(error)]
        return Conversion(request, inputs, unread, None, _NO_OUTPUT, "weights", findings)
    blueprint, first_notes, unadapted = _NO_OUTPUT, [], None
    if "adapter" in inputs:
        with about_field("adapter"):
            require_unmerged(inputs["source"], inputs["adapter"])
            source, base = merge_adapter(source, inputs["adapter"], "config_from" in inputs)
        # The adapter's effect is a distance from the merged model, which another reference is not.
        unadapted = None if reference else base
    if reference and is_language_part(source, reference):
        reference, first_notes = language_part(reference, source), [_lacks_towers(source)]
    if target := request.target:
        edited = edited_for(target, source)
        blueprint = design_output(edited, target, request.runtime, high)
        form = planned_form(edited, target, blueprint)
        answer = request.runtime and assess_plan(request.runtime, edited, target, blueprint)
        if answer and answer.status != "loads":
            can_calibrate = _calibration_obstacle(source) is None
            target, chosen = choose_options(answer, source, target, can_calibrate)
            request = request.model_copy(update={"target": target})
            blueprint = design_output(edited, target, request.runtime, high)
            form = planned_form(edited, target, blueprint)
            first_notes.append(chosen)
        source = edited
        reference = edited_for(target, reference) if reference else source
    else:
        form = stored_form(source, inputs["source"].files)
    runs_source = request.needs_calibration or request.needs_rounding
    if runs_source and (obstacle := _calibration_obstacle(source)):
        raise cannot_calibrate(request, obstacle)
    level, notes = _choose_level(request, source, reference or source)
    texts = {field: read_texts(field, inputs[field]) for field in inputs if "text_uri" in field}
    has_work = request.has_budget or (request.needs_rounding and blueprint.roundable)
    tasks = list(schedule(request, source)) if has_work else []
    notes += planning_notes(request, tasks, texts)
    notes += _draft_notes(source, blueprint) if level != "none" else []
    assessments = assess_all(form)
    of_runtimes = runtime_findings(assessments, request.runtime)
    findings = [*source.findings, *first_notes, *blueprint.findings, *of_runtimes, *notes]
    return Conversion(
        request,
        inputs,
        source,
        reference,
        blueprint,
        level,
        findings,
        assessments,
        tasks,
        unadapted,
    )


def _draft_notes(source: Checkpoint, blueprint: Blueprint) -> Iterator[Finding]:
    dropped = {fate.name for fate in blueprint.fates if fate.action is Action.DROP}
    if drafts := draft_tensors(source) - dropped:
        message = (
            f"The draft layers' {len(drafts)} tensors, such as {min(drafts)}, are checked but not "
            "run. Drafts change only a server's speed, and never what the model answers."
        )
        yield finding("info", FindingCode.DRAFTS_NOT_RUN, message)


def _lacks_towers(source: Checkpoint) -> Finding:
    return finding(
        "warn" if source.rules.holds_whole_model else "info",
        FindingCode.LANGUAGE_MODEL_ONLY,
        f"{source.uri} is only the reference's language model, and was compared with that.",
    )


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
    """Returns what already the files' names show to be missing, as a clause."""
    for checkpoint in (source, reference):
        if checkpoint.config is None:
            return f"{checkpoint.uri} has no {CONFIG_NAME}"
    if _takes_text(reference) and not any(has_tokenizer(c.side_files) for c in (source, reference)):
        return f"{source.uri} has no tokenizer"
    return None


def _calibration_obstacle(source: Checkpoint) -> str | None:
    if source.config is not None and not generates_tokens(source):
        return f"{source.uri} is not a causal language model"
    return _generation_obstacle(source, source)


def _takes_text(checkpoint: Checkpoint) -> bool:
    if generates_tokens(checkpoint) and architecture_of(checkpoint):
        return True
    if facts := facts_of(checkpoint):
        return facts.main_input == "input_ids"
    return not is_diffusers(checkpoint) and "preprocessor_config.json" not in checkpoint.side_files


def cannot_calibrate(request: JobRequest, obstacle: str) -> RequestError:
    need, options = "static scales come", "`activations: static` and `kv_cache`"
    if request.needs_rounding:
        need, options = "this rounding comes", "`rounding`, `max_size` and `max_kl`"
    return RequestError(
        ErrorCode.CANNOT_CALIBRATE,
        f"target: {need} from running the model, which cannot be done, as {obstacle}; "
        f"leave out {options}",
    )


def skip_generation(request: JobRequest, obstacle: str) -> Finding:
    """Raises if generation was asked for by name."""
    if request.validation.level == "generation":
        raise RequestError(
            ErrorCode.CANNOT_GENERATE,
            f"validation.level: the model cannot be run, as {obstacle}; use `weights` or `auto`",
        )
    return finding("info", FindingCode.GENERATION_SKIPPED, f"The model was not run, as {obstacle}.")


def _require_copyable(source: Snapshot, side_files: Mapping[str, File]) -> None:
    """Raises now for a file that would otherwise stop the job as it publishes."""
    # The manifest lists all of a folder's files, or else those that were taken.
    for file in [*side_files.values(), *(() if source.named else source.files.values())]:
        require_text("source", file.uri)
    remote = any(file.remote for file in side_files.values())
    map_in_threads(lambda file: file.require_readable(), side_files.values(), remote)


def pinned_files(inputs: Inputs) -> dict[str, File]:
    """Returns every file of the inputs, under a key that is the same in all processes."""
    return {
        f"{field}/{name}": file
        for field, snapshot in inputs.items()
        for name, file in snapshot.files.items()
    }


def inputs_to_json(inputs: Inputs) -> dict[str, Any]:
    return {field: snapshot.to_json() for field, snapshot in inputs.items()}
