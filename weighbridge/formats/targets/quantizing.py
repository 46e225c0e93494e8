"""What all quantizing targets share: linear layers are encoded, and the rest is kept."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint, Config, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.targets import QuantizingTarget
from weighbridge.families.fusion import fused_groups
from weighbridge.families.parallelism import tensor_parallel_sizes
from weighbridge.families.selection import select_weights
from weighbridge.formats.containers.safetensors.writer import Documents, shard_checkpoint
from weighbridge.formats.layouts.exclusions import Exclusions, exclusions_of
from weighbridge.formats.targets.runtimes import Outline, runtime_findings
from weighbridge.storage.storable import storable
from weighbridge.writing.blueprint import Blueprint
from weighbridge.writing.engine import WeightFile
from weighbridge.writing.stored import (
    StoredTensor,
    fate,
    plain_dtype,
    plain_fate,
    plan_tensors,
    store_plain,
)
from weighbridge_kernels.blocks import Block
from weighbridge_kernels.dtypes import DType


@storable
class Layout(ABC):
    """One way to store quantized weights, made for one job and holding all its options."""

    name: str
    encoding: str
    block: Block
    """The weights that share a scale, and that so cannot be split between ranks."""

    quantizes_head = False

    @abstractmethod
    def store(self, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
        """All tensors of one layer. `group` is its fused group, which shares its file."""

    def store_beside(self, tensor: Tensor) -> list[StoredTensor]:
        """What goes with any tensor of the source, quantized or not."""
        return []

    @abstractmethod
    def quantization_config(self, exclusions: Exclusions) -> Config: ...

    def documents(self, declared: Config) -> Documents:
        return {}

    def extra_files(self, groups: Sequence[Sequence[Tensor]]) -> list[WeightFile]:
        """Large files beside the checkpoint, made from the fused groups that are quantized."""
        return []


@storable
def _store_kept(layout: Layout, tensor: Tensor, dtype: DType) -> list[StoredTensor]:
    return store_plain(tensor, dtype) + layout.store_beside(tensor)


@storable
def _store_quantized(layout: Layout, weight: Tensor, group: Sequence[Tensor]) -> list[StoredTensor]:
    return layout.store(weight, group) + layout.store_beside(weight)


def design_quantized(source: Checkpoint, target: QuantizingTarget, layout: Layout) -> Blueprint:
    if source.config is None:
        raise CheckpointError(
            ErrorCode.MISSING_CONFIG,
            f"{source.uri} has no {CONFIG_NAME}, and no runtime loads quantized weights without "
            "one; set `config_from` to a folder that holds it",
        )
    kept = select_weights(source, target.skip, target.quantize_lm_head, layout.quantizes_head)
    stored_groups, quantized_groups, fates = [], [], []
    for group in fused_groups(source.tensors.values()):
        stored = []
        taken = [tensor for tensor in group if tensor.name not in kept]
        for tensor in group:
            if tensor.name in kept:
                dtype = plain_dtype(tensor, source)
                stored += plan_tensors(_store_kept, layout, tensor, dtype)
                fates.append(plain_fate(tensor, dtype, kept[tensor.name]))
            else:
                stored += plan_tensors(_store_quantized, layout, tensor, taken)
                fates.append(fate(tensor, "quantize", "a linear layer"))
        stored_groups.append(stored)
        quantized_groups += [taken] if taken else []
    files, index = shard_checkpoint(source, stored_groups, target.max_shard_size)
    declared = layout.quantization_config(exclusions_of(source, kept))
    weights = [weight for group in quantized_groups for weight in group]
    sizes = tensor_parallel_sizes(source, weights, layout.block)
    outline = Outline(source, weights, layout.name, layout.encoding, layout.block, sizes)
    return Blueprint(
        files=[*files, *layout.extra_files(quantized_groups)],
        config=source.config | {"quantization_config": declared},
        fates=fates,
        documents=layout.documents(declared) | index,
        findings=runtime_findings(outline),
        tensor_parallel_sizes=sizes,
    )
