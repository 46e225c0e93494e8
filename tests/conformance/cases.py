"""Converts a model to a target, has each runtime load the result, and holds the table to that."""

import json
import shutil
from dataclasses import dataclass, field
from zlib import crc32

import weighbridge
from tests.conformance import environments
from tests.conformance.parameters import EXACT, Outcome, Output
from weighbridge.contract.errors import CheckpointError, RequestError
from weighbridge.contract.parsing import request_from_arguments
from weighbridge.runtimes.snippets import snippet_for
from weighbridge.runtimes.table import rules_for
from weighbridge.stages.conversion import pin_and_plan, plan_conversion
from weighbridge.torch.loading import iter_weights

# Rounding stays well below these, and a misplaced scale well above.
LIMITS = {"fp8": 0.08, "int8": 0.08, "int4": 0.25, "nvfp4": 0.25, "mxfp4": 0.25, "mixed": 0.25}
_UNCHECKED = {"validation": {"level": "none"}}


@dataclass
class Hearing:
    """A hearing has what the table said of one output in one runtime, and what happened."""

    model: str
    target: dict
    runtime: str
    said: str
    outcome: Outcome
    model_key: str = ""
    traits_key: str = ""
    faults: list[str] = field(default_factory=list)

    def __post_init__(self):
        if self.said not in ("unknown", self.outcome.status):
            self.faults.append(f"the table says {self.said}, but it {' '.join(self.outcome)}")

    def __str__(self):
        return f"{self.runtime}, {self.model}, {json.dumps(self.target)}: {'; '.join(self.faults)}"


def hear(source, target, runtimes, limits=LIMITS, **fields):
    """Returns nothing if Weighbridge itself refuses the request."""
    # Runtimes remember configs by their paths.
    folder = source.with_name(f"{source.name}-{crc32(repr((target, fields)).encode()):08x}")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        sized = _with_size(source, target)
        planned = pin_and_plan(request_from_arguments(source, sized, fields), None)
        chosen = planned.request.target.model_dump(mode="json", exclude_unset=True)
        runs_source = planned.request.needs_calibration or planned.request.needs_rounding
        brief = {"calibration": {"tokens": 64}} if runs_source else {}
        shards = {} if chosen.get("container") else {"max_shard_size": _size_of(source) // 4}
        made = weighbridge.convert(source, shards | chosen, folder, **_UNCHECKED, **brief, **fields)
    except (RequestError, CheckpointError):
        return []
    if mix := made.report.mix:
        high = {group.name for group in mix.groups if group.high}
        planned = plan_conversion(planned.request, planned.inputs, high)
    sizes = planned.blueprint.tensor_parallel_sizes
    assessments = (each for each in planned.assessments if each.name in runtimes)
    plain = source
    # It moves some rows as far from the source as a misplaced scale would, and on purpose.
    if planned.request.rounding == "compensated":
        plain = folder.with_name(f"{folder.name}-plain") / source.name
        weighbridge.convert(folder, "torch", plain, **_UNCHECKED)
    try:
        return [_hearing(each, plain, folder, chosen, sizes, limits) for each in assessments]
    finally:
        shutil.rmtree(folder)
        shutil.rmtree(folder.with_name(f"{folder.name}-plain"), ignore_errors=True)


def _with_size(source, target):
    """Gives a mix the size halfway from all low to all high, unless it is to have no budget."""
    if not (target.get("max_size") or target.get("max_kl")):
        return target
    low, rest = target.get("low", "nvfp4"), {k: v for k, v in target.items() if "max_" not in k}
    ends = ({"format": low}, {"format": "mixed", "low": low, "keep_high": ["*"]})
    return rest | {"max_size": sum(weighbridge.plan(source, end).output_bytes for end in ends) // 2}


def _size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _hearing(assessment, source, folder, target, sizes, limits):
    name, form = assessment.name, assessment.form
    # A result that is said not to load gets every argument that helps one that does.
    arguments = [rule.argument for rule in rules_for(name, form) if rule.argument]
    snippet = snippet_for(name, form, str(folder), arguments)
    limit = limits.get(target.get("quantize", target["format"]), EXACT)
    output = Output(source, folder, limit, snippet)
    is_prepacked = name == "sglang" and form.launch_command
    if is_prepacked:
        outcome = _on_all_ranks("sglang_amx", output, target.get("tp", 1))
    else:
        outcome = environments.judge(name, output)
    keys = form.model_key, form.traits_key
    hearing = Hearing(source.name, target, name, assessment.status, outcome, *keys)
    if (
        name in ("vllm", "sglang")
        and hearing.said == outcome.status == "loads"
        and not is_prepacked
    ):
        if not any(rule.on_one_rank for rule in assessment.rules):
            hearing.faults += _faults_when_split(name, output, sizes)
        elif _on_all_ranks(name, output, 2).status == "loads":
            hearing.faults.append("the table keeps it to one rank, but it loads on two")
    return hearing


def _on_all_ranks(runtime, output, size):
    outcomes = (environments.judge(runtime, output, size, rank) for rank in range(size))
    return next((each for each in outcomes if each.status != "loads"), Outcome("loads"))


def _faults_when_split(runtime, output, sizes):
    """The plan gives the tensor-parallel sizes by vLLM's rules. SGLang must only not misread."""
    if sizes is None or 2 in sizes:
        outcome = _on_all_ranks(runtime, output, 2)
        is_promised = sizes and runtime == "vllm"
        if outcome.status == "misreads" or (is_promised and outcome.status == "refuses"):
            yield f"at tensor-parallel size 2 it {' '.join(outcome)}"
    elif runtime == "vllm" and _on_all_ranks(runtime, output, 2).status == "loads":
        yield "the plan rules out tensor-parallel size 2, but it loads"


def hear_for_runtime(source, target, runtime):
    """Asks for a runtime. What is accepted must load, and so must the cure for what is not."""
    try:
        weighbridge.plan(source, target, runtime=runtime)
    except RequestError as error:
        if not (nearest := error.message.partition("The nearest target that it loads is ")[2]):
            return []
        target = json.loads(nearest)
    hearings = hear(source, target, [runtime], runtime=runtime)
    for each in hearings:
        if each.outcome.status != "loads":
            each.faults.append("it was accepted for this runtime")
    return hearings


def hear_packed_gguf(file, folder):
    """The stream of `iter_weights` must give vLLM what the same GGUF does once it is decoded."""
    weighbridge.convert(file, {"format": "torch", "dtype": "bfloat16"}, folder, **_UNCHECKED)
    stream = list(iter_weights(file, packed=True))
    outcome = environments.ask("vllm_gguf", "judge", Output(folder, folder, EXACT, ""), stream)
    return Hearing(folder.name, {"format": "torch", "packed": True}, "vllm", "loads", outcome)
