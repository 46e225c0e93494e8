"""Runs the stage `round`, whose units take up each other's progress one after another."""

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.job import StageName
from weighbridge.contract.report import CalibrationRecord, RoundedLayer
from weighbridge.families.experts import expert_stack_of
from weighbridge.runner.faults import CannotRun
from weighbridge.stages import workspace
from weighbridge.stages.calibrate import weights_in
from weighbridge.stages.conversion import cannot_calibrate
from weighbridge.stages.mixing import MixSearch
from weighbridge.stages.protocol import OnProgress, Results, Schedule, UnitResult
from weighbridge.stages.rounded import RoundProgress, load_lists, save_list
from weighbridge.stages.sections import CODE_HASH
from weighbridge.stages.state import JobState
from weighbridge.storage.locations import open_folder


def round_unit(
    state: JobState, index: int, results: Results, on_progress: OnProgress
) -> UnitResult:
    tasks, progress = state.summary.tasks, RoundProgress()
    if index != 1:
        saved = workspace.load(
            state.job, results[StageName.ROUND][index - 1 if index else len(tasks)]
        )
        if saved.pop("code_hash") != CODE_HASH:
            raise WeighbridgeError(
                ErrorCode.VERSION_MISMATCH,
                "another version of Weighbridge began this rounding; run one version on all "
                "workers, and retry the job",
            )
        progress = RoundProgress.model_validate(saved)
    for name in progress.spent_files:
        open_folder(state.job.workspace).purge(name)
    progress = progress.model_copy(update={"spent_files": []})
    if index == 0:
        return _finish(state, progress)
    task = tasks[index - 1]
    if not progress.is_search_over:
        from weighbridge.stages.round_tasks import run_task

        stages = Schedule.model_validate(results[StageName.PLAN][0]).stages
        size = next(stage for stage in stages if stage.name == StageName.ROUND).unit_bytes[index]
        try:
            progress = run_task(state, task, progress, lambda share: on_progress(int(share * size)))
        except CannotRun as obstacle:
            raise cannot_calibrate(state.request, str(obstacle)) from obstacle
    return workspace.save(state.job, progress.model_dump(mode="json") | {"code_hash": CODE_HASH})


def _finish(state: JobState, progress: RoundProgress) -> UnitResult:
    """Settles the mix, and gives each weight file the list of its rounded weights."""
    job, lists = state.job, progress.lists
    result: dict[str, object] = {}
    if state.request.has_budget:
        search = MixSearch(state, progress)
        high, lists = search.outcome()
        state = state.with_mix(high)
        result = {
            "plan": state.save(),
            "high": sorted(high),
            "mix": search.report(high).model_dump(),
        }
    rounded = {weight.name: weight for weight in load_lists(job, lists)}
    by_weight = {name: [weight] for name, weight in rounded.items()}
    for name, weight in rounded.items():  # A layout may store a block's experts as one.
        if stack := expert_stack_of(name):
            by_weight.setdefault(f"{stack}.weight", []).append(weight)
    result["by_file"] = [
        save_list(job, (each for name in weights_in(file) for each in by_weight.get(name, ())))
        for file in state.file_maps()
    ]
    layers = [
        RoundedLayer(
            name=name, tokens=found.tokens, output_error=round(found.yardstick.output_error, 6)
        )
        if (found := rounded.get(name))
        else RoundedLayer(name=name, tokens=0, output_error=None)
        for name in state.roundable()
    ]
    record = CalibrationRecord(
        rounding=state.request.rounding,
        tokens=progress.tokens,
        sampled="calibration.text_uri" not in state.inputs,
        sha256=progress.sha256,
        layers=layers,
    )
    return workspace.save(job, result | {"calibration": record.model_dump()})
