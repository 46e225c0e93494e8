"""Gives a unit the sections of the plan that it asks for, and the stored output."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.json_files import fixed_json
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.findings import Finding
from weighbridge.contract.job import Action, StageName
from weighbridge.contract.request import JobRequest
from weighbridge.contract.runtimes import Runtime
from weighbridge.formats.registry import read_checkpoint
from weighbridge.quality.pairing import Pair, pair_tensors
from weighbridge.runner.texts import Text, calibration_text, evaluation_text, read_texts
from weighbridge.stages import workspace
from weighbridge.stages.claims import staged_name
from weighbridge.stages.conversion import (
    Conversion,
    Inputs,
    Summary,
    inputs_to_json,
    pinned_files,
    plan_conversion,
)
from weighbridge.stages.protocol import JobContext, OnProgress, Results, UnitResult
from weighbridge.stages.rounded import round_result
from weighbridge.stages.sections import StoredSections, save_sections
from weighbridge.storage.files import PRIVATE_FOLDER, File, MemoryFile
from weighbridge.storage.locations import is_local, open_folder
from weighbridge.storage.parallel import Pool
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.snapshot import Snapshot
from weighbridge.writing.engine import FileMap, Segments
from weighbridge.writing.grids import Roundable


@dataclass
class JobState:
    """A state lives for one unit, and fetches a section of the plan only when it is asked for."""

    job: JobContext
    inputs: Inputs
    fingerprint: str
    summary: Summary
    _sections: Mapping[str, Iterable[Any]]
    _cache: ReadCache | None = None
    """The inputs and the output share this cache, so that its limit holds for the whole unit."""

    def __post_init__(self) -> None:
        self.folder = open_folder(self.job.destination, cache=self._cache)

    @classmethod
    def of(cls, job: JobContext, conversion: Conversion, cache: ReadCache | None = None) -> Self:
        blueprint = conversion.blueprint
        config = {} if blueprint.config is None else {CONFIG_NAME: fixed_json(blueprint.config)}
        sections: dict[str, Any] = {
            "source": conversion.source,
            "actions": {fate.name: fate.action for fate in blueprint.fates},
            "side files": conversion.side_files,
            "small files": {**blueprint.small_files, **config},
            "findings": conversion.findings,
            "details": blueprint.details,
            "runtimes": conversion.runtimes(job.destination),
            "snippets": {r.name: r.snippet for r in conversion.runtimes(None) if r.snippet},
        }
        if job.request.runtime:
            sections["target"] = conversion.request.target
            sections["rounded inputs"] = conversion.rounded_inputs
        if conversion.tasks:
            sections["roundable"] = blueprint.roundable
        if job.request.adapter:
            sections["unadapted"] = conversion.unadapted
        if job.request.reference:
            sections["reference"] = conversion.reference
        for index, file in enumerate(blueprint.files):
            sections |= {f"segments {index}": file.segments, f"map {index}": file.map}
        series = {name: [value] for name, value in sections.items()}
        summary = conversion.summary()
        return cls(job, conversion.inputs, conversion.fingerprint(), summary, series, cache)

    def save(self) -> UnitResult:
        # Tokenizer files that a reader has rebuilt are in no snapshot.
        side_files = (f for c in (self.source, self.reference) if c for f in c.side_files.values())
        in_memory = dict.fromkeys(file for file in side_files if isinstance(file, MemoryFile))
        rebuilt = {str(number): file for number, file in enumerate(in_memory)}
        planned = {
            "inputs": inputs_to_json(self.inputs),
            "fingerprint": self.fingerprint,
            "summary": self.summary.model_dump(mode="json"),
            "parts": save_sections(self.job, self._sections, pinned_files(self.inputs) | rebuilt),
        }
        return workspace.save(self.job, planned)

    @classmethod
    def restore(cls, job: JobContext, results: Results, cache: ReadCache | None = None) -> Self:
        """Opens the stored plan or, if another version has stored it, plans the job again."""
        rounded = round_result(job, results)  # A mix is planned again once it has been measured.
        planned = workspace.load(job, rounded.get("plan") or results[StageName.PLAN][0])
        inputs = {
            field: Snapshot.from_json(pinned, job.workspace, cache)
            for field, pinned in planned["inputs"].items()
        }
        if sections := StoredSections.open(job, planned.get("parts"), pinned_files(inputs)):
            summary = Summary.model_validate(planned["summary"])
            return cls(job, inputs, planned["fingerprint"], summary, sections, cache)
        high = set(rounded["high"]) if "plan" in rounded else None
        state = cls.of(job, plan_conversion(job.request, inputs, high), cache)
        if state.fingerprint != planned["fingerprint"]:
            raise WeighbridgeError(
                ErrorCode.VERSION_MISMATCH,
                "this worker plans the job differently from the one that began it; run one "
                "version of Weighbridge on all workers, and submit the job again",
            )
        return state

    def _section(self, name: str) -> Any:
        [value] = self._sections[name]
        return value

    @cached_property
    def request(self) -> JobRequest:
        """Returns the request with the options that were chosen for its runtime."""
        asked = self.job.request
        return (
            asked.model_copy(update={"target": self._section("target")}) if asked.runtime else asked
        )

    @cached_property
    def source(self) -> Checkpoint:
        return cast(Checkpoint, self._section("source"))

    @cached_property
    def reference(self) -> Checkpoint | None:
        if self.request.reference:
            return cast(Checkpoint | None, self._section("reference"))
        return self.source if self.summary.has_reference else None

    def unadapted(self) -> Checkpoint | None:
        return cast(Checkpoint | None, self._section("unadapted")) if self.request.adapter else None

    @cached_property
    def side_files(self) -> dict[str, File]:
        return cast(dict[str, File], self._section("side files"))

    def actions(self) -> dict[str, Action]:
        """Returns what the job does to each of the source's tensors."""
        return cast(dict[str, Action], self._section("actions"))

    def findings(self) -> Sequence[Finding]:
        return cast(Sequence[Finding], self._section("findings"))

    def runtimes(self) -> Sequence[Runtime]:
        return cast(Sequence[Runtime], self._section("runtimes"))

    def snippets(self) -> Mapping[str, str]:
        """Returns how each runtime loads the result, in words that hold on any machine."""
        return cast(Mapping[str, str], self._section("snippets"))

    def rounded_inputs(self) -> Sequence[str]:
        return cast(Sequence[str], self._section("rounded inputs")) if self.request.runtime else ()

    def roundable(self) -> Mapping[str, Roundable]:
        return cast(Mapping[str, Roundable], self._section("roundable"))

    def with_mix(self, high: Set[str]) -> "JobState":
        """Returns the state of the plan in which these groups have 8 bits."""
        state = self.of(self.job, plan_conversion(self.job.request, self.inputs, high), self._cache)
        # The ledger has scheduled the first plan's units.
        state.summary = state.summary.model_copy(update={"divisions": self.summary.divisions})
        return state

    def details(self) -> Mapping[str, Any] | None:
        return cast(Mapping[str, Any] | None, self._section("details"))

    def segments(self, index: int) -> Segments:
        return cast(Segments, self._section(f"segments {index}"))

    def file_map(self, index: int) -> FileMap:
        return cast(FileMap, self._section(f"map {index}"))

    def file_maps(self) -> Iterator[FileMap]:
        names = (f"map {index}" for index in range(len(self.summary.files)))
        with Pool(remote=not is_local(self.job.workspace)) as pool:
            for section in pool.map(self._sections.__getitem__, names):
                yield from section

    def texts(self, field: str) -> list[Text]:
        """Returns the text that `field` names, or else our own."""
        if field in self.inputs:
            return read_texts(field, self.inputs[field])
        return [evaluation_text() if field == "validation.text_uri" else calibration_text()]

    def in_source_bytes(self, stage: str, on_progress: OnProgress) -> Callable[[float], None]:
        """Returns a function that reports each share of a unit's work as bytes of the source."""
        size = self.summary.model_unit_bytes(stage)[0]
        return lambda share: on_progress(int(share * size))

    def stored_name(self, name: str) -> str:
        return staged_name(name) if self.summary.is_staged else name

    def weight_files(self) -> dict[str, File]:
        """Returns the weight files that are in the destination now, by their final names."""
        if not self.summary.files:
            return {}
        listing = self.folder.list(PRIVATE_FOLDER if self.summary.is_staged else "")
        entries = {entry.name: entry for entry in listing.files}
        return {
            file.name: self.folder.open(entries[self.stored_name(file.name)])
            for file in self.summary.files
            if self.stored_name(file.name) in entries
        }

    def _notes(self, results: Results) -> dict[str, Any]:
        notes: dict[str, Any] = {}
        for written in workspace.load_all(self.job, results[StageName.CONVERT]):
            notes |= written["notes"]
        return notes

    def _make_small_files(self, notes: Mapping[str, Any]) -> dict[str, bytes]:
        makers: Mapping[str, Callable[[Mapping[str, Any]], bytes]] = self._section("small files")
        return {name: make(notes) for name, make in makers.items()}

    def small_files(self, results: Results) -> dict[str, bytes]:
        """Returns the index, the config and the like, which wait for the verdict."""
        return self._make_small_files(self._notes(results))

    def candidate(self, results: Results, weight_files: dict[str, File]) -> Checkpoint:
        """Opens the output as its consumer will, with the pending files laid over it."""
        if self.request.target is None:
            return self.source
        return self.candidate_of(weight_files, self._notes(results))

    def candidate_of(self, weight_files: dict[str, File], notes: Mapping[str, Any]) -> Checkpoint:
        pending = {
            name: MemoryFile(name, data) for name, data in self._make_small_files(notes).items()
        }
        return read_checkpoint(Snapshot(self.folder.uri, self.side_files | weight_files | pending))

    def pair_with_reference(self, stored: Checkpoint) -> tuple[list[Pair], list[Finding]]:
        return pair_tensors(self.reference or stored, self.source, stored, self.actions())
