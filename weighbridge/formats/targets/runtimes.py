"""Where a runtime is known to refuse a sound checkpoint, or to misread it.

What follows from the layout alone, which the user chose, is `info`. What depends on the model
is a warning.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import KNOWN, family_of, is_diffusers, text_family_of
from weighbridge.families.experts import LOADED_AS_STACKS, expert_stack_of
from weighbridge.families.parallelism import misaligned_layer, tensor_parallel_sizes
from weighbridge.families.roles import Role, role_of
from weighbridge_kernels.blocks import Block, grid_shape

_USE_CHANNELS = "use `granularity: channel` in the compressed-tensors layout"
_ALREADY_FUSED = tuple(
    f".{name}.weight" for name in ("qkv_proj", "gate_up_proj", "query_key_value")
)


@dataclass(frozen=True)
class Outline:
    source: Checkpoint
    weights: list[Tensor]
    """Those that are quantized."""

    layout: str
    encoding: str
    block: Block
    tensor_parallel_sizes: list[int] | None


def runtime_findings(outline: Outline) -> list[Finding]:
    checks = (_family, _layout, _blocks, _experts, _parallelism)
    return [finding for check in checks for finding in check(outline)]


def _note(
    severity: Literal["info", "warn"], code: FindingCode, message: str, weight: Tensor | None = None
) -> Finding:
    return finding(severity, code, message, weight.name if weight else None)


def _family(outline: Outline) -> Iterator[Finding]:
    family = family_of(outline.source)
    if family not in KNOWN:
        yield _note(
            "warn",
            FindingCode.UNKNOWN_FAMILY,
            f"The family {family!r} is not known, so its linear layers were told by general "
            "rules; read the plan's tensors, and `skip` any that is no linear layer.",
        )
    if is_diffusers(outline.source):
        yield _note(
            "info",
            FindingCode.NEEDS_OTHER_LOADER,
            f"diffusers itself does not load the {outline.layout} layout; it needs a server that "
            "does.",
        )


def _layout(outline: Outline) -> Iterator[Finding]:
    if outline.layout == "scale-weight":
        yield _note(
            "info",
            FindingCode.NEEDS_OTHER_LOADER,
            "transformers, vLLM and Neural Compressor's `load` do not read the scale-weight "
            "layout; for them, use compressed-tensors.",
        )
    if outline.layout == "modelopt":
        yield _note(
            "info",
            FindingCode.NEEDS_OTHER_LOADER,
            "transformers does not load the modelopt layout; it is for TensorRT-LLM, vLLM and "
            "SGLang. Whether TensorRT-LLM takes NVFP4 without static inputs is unconfirmed.",
        )
    if outline.layout == "deepseek" and text_family_of(outline.source) in ("llama", "mistral"):
        yield _note(
            "warn",
            FindingCode.SGLANG_MISREADS,
            "SGLang 0.5's Llama class leaves this layout's scales unloaded, and only warns; for "
            "SGLang, use the compressed-tensors layout.",
        )
    head = next((weight for weight in outline.weights if role_of(weight) is Role.HEAD), None)
    if head and outline.layout == "deepseek":
        message = (
            "vLLM and SGLang load no scale for a head in this layout; drop `quantize_lm_head`."
        )
        yield _note("warn", FindingCode.QUANTIZED_HEAD, message, head)
    fused = next((w for w in outline.weights if w.name.endswith(_ALREADY_FUSED)), None)
    if fused and outline.encoding in ("nvfp4", "fp8-tensor") and outline.layout != "scale-weight":
        yield _note(
            "info",
            FindingCode.FUSED_WITH_ONE_SCALE,
            f"{fused.name} is stored fused, with one scale. Some SGLang releases apply it to the "
            "first part only; replay the report's prompts against your server.",
            fused,
        )


def _blocks(outline: Outline) -> Iterator[Finding]:
    if outline.encoding != "fp8-block":
        return
    rows, cols = outline.block
    if weight := misaligned_layer(outline.weights, outline.block):
        yield _note(
            "warn",
            FindingCode.VLLM_REFUSES,
            f"vLLM refuses this model: {weight.name} is fused with another layer, and its rows "
            f"do not fill blocks of {rows}; {_USE_CHANNELS}.",
            weight,
        )
    if outline.layout == "deepseek":
        yield from _guessed_blocks(outline)
    elif weight := next((w for w in outline.weights if w.cols % cols), None):
        yield _note(
            "warn",
            FindingCode.TRANSFORMERS_REFUSES,
            f"{weight.name} has {weight.cols} columns, no multiple of {cols}: transformers fails "
            f"in its first forward pass unless it loads with `dequantize=True`; {_USE_CHANNELS}.",
            weight,
        )


def _guessed_blocks(outline: Outline) -> Iterator[Finding]:
    """To dequantize, transformers takes a block's size to be the weight's over the grid's."""
    ragged = [
        (length % count == 0, weight)
        for weight in outline.weights
        for length, size, count in zip(
            weight.shape, outline.block, grid_shape(weight.shape, outline.block), strict=True
        )
        if count > 1 and length % size
    ]
    if ragged:
        is_silent, weight = min(ragged, key=lambda pair: pair[0])
        outcome = "reads wrong weights with no error" if is_silent else "fails to load it"
        yield _note(
            "warn",
            FindingCode.TRANSFORMERS_MISREADS if is_silent else FindingCode.TRANSFORMERS_REFUSES,
            f"{weight.name} is {list(weight.shape)}, and ends in a partial block: where "
            f"transformers dequantizes, as on a CPU, it {outcome}; for it, {_USE_CHANNELS}.",
            weight,
        )


def _experts(outline: Outline) -> Iterator[Finding]:
    expert = next((weight for weight in outline.weights if expert_stack_of(weight.name)), None)
    if expert is None or outline.layout not in ("compressed-tensors", "deepseek"):
        return
    code = FindingCode.TRANSFORMERS_MISREADS
    if text_family_of(outline.source) in LOADED_AS_STACKS:
        problem = "expects this family's experts stacked, and leaves single ones unloaded"
    elif outline.encoding == "nvfp4":
        problem = "drops the global scales of NVFP4 experts, and runs wrong weights with no error"
    elif (outline.encoding, outline.layout) == ("fp8-block", "compressed-tensors"):
        code, problem = (
            FindingCode.TRANSFORMERS_REFUSES,
            "loads experts in blocks only from `layout: deepseek`",
        )
    else:
        return
    yield _note("warn", code, f"transformers 5.27 {problem}.", expert)


def _parallelism(outline: Outline) -> Iterator[Finding]:
    if not (sizes := outline.tensor_parallel_sizes):
        return
    unbound = tensor_parallel_sizes(outline.source, outline.weights, (1, 1)) or []
    if lost := [size for size in unbound if size not in sizes]:
        yield _note(
            "info",
            FindingCode.TENSOR_PARALLEL_LIMIT,
            f"This loads at tensor-parallel sizes {sizes}. Sizes {lost} would split a block of "
            f"scales; for them, {_USE_CHANNELS} of FP8.",
        )
