"""What goes wrong when a runtime loads a compressed-tensors checkpoint whose values are sound."""

from collections.abc import Iterator

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.checkpoint.config import split_quantization
from weighbridge.contract.finding_codes import Cause, FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.roles import is_conv1d, module_of
from weighbridge.families.tying import HEAD, is_said_to_tie, lacks_head
from weighbridge.formats.layouts.compressed_tensors.groups import quantized_modules
from weighbridge.formats.layouts.runtime_faults import fusing_faults, unloadable
from weighbridge.storage.storable import storable


@storable
def loading_faults(checkpoint: Checkpoint, is_ours: bool) -> Iterator[Finding]:
    yield from fusing_faults(checkpoint, is_ours)
    quantized = [] if is_ours else [t for t in checkpoint.tensors.values() if t.encoding.quantized]
    yield from unloadable(
        [t for t in quantized if is_conv1d(checkpoint, t.name)],
        Cause.QUANTIZED_CONV1D,
        "belongs to a Conv1D layer: loaders drop its scales and use the bare codes; serve this "
        "family unquantized",
    )
    yield from unloadable(
        list(filter(_has_ragged_groups, quantized)),
        Cause.RAGGED_INPUT_GROUPS,
        "has columns that do not fill the groups in which its input is quantized, so its first "
        "forward pass fails in transformers; quantize it per channel",
    )
    if (stored := checkpoint.undecoded) is None:
        return
    declared = split_quantization(stored.config or {})[1]
    if (status := declared.get("quantization_status")) != "compressed":
        message = (
            f"`quantization_status` in config.json is {status!r}, so transformers takes the codes "
            "for weights, with no error; set it to 'compressed'."
        )
        yield finding("warn", FindingCode.TRANSFORMERS_MISREADS, message)
    is_tied = not is_ours and is_said_to_tie(checkpoint) and lacks_head(checkpoint)
    if is_tied and quantized_modules(stored, declared)([module_of(HEAD)]):
        message = (
            f"{HEAD} is tied and has no scales, but the config calls it quantized, so "
            "transformers silently makes them up; add it to `ignore`."
        )
        yield finding("warn", FindingCode.TRANSFORMERS_MISREADS, message, cause=Cause.UNCONFIRMED)


def _has_ragged_groups(weight: Tensor) -> bool:
    inputs = weight.encoding.inputs
    return bool(inputs and inputs.granularity == "group" and weight.cols % inputs.group_size)
