"""Runs the first unit, which pins the inputs, claims the destination and stores the plan."""

from typing import Any

from weighbridge.contract.job import StageName
from weighbridge.stages.conversion import pin_and_plan
from weighbridge.stages.destination import Destination
from weighbridge.stages.protocol import JobContext, Schedule, Stage, UnitResult
from weighbridge.stages.publish import is_uploaded
from weighbridge.stages.shares import save_shares
from weighbridge.stages.state import JobState

_ROUNDING_PASSES = 20


def plan(job: JobContext) -> UnitResult:
    state = JobState.of(job, pin_and_plan(job.request, job.allow, job.workspace))
    if job.request.target:
        Destination(job).claim(state.summary.output_names, state.summary.last_file, _uploads(state))
    shares = {} if job.request.target else save_shares(state, {})
    return state.save() | shares | Schedule(stages=_stages(state)).model_dump()


def _uploads(state: JobState) -> list[str]:
    weights = [file.name for file in state.summary.files]
    staged = map(state.stored_name, weights) if state.summary.is_staged else ()
    return [*weights, *staged, *(n for n, file in state.side_files.items() if is_uploaded(file))]


def _stages(state: JobState) -> list[Stage]:
    summary, device = state.summary, state.request.device
    source_bytes, output_bytes = summary.source_bytes, summary.output_bytes
    stages = []

    def add(name: StageName, unit_bytes: list[int], **fields: Any) -> None:
        needs_gpu = device == "gpu" and name not in (StageName.STORE, StageName.PUBLISH)
        stages.append(Stage(name=name, unit_bytes=unit_bytes, needs_gpu=needs_gpu, **fields))

    # Only the stages that run a model prefer a GPU. Reading, hashing and writing bound the others.
    def add_model_stage(name: StageName) -> None:
        sides = summary.divisions[name].lane_sides if name in summary.divisions else []
        add(
            name,
            summary.model_unit_bytes(name),
            prefers_gpu=device == "auto",
            lanes=len(sides),
            early_lanes=[lane for lane, side in enumerate(sides) if side == "reference"],
        )

    if state.request.needs_calibration:
        add_model_stage(StageName.CALIBRATE)
    if tasks := summary.tasks:
        # Running a model is far slower than converting it. Later trials may have nothing to do.
        shares = [task.seconds / 4**task.trial for task in tasks]
        weights = [int(_ROUNDING_PASSES * source_bytes * share / sum(shares)) for share in shares]
        add(StageName.ROUND, [0, *weights], prefers_gpu=device == "auto", lanes=1)
    if files := summary.files:
        add(StageName.CONVERT, [file.size * source_bytes // output_bytes for file in files])
        add(StageName.STORE, [0])
    if summary.level != "none":
        units, total = summary.check_units, (state.reference or state.source).stored_bytes
        by_file = [file.size * total // output_bytes for file in files]
        add(StageName.CHECK, by_file or [total // units] * units)
    if summary.level == "generation":
        add_model_stage(StageName.GENERATE)
    add(StageName.PUBLISH, [0])
    return stages
