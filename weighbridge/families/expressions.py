"""Matches a request's or a config's regular expressions against module names, in bounded time."""

import math
import re
import time
from collections.abc import Callable, Sequence

import regex

from weighbridge.contract.errors import WeighbridgeError

_SECONDS = 2.0
_MORE_SECONDS_PER_PATTERN = 2e-3
_MORE_SECONDS_PER_MATCH = 2e-5  # An ordinary match takes about a tenth of this.
_MAX_SPELT_OUT_LENGTH = 200_000


def match_expressions(
    patterns: Sequence[str], names: Sequence[str], refusal: Callable[[str], WeighbridgeError]
) -> dict[str, set[str]]:
    """Returns the names that each `re:` pattern among these matches. `refusal` words an error."""
    patterns = [pattern for pattern in patterns if pattern.startswith("re:")]
    each = _MORE_SECONDS_PER_PATTERN + _MORE_SECONDS_PER_MATCH * len(names)
    seconds = _SECONDS + each * len(patterns)
    deadline = time.process_time() + seconds

    def left() -> float:
        return max(deadline - time.process_time(), 1e-6)

    matched = {}
    for pattern in patterns:
        if _spelt_out_length(pattern) > _MAX_SPELT_OUT_LENGTH:
            raise refusal(f"{pattern[:200]!r} is too long, with its counted repeats spelt out")
        try:
            match = regex.compile(pattern.removeprefix("re:"), cache_pattern=False).match
            matched[pattern] = {name for name in names if match(name, timeout=left())}
        except (regex.error, RecursionError) as error:
            raise refusal(f"{pattern!r} is a wrong expression ({error})") from None
        except (TimeoutError, MemoryError):
            raise refusal(f"{pattern!r} was still being matched after {seconds:.0f} s") from None
    return matched


def _spelt_out_length(pattern: str) -> float:
    """`regex` spells counted repeats out as it compiles, which no timeout covers."""
    without_comments = re.sub(r"\s|#.*", "", pattern)
    counts = (re.findall(r"\{0*(\d{1,9})", text) for text in (pattern, without_comments))
    return len(pattern) * max(math.prod(max(float(n), 1) for n in found) for found in counts)
