"""Measures the activations from which static scales are made."""

import math
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError, RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.job import Action, StageName
from weighbridge.families.drafts import draft_tensors
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.kv_cache import attention_of, kv_key
from weighbridge.families.roles import Role, kind_of, module_of, role_of, without_prefix
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.parts import Part
from weighbridge.stages import workspace
from weighbridge.stages.conversion import cannot_calibrate
from weighbridge.stages.lanes import EarlierWork, WorkspaceShelf, handovers_to, run_lane_unit
from weighbridge.stages.protocol import OnProgress, Results, UnitResult
from weighbridge.stages.sections import StoredSections, save_sections
from weighbridge.stages.state import JobState
from weighbridge.writing.engine import FileMap

if TYPE_CHECKING:
    from weighbridge.runner.calibration import Calibrator

Peaks = dict[str, float]


class Calibrated(Document):
    peaks: Peaks = {}  # noqa: RUF012 - pydantic copies defaults
    findings: list[Finding] = []  # noqa: RUF012


def calibrate(state: JobState, index: int, results: Results, on_progress: OnProgress) -> UnitResult:
    if index:
        run_part = partial(_run_part, state, on_progress)
        return run_lane_unit(state, StageName.CALIBRATE, index, results, on_progress, run_part)
    source, wanted = state.source, _names_to_measure(state)
    with_head = any(role_of(source.tensors[n]) is Role.HEAD for n in wanted if n in source.tensors)
    earlier = EarlierWork(
        state, "source", handovers_to(StageName.CALIBRATE, 0, results), on_progress
    )
    with _calibrator(state, earlier, on_progress, is_checked=False) as calibrator:
        peaks, tokens = calibrator.measure_peaks(with_head)
    if broken := next((name for name, peak in peaks.items() if not math.isfinite(peak)), None):
        raise CheckpointError(
            ErrorCode.NON_FINITE_ACTIVATION,
            f"the input of {module_of(broken)} holds NaN or Inf; the source is broken at or "
            "before this layer, so export it again",
        )
    note = finding("info", FindingCode.CALIBRATED, f"Calibrated on {tokens} tokens.")
    unreached = [name for name in wanted if name not in peaks]
    of_peers, findings = _peaks_of_peers(unreached, peaks, draft_tensors(source))
    found = {name: peaks[name] for name in wanted if name in peaks}
    calibrated = Calibrated(peaks=found | of_peers, findings=[note, *findings])
    table = save_sections(state.job, _peaks_by_file(state, calibrated.peaks), {})
    by_file = {"by_file": workspace.save(state.job, table)}
    return workspace.save(state.job, calibrated.model_dump(mode="json")) | by_file


def _run_part(
    state: JobState, on_progress: OnProgress, part: Part, earlier: EarlierWork, made: WorkspaceShelf
) -> bool:
    with _calibrator(state, earlier, on_progress, is_checked=part.run > 0) as calibrator:
        return calibrator.run_part(part, made)


@contextmanager
def _calibrator(
    state: JobState, earlier: EarlierWork, on_progress: OnProgress, is_checked: bool
) -> Iterator["Calibrator"]:
    from weighbridge.quality.model_run import require_language_model
    from weighbridge.runner.calibration import Calibrator
    from weighbridge.runner.session import torch_session

    advance = state.in_source_bytes(StageName.CALIBRATE, on_progress)
    try:
        with torch_session():
            if not is_checked:
                require_language_model(state.source)
            texts = state.texts("calibration.text_uri")
            yield Calibrator(state.source, texts, state.request, earlier, advance)
    except CannotRun as obstacle:
        raise cannot_calibrate(state.request, str(obstacle)) from obstacle


def load_calibration(state: JobState, results: Results) -> Calibrated:
    if StageName.CALIBRATE not in results:
        return Calibrated()
    return Calibrated.model_validate(workspace.load(state.job, results[StageName.CALIBRATE][0]))


def load_peaks(state: JobState, index: int, results: Results) -> Peaks:
    """Returns at least those peaks that the weight file of this number needs."""
    saved = results.get(StageName.CALIBRATE, [{}])[0].get("by_file")
    if saved and (stored := StoredSections.open(state.job, workspace.load(state.job, saved), {})):
        [peaks] = stored[str(index)]
        return dict(peaks)
    return load_calibration(state, results).peaks


def weights_in(file: FileMap) -> list[str]:
    """Returns the weight's name for each module of which the file holds a tensor."""
    return list(dict.fromkeys(f"{name.rpartition('.')[0]}.weight" for name in file.tensors if name))


def _peaks_by_file(state: JobState, peaks: Peaks) -> dict[str, list[Peaks]]:
    """Gives each file the peaks of the layers that it holds, and those of the KV cache."""
    of_cache = {key: peak for key, peak in peaks.items() if key not in state.source.tensors}
    by_file = {}
    for index, file in enumerate(state.file_maps()):
        weights = weights_in(file)
        by_file[str(index)] = [of_cache | {name: peaks[name] for name in weights if name in peaks}]
    return by_file


def _names_to_measure(state: JobState) -> list[str]:
    wanted = []
    if state.request.calibrates_inputs:
        wanted += [name for name, action in state.actions().items() if action is Action.QUANTIZE]
    if state.request.calibrates_kv_cache:
        drafts = draft_tensors(state.source)
        own = (tensor for name, tensor in state.source.tensors.items() if name not in drafts)
        layers = filter(None, map(attention_of, own))
        wanted += [kv_key(layer, part) for _, layer in layers for part in "kv"]
    return wanted


def _peers_of(name: str) -> list[tuple[str | None, str]]:
    """Returns the keys of a layer's peers, the nearest first."""
    kind = kind_of(name)
    return [(expert_stack_of(name), kind), (None, kind), (None, kind_of(without_prefix(name)))]


def _peaks_of_peers(
    unreached: Sequence[str], peaks: Peaks, drafts: Set[str]
) -> tuple[Peaks, list[Finding]]:
    """Gives each layer its peers' largest peak: a large scale costs little, a small one clips."""
    largest: dict[tuple[str | None, str], float] = {}
    for name, peak in peaks.items():
        for peers in _peers_of(name):
            largest[peers] = max(peak, largest.get(peers, 0))
    of_peers = {}
    for name in unreached:
        # A draft layer never runs. Of all scales, the largest is the least likely to clip.
        otherwise = max(peaks.values(), default=None) if name in drafts else None
        found = next((largest[peers] for peers in _peers_of(name) if peers in largest), otherwise)
        if found is None:
            raise RequestError(
                ErrorCode.CANNOT_CALIBRATE,
                f"{module_of(name)} never ran, and nor did any layer like it, so it has no scale; "
                "add it to `target.skip`, or ask for no static scales",
            )
        of_peers[name] = found
    if not (unreached := [name for name in unreached if name not in drafts]):
        return of_peers, []
    message = (
        f"No token reached {len(unreached)} layers, such as {module_of(unreached[0])}. Each got "
        "the largest scale among its peers; a longer `calibration.text_uri` may reach them."
    )
    return of_peers, [finding("warn", FindingCode.NOT_CALIBRATED, message, unreached[0])]
