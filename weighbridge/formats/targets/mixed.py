"""The `mixed` target, in which each fused group has 4 bits or 8."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.contract.targets import MixedTarget
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.fusion import fused_groups, fusion_key
from weighbridge.families.roles import module_of, without_prefix
from weighbridge.families.selection import skipped_tensors
from weighbridge.formats.layouts.compressed_tensors.layout import CompressedTensors
from weighbridge.formats.schemes.fp4 import Nvfp4
from weighbridge.formats.schemes.fp8 import Fp8
from weighbridge.formats.schemes.integers.scheme import Integers
from weighbridge.formats.schemes.scheme import Scheme
from weighbridge.formats.targets.integers import fitting_group_size, scale_dtype_of
from weighbridge.formats.targets.quantizing import design_quantized, kept_tensors, store_groups
from weighbridge.writing.blueprint import Blueprint
from weighbridge_kernels.fp4 import NVFP4_BLOCK
from weighbridge_kernels.integers import INT4_GROUP_SIZES

_LAYOUT = CompressedTensors()
_ALL_EXPERTS = "experts"
_FULL = 0.98


@dataclass(frozen=True)
class _Split:
    kept: Mapping[str, str]
    low: Scheme
    high: Scheme
    high_weights: Set[str]

    def scheme_of(self, weight: Tensor) -> Scheme:
        return self.high if weight.name in self.high_weights else self.low


class Mixer:
    """A mixer knows the groups that must share a format, and what any choice among them weighs."""

    def __init__(self, source: Checkpoint, target: MixedTarget, runtime: str | None = None) -> None:
        self._source, self._target = source, target
        self._kept = kept_tensors(source, target, _LAYOUT)
        # transformers loads the experts of all blocks under one scheme.
        self._joins_experts = runtime == "transformers"
        self.groups: dict[str, list[Tensor]] = {}
        for name, weight in source.tensors.items():
            if name not in self._kept:
                self.groups.setdefault(self._group_of(weight), []).append(weight)
        named = skipped_tensors(source, target.keep_high, "keep_high")
        narrowest = NVFP4_BLOCK if target.low == "nvfp4" else min(INT4_GROUP_SIZES)
        self.always_high = {
            group
            for group, weights in self.groups.items()
            if any(weight.name in named or weight.cols % narrowest for weight in weights)
        }
        self.free = [group for group in self.groups if group not in self.always_high]
        self.low: Scheme = Nvfp4()
        self.high: Scheme = Fp8("channel")
        if target.low == "int4":
            size = fitting_group_size([w for group in self.free for w in self.groups[group]], [])
            self.low = Integers(4, size, scale_search=True, scale_dtype=scale_dtype_of(source))
            self.high = Integers(8, "channel", scale_dtype=scale_dtype_of(source))

    def _group_of(self, weight: Tensor) -> str:
        if stack := expert_stack_of(weight.name):
            return _ALL_EXPERTS if self._joins_experts else without_prefix(stack)
        return without_prefix(module_of(fusion_key(weight)[0]))

    def _split(self, high: Set[str]) -> _Split:
        names = {weight.name for group in self.always_high | high for weight in self.groups[group]}
        return _Split(self._kept, self.low, self.high, names)

    def _fused_sizes(self, high: Set[str]) -> list[int]:
        stored, _ = store_groups(self._source, _LAYOUT, self._split(high), self.low)
        return [sum(tensor.size for tensor in group) for group in stored]

    @cached_property
    def _largest_sizes(self) -> list[int]:
        return self._fused_sizes(self.groups.keys())

    @cached_property
    def extra_bytes(self) -> dict[str, int]:
        """Returns what 8 bits cost each group more than it takes otherwise, but for headers."""
        extra = dict.fromkeys(self.groups, 0)
        sizes = zip(self._fused_sizes(set()), self._largest_sizes, strict=True)
        for fused, (low, high) in zip(
            fused_groups(self._source.tensors.values()), sizes, strict=True
        ):
            if high != low:
                extra[self._group_of(fused[0])] += high - low
        return extra

    def design(self, high: Set[str] | None = None) -> Blueprint:
        """The files are the same for any choice, as a job schedules them before it has chosen."""
        split = self._split(self.first_guess() if high is None else high)
        made = design_quantized(self._source, self._target, _LAYOUT, split, self._largest_sizes)
        return replace(made, findings=[*self._notes(high is None), *made.findings])

    def size(self, high: Set[str]) -> int:
        return sum(file.size for file in self.design(high).files)

    def first_guess(self) -> set[str]:
        """Routed experts bear 4 bits best, as each token meets few of them."""
        others = {group for group in self.free if not expert_stack_of(self.groups[group][0].name)}
        if self._target.max_size is None:
            return others
        return self.fill({group: float(group in others) for group in self.free})

    def ranking(self, savings: Mapping[str, float]) -> list[str]:
        """Returns the free groups, from the one whose 8 bits save the most for each byte."""
        return sorted(
            self.free, key=lambda group: -savings[group] / max(self.extra_bytes[group], 1)
        )

    def fill(self, savings: Mapping[str, float]) -> set[str]:
        """Returns the groups that save the most within `max_size`."""
        limit, least = self._target.max_size or 0, self.size(set())
        if least > limit:
            raise RequestError(
                ErrorCode.BUDGET_TOO_SMALL,
                f"target.max_size: {limit:,} bytes are too few, as the smallest mix takes "
                f"{least:,}; set it to {least} or more",
            )
        ranking, room = self.ranking(savings), limit - least
        while True:
            chosen = self._best_within(ranking, savings, room, room - (1 - _FULL) * limit)
            if (excess := self.size(chosen) - limit) <= 0:
                return chosen
            # The headers have grown too.
            room = max(-1, sum(self.extra_bytes[group] for group in chosen) - excess)

    def _best_within(
        self, ranking: list[str], savings: Mapping[str, float], room: int, enough: float
    ) -> set[str]:
        """Fills the room in order. Each group that this leaves out is also tried in first place."""

        def take(order: list[str]) -> list[str]:
            taken, left = [], room
            for group in dict.fromkeys(order):
                if self.extra_bytes[group] <= left:
                    taken.append(group)
                    left -= self.extra_bytes[group]
            return taken

        def merit(taken: list[str]) -> tuple[float, float]:
            filled = sum(self.extra_bytes[group] for group in taken)
            return min(filled, enough), sum(savings[group] for group in taken)

        plain = take(ranking)
        others = (take([group, *ranking]) for group in ranking if group not in plain)
        return set(max([plain, *others], key=merit))

    def _notes(self, is_guess: bool) -> Iterator[Finding]:
        has_experts = any(expert_stack_of(weights[0].name) for weights in self.groups.values())
        if not (self._target.max_size or self._target.max_kl or has_experts):
            message = (
                "The model has no routed experts, so every layer gets 8 bits. Set `max_size` or "
                "`max_kl` for a smaller mix."
            )
            yield finding("info", FindingCode.ROUNDING_PLANNED, message)
        elif is_guess and (self._target.max_size or self._target.max_kl):
            message = "The sizes are a first guess: the job measures which layers need 8 bits."
            yield finding("info", FindingCode.ROUNDING_PLANNED, message)


def design(source: Checkpoint, target: MixedTarget) -> Blueprint:
    return Mixer(source, target).design()
