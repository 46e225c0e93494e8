"""Goes from the measured sensitivities and trials to the groups that a mix gives 8 bits."""

import math
from functools import cached_property
from itertools import accumulate

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.report import CurvePoint, Generation, Mix, MixedGroup
from weighbridge.contract.targets import MixedTarget
from weighbridge.formats.registry import Mixer
from weighbridge.rounding.kl_search import Trial, best_trial, next_count
from weighbridge.stages.rounded import RoundProgress
from weighbridge.stages.state import JobState

_CURVE_POINTS = 48
# Compensation leaves about this share of the KL that the scales alone would.
_COMPENSATED_SHARE = 0.45


def mixer_of(state: JobState) -> Mixer:
    assert isinstance(state.request.target, MixedTarget)
    return Mixer(state.source, state.request.target, state.request.runtime)


class MixSearch:
    def __init__(self, state: JobState, progress: RoundProgress) -> None:
        self._mixer, self._progress, self._limit = mixer_of(state), progress, state.request.max_kl
        share = _COMPENSATED_SHARE if state.request.rounding == "compensated" else 1
        per_token = share / max(progress.weighed_tokens, 1)
        costs = {group: progress.costs.get(group, (0, 0)) for group in self._mixer.groups}
        self._floor = per_token * sum(high for _, high in costs.values())
        self._savings = {
            group: per_token * max(low - high, 0) for group, (low, high) in costs.items()
        }
        self._trials = [
            Trial(each.high_groups, math.inf if each.kl is None else each.kl)
            for each in progress.trials
        ]

    @cached_property
    def _ranking(self) -> list[str]:
        return self._mixer.ranking(self._savings)

    @cached_property
    def _estimates(self) -> list[float]:
        """Returns the KL with none of the ranked groups high, with one, and so on."""
        savings = (self._savings[group] for group in reversed(self._ranking))
        return list(accumulate(savings, initial=self._floor))[::-1]

    def next_mix(self) -> set[str] | None:
        """Returns the high groups of the mix to make now, or None if the search is over."""
        if self._limit is None:
            return self._mixer.fill(self._savings)
        count = next_count(self._estimates, self._trials, self._limit)
        return None if count is None else set(self._ranking[:count])

    def outcome(self) -> tuple[set[str], list[str]]:
        """Returns the high groups of the mix that is written, and the lists of its weights."""
        if self._limit is None:
            return self._mixer.fill(self._savings), self._progress.lists
        if (best := best_trial(self._trials, self._limit)) is None:
            least = min(trial.kl for trial in self._trials)
            raise RequestError(
                ErrorCode.BUDGET_TOO_SMALL,
                f"target.max_kl: no mix keeps within {self._limit:g}, and the best has "
                f"{least:.4g}; set it to {least * 1.01:.3g} or more, or `skip` some layers",
            )
        tried = self._progress.trials[self._trials.index(best)]
        return set(self._ranking[: best.high_groups]), tried.lists

    def report(self, high: set[str]) -> Mix:
        mixer, is_measured = self._mixer, bool(self._progress.weighed_tokens)
        extra = (mixer.extra_bytes[group] for group in self._ranking)
        sizes = list(accumulate(extra, initial=mixer.size(set())))
        places = sorted({(len(sizes) - 1) * n // _CURVE_POINTS for n in range(_CURVE_POINTS + 1)})
        return Mix(
            low=mixer.low.name,
            high=mixer.high.name,
            groups=[
                MixedGroup(
                    name=group,
                    high=group in high or group in mixer.always_high,
                    extra_bytes=mixer.extra_bytes[group],
                    kl_saved=self._savings[group] if is_measured else None,
                )
                for group in mixer.groups
            ],
            curve=[
                CurvePoint(output_bytes=sizes[n], kl_mean=self._estimates[n])
                for n in places
                if is_measured
            ],
            trials=[
                CurvePoint(output_bytes=each.output_bytes, kl_mean=each.kl)
                for each in self._progress.trials
                if each.kl is not None
            ],
        )


def unmeasured_mix(state: JobState) -> Mix:
    """Returns the report of a mix that has no budget."""
    return MixSearch(state, RoundProgress()).report(mixer_of(state).first_guess())


def scaled_to(mix: Mix, generation: Generation | None) -> Mix:
    """Returns the mix with estimates that give the verdict's KL for the groups that are low."""
    if not (mix.curve and generation and generation.kl_mean):
        return mix
    estimate = mix.curve[-1].kl_mean + sum(
        group.kl_saved or 0 for group in mix.groups if not group.high
    )
    factor = generation.kl_mean / estimate if estimate else 1
    groups = [
        each.model_copy(update={"kl_saved": factor * (each.kl_saved or 0)}) for each in mix.groups
    ]
    curve = [each.model_copy(update={"kl_mean": factor * each.kl_mean}) for each in mix.curve]
    return mix.model_copy(update={"groups": groups, "curve": curve})
