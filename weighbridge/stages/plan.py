"""The first unit: pins the inputs, claims the destination, stores the plan and names the stages."""

from weighbridge.contract.job import StageName
from weighbridge.stages.claims import staged_name
from weighbridge.stages.conversion import Conversion, plan_conversion
from weighbridge.stages.dealing import save_shares
from weighbridge.stages.destination import Destination
from weighbridge.stages.inputs import pin_inputs, require_copyable
from weighbridge.stages.protocol import JobContext, Schedule, Stage, UnitResult
from weighbridge.stages.publish import is_uploaded
from weighbridge.stages.state import JobState


def plan(job: JobContext) -> UnitResult:
    inputs = pin_inputs(job.request, job.allow, job.workspace)
    conversion = plan_conversion(job.request, inputs)
    if job.request.target:
        require_copyable(inputs["source"], conversion.side_files)
        Destination(job).claim(
            conversion.output_names(), conversion.last_file, _uploads(conversion)
        )
    state = JobState.of(job, conversion)
    shares = {} if job.request.target else save_shares(state, {})
    return state.save() | shares | Schedule(stages=_stages(conversion)).model_dump()


def _uploads(conversion: Conversion) -> list[str]:
    weights = [file.name for file in conversion.blueprint.files]
    staged = map(staged_name, weights) if conversion.is_staged else ()
    return [*weights, *staged, *(n for n, f in conversion.side_files.items() if is_uploaded(f))]


def _stages(conversion: Conversion) -> list[Stage]:
    source_bytes, output_bytes = conversion.source.stored_bytes, conversion.output_bytes
    stages = []
    # Not under `auto`: reading, hashing and writing bound these stages, and a GPU does none.
    on_gpu = conversion.request.device == "gpu"
    if conversion.request.needs_calibration:
        stages.append(Stage.on(conversion.request.device, StageName.CALIBRATE, [source_bytes]))
    if files := conversion.blueprint.files:
        converting = [file.size * source_bytes // output_bytes for file in files]
        stages.append(Stage(name=StageName.CONVERT, unit_bytes=converting, needs_gpu=on_gpu))
        stages.append(Stage(name=StageName.STORE, unit_bytes=[0]))
    if conversion.level != "none":
        units = conversion.check_units
        total = (conversion.reference or conversion.source).stored_bytes
        shares = [file.size * total // output_bytes for file in files] or [total // units] * units
        stages.append(Stage(name=StageName.CHECK, unit_bytes=shares, needs_gpu=on_gpu))
    if conversion.level == "generation":
        stages.append(Stage.on(conversion.request.device, StageName.GENERATE, [source_bytes]))
    return [*stages, Stage(name=StageName.PUBLISH, unit_bytes=[0])]
