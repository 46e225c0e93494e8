"""Ranks results by their size and their distance from the reference."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from weighbridge.contract.request import JobRequest
from weighbridge_service.comparing.documents import ComparedResult, Comparison, Ties
from weighbridge_service.comparing.entries import Entry
from weighbridge_service.comparing.yardsticks import difference, request_to_match
from weighbridge_service.reports.wording import byte_count

_ERRORS = {
    "kl_mean": "kl_standard_error",
    "top1_agreement": "top1_standard_error",
    "perplexity": "perplexity_standard_error",
}
_NO_OPTIONS = {"destination", "labels", "webhook"}


class _Figure(NamedTuple):
    value: float
    error: float

    def is_below(self, other: "_Figure") -> bool:
        return other.value - self.value > self.error + other.error

    def ties_with(self, other: "_Figure") -> bool:
        return not (self.is_below(other) or other.is_below(self))


def compare(given: Iterable[Entry]) -> Comparison:
    entries = list(given)
    options = _differing_options([entry.request for entry in entries])
    has_one_model = len({_model_name(entry.request) for entry in entries if entry.request}) == 1
    for place, entry in enumerate(entries):
        title = _title(entry.request, has_one_model) if entry.request else entry.result.name
        named = {"number": place + 1, "title": title, "options": options[place]}
        entries[place] = replace(entry, result=entry.result.model_copy(update=named))

    def peers_of(entry: Entry) -> list[Entry]:
        return [other for other in entries if difference(other, entry) is None]

    # The most results that were run alike set the yardstick.
    yardstick = max(entries, key=lambda each: (bool(_loss(each.result)), len(peers_of(each))))
    peers, results = peers_of(yardstick), []
    for entry in entries:
        if why := difference(entry, yardstick):
            update: dict[str, Any] = {
                "standing": "not_comparable",
                "reason": f"Not comparable with {numbered([yardstick.result.number])}: {why}.",
                "request_to_compare": request_to_match(entry, yardstick),
            }
        else:
            others = [peer for peer in peers if peer is not entry]
            ties = _ties(entry.result, [other.result for other in others])
            update = {**_standing(entry, others), "ties": ties}
            if update["standing"] == "unmeasured" and entry.result.level != "generation":
                update["request_to_compare"] = request_to_match(entry, yardstick)
        results.append(entry.result.model_copy(update=update))
    return Comparison(results=results, summary=list(_summary(results)))


def numbered(numbers: Iterable[int]) -> str:
    """Writes no `#`, which a pull request would take for an issue's number."""
    return ", ".join(f"[{number}]" for number in numbers)


def _model_name(request: JobRequest) -> str:
    return (request.adapter or request.source).rstrip("/").rpartition("/")[2]


def _title(request: JobRequest, has_one_model: bool) -> str:
    if request.target is None:
        return _model_name(request)
    rounding = f", {request.rounding}" if request.rounding != "nearest" else ""
    return (
        request.target.format + rounding + ("" if has_one_model else f" of {_model_name(request)}")
    )


def _figure(result: ComparedResult, name: str) -> _Figure | None:
    value = getattr(result, name)
    return None if value is None else _Figure(value, getattr(result, _ERRORS[name]) or 0)


def _loss(result: ComparedResult) -> _Figure | None:
    if result.kl_mean is None and result.cosine_mean is not None:
        return _Figure(1 - result.cosine_mean, 0)
    return _figure(result, "kl_mean")


def _standing(entry: Entry, others: Sequence[Entry]) -> dict[str, Any]:
    result = entry.result
    if result.verdict == "fail":
        return {"standing": "failed", "reason": "It failed its checks, so it is not ranked."}
    if (loss := _loss(result)) is None:
        reason = "Its model was not run beside a reference, so it is not ranked."
        return {"standing": "unmeasured", "reason": reason}
    rivals = [
        (other, theirs)
        for other in others
        if other.result.verdict != "fail"
        and other.is_no_larger_than(entry)
        and (theirs := _loss(other.result))
    ]
    if better := [other.result.number for other, theirs in rivals if theirs.is_below(loss)]:
        reason = f"Beaten by {numbered(better)}: no larger, and closer to the reference."
        return {"standing": "beaten", "reason": reason, "beaten_by": better}
    smaller = [
        other.result.number
        for other, theirs in rivals
        if theirs.ties_with(loss) and not entry.is_no_larger_than(other)
    ]
    but = f", but ties with the smaller {numbered(smaller)}" if smaller else ""
    return {"standing": "best", "reason": f"Best for its size{but}."}


def _ties(result: ComparedResult, others: Sequence[ComparedResult]) -> Ties:
    def tied(name: str) -> list[int]:
        ours, theirs = _figure(result, name), ((o.number, _figure(o, name)) for o in others)
        return [number for number, other in theirs if ours and other and ours.ties_with(other)]

    return Ties(**{name: tied(name) for name in _ERRORS})


def _summary(results: Sequence[ComparedResult]) -> Iterator[str]:
    """Names results only by their numbers, so that it holds nobody else's text."""
    best = [(each, loss) for each in results if each.standing == "best" and (loss := _loss(each))]
    best.sort(key=lambda pair: (pair[0].output_bytes, pair[1].value))
    if not best:
        yield "None is ranked: that takes a result which did not fail, run beside a reference."
        return
    first, loss = best[0]
    what = "cosine distance" if first.kl_mean is None else "KL"
    size = byte_count(first.output_bytes)
    yield f"[{first.number}] is the smallest that none beats: {size}, {what} {loss.value:#.3g}."
    steps = [best[0]]
    for each, loss in best[1:]:
        if loss.is_below(steps[-1][1]):
            steps.append((each, loss))
    for (smaller, more), (larger, less) in pairwise(steps):
        extra = larger.output_bytes - smaller.output_bytes
        yield (
            f"[{larger.number}] has {1 - less.value / more.value:.0%} less {what} than "
            f"[{smaller.number}], for {byte_count(extra)} more "
            f"({extra / max(smaller.output_bytes, 1):.0%})."
        )
    if tied := [each.number for each, loss in best if (each, loss) not in steps]:
        yield f"Tied in {what} with a result that is no larger: {numbered(tied)}."
    if apart := [each.number for each in results if each.standing == "not_comparable"]:
        yield f"Measured in another way, and left out: {numbered(apart)}."


def _flat(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _differing_options(requests: Sequence[JobRequest | None]) -> list[dict[str, Any] | None]:
    """Leaves out an option that has its default, in whichever way a request spells that."""
    dumped = (
        request.model_dump(mode="json", exclude=_NO_OPTIONS, exclude_defaults=True)
        if request
        else {}
        for request in requests
    )
    options = [dict(_flat(fields)) or None for fields in dumped]
    known = [own for own in options if own]

    def differs(name: str) -> bool:
        return len({json.dumps(own.get(name)) for own in known}) > 1

    return [own and {name: own[name] for name in filter(differs, own)} for own in options]
