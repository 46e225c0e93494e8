"""Tells whether two results were measured alike, and how to measure one as another was."""

import math
from typing import Any

from weighbridge.contract.request import JobRequest
from weighbridge_service.comparing.entries import Entry

# Another machine moves a perplexity by about a millionth. Another model or text moves it more.
_SAME_PERPLEXITY = 2e-5
_OF_TEXT = {"text_uri", "tokens"}


def difference(entry: Entry, other: Entry) -> str | None:
    """Returns how the entry's measurement differs from the other's, as a clause, or None."""
    if entry.result.level != other.result.level:
        return f"it was checked at level {entry.result.level}, not {other.result.level}"
    named = None
    if entry.request and other.request:
        if _reference(entry.request) is None and _reference(other.request):
            return "it was checked with no reference"
        if _reference(entry.request) != _reference(other.request):
            named = "it has another reference"
        elif entry.result.level == "generation" and _text(entry.request) != _text(other.request):
            named = "it was run on another text"
    ours, theirs = entry.reference_perplexity, other.reference_perplexity
    if not (ours and theirs):
        if bool(ours) != bool(theirs):
            return named or "it has another reference, or none"
        return named
    # The reference's own score knows a copy at another path, and a change at the same path.
    if entry.tokens != other.tokens:
        return f"it was run on {entry.tokens} tokens, not {other.tokens}"
    if math.isclose(ours, theirs, rel_tol=_SAME_PERPLEXITY):
        return None
    scores = f"the reference's perplexity was {ours:.6g}, not {theirs:.6g}"
    return f"{named or 'it has another reference or text'} ({scores})"


def request_to_match(entry: Entry, other: Entry) -> dict[str, Any] | None:
    """Returns a job that measures the entry as the other was, if both are known well enough."""
    if (theirs := other.request) is None:
        return None
    validation = theirs.validation.model_dump(mode="json", include=_OF_TEXT, exclude_defaults=True)
    validation["level"] = "generation"  # No other level gives figures to rank by.
    reference = _reference(theirs)
    named: dict[str, Any]
    if entry.location and (reference is None or not any(reference[1:])):
        named = {"source": entry.location, "reference": reference and reference[0]}
        if entry.request and not entry.request.target:
            named |= entry.request.model_dump(include={"adapter", "config_from"})
    elif entry.request and entry.request.target:
        # Only a conversion can have a reference that is merged, or has another's config.
        target = entry.request.target.model_dump(mode="json", exclude_defaults=True)
        fields = {"source", "adapter", "config_from", "reference"}
        named = theirs.model_dump(include=fields) | {"target": target}
        if not theirs.target:
            named["source"] = entry.request.source
        if calibration := entry.request.calibration:
            named["calibration"] = calibration.model_dump(mode="json", exclude_defaults=True)
    else:
        return None
    return {field: value for field, value in named.items() if value} | {"validation": validation}


def _reference(request: JobRequest) -> tuple[str, str | None, str | None] | None:
    if request.reference:
        return request.reference.rstrip("/"), None, None
    source = request.source.rstrip("/")
    return (source, request.adapter, request.config_from) if request.target else None


def _text(request: JobRequest) -> dict[str, Any]:
    return request.validation.model_dump(include=_OF_TEXT)
