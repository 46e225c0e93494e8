"""What a unit rebuilds from the ledger's results: the plan, and the output as it is stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.errors import WeighbridgeError
from weighbridge.formats.documents import json_bytes
from weighbridge.formats.registry import read_checkpoint
from weighbridge.inputs import inputs_from_json
from weighbridge.planning import Conversion, plan_conversion
from weighbridge.quality.pairing import Pair, pair_tensors
from weighbridge.quality.shares import equal_shares, shares_by_file
from weighbridge.report import Finding
from weighbridge.stages import workspace
from weighbridge.stages.claims import staged_name
from weighbridge.stages.protocol import PLAN, JobContext, Results
from weighbridge.storage.files import PRIVATE_FOLDER, File, MemoryFile
from weighbridge.storage.locations import open_folder
from weighbridge.storage.snapshot import Snapshot

CALIBRATE, CONVERT, STORE, CHECK, GENERATE = "calibrate", "convert", "store", "check", "generate"

T = TypeVar("T")


@dataclass(frozen=True)
class StoredOutput:
    checkpoint: Checkpoint
    pairs: list[Pair]
    findings: list[Finding]
    weight_files: dict[str, File]
    """Those that `checkpoint` reads."""

    shares: list[list[Pair]]
    """The pairs that each unit of the check weighs."""


class JobState:
    """Kept from one unit to the next, so that a process reads each header of a job once."""

    def __init__(self, job: JobContext, conversion: Conversion) -> None:
        self.job = job
        self.conversion = conversion
        self.folder = open_folder(job.destination)
        self._output: tuple[Any, StoredOutput] | None = None
        self._derived: dict[Callable[..., Any], Any] = {}

    @classmethod
    def restore(cls, job: JobContext, results: Results) -> "JobState":
        planned = workspace.load(job, results[PLAN][0])
        conversion = plan_conversion(
            job.request, inputs_from_json(planned["inputs"], job.workspace)
        )
        if conversion.fingerprint() != planned["fingerprint"]:
            raise WeighbridgeError(
                "version_mismatch",
                "this worker plans the job differently from the one that began it; run one "
                "version of Weighbridge on all workers, and submit the job again",
            )
        return cls(job, conversion)

    def once(self, derive: Callable[["JobState", Results], T], results: Results) -> T:
        """For what every unit of one stage derives from the earlier stages, which are settled."""
        if derive not in self._derived:
            self._derived[derive] = derive(self, results)
        return cast(T, self._derived[derive])

    def stored_name(self, name: str) -> str:
        return staged_name(name) if self.conversion.is_staged else name

    def weight_files(self) -> dict[str, File]:
        """Those that are in the destination now, by their final names."""
        if not self.conversion.blueprint.files:
            return {}
        listing = self.folder.list(PRIVATE_FOLDER if self.conversion.is_staged else "")
        entries = {entry.name: entry for entry in listing.files}
        return {
            file.name: self.folder.open(entries[self.stored_name(file.name)])
            for file in self.conversion.blueprint.files
            if self.stored_name(file.name) in entries
        }

    def documents(self, results: Results) -> dict[str, bytes]:
        """The index, the config and the like, which wait for the verdict."""
        return self.once(JobState._make_documents, results)

    def _make_documents(self, results: Results) -> dict[str, bytes]:
        blueprint = self.conversion.blueprint
        notes: dict[str, Any] = {}
        for written in workspace.load_all(self.job, results[CONVERT]):
            notes |= written["notes"]
        documents = {name: make(notes) for name, make in blueprint.documents.items()}
        if blueprint.config is not None:
            documents[CONFIG_NAME] = json_bytes(blueprint.config)
        return documents

    def read_back(self, results: Results, weight_files: dict[str, File]) -> StoredOutput:
        """Opens the output as its consumer will, with the pending files laid over it."""
        versions = [file.entry for file in weight_files.values()]
        if self._output is None or self._output[0] != versions:
            conversion, stored = self.conversion, self.conversion.source
            if conversion.request.target:
                pending = {n: MemoryFile(n, data) for n, data in self.documents(results).items()}
                files = conversion.side_files | weight_files | pending
                stored = read_checkpoint(Snapshot(self.folder.uri, files))
            actions = {fate.name: fate.action for fate in conversion.blueprint.fates}
            reference = conversion.reference or stored
            pairs, findings = pair_tensors(reference, conversion.source, stored, actions)
            if planned := conversion.blueprint.files:
                shares = shares_by_file(pairs, planned)
            else:
                shares = equal_shares(pairs, conversion.check_units)
            self._output = versions, StoredOutput(stored, pairs, findings, weight_files, shares)
        return self._output[1]
