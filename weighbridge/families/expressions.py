"""Matches a request's or a config's regular expressions against module names, in bounded time.

Nothing can stop `re` while it backtracks, and it holds the GIL meanwhile. So it runs in a process
of its own, which the kernel ends once it has used its share of processor time.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import TransientError, WeighbridgeError

_SECONDS = 2.0
_MORE_SECONDS_PER_MATCH = 5e-6  # An ordinary match takes about a tenth of this.
_PROGRAM = """
import json, re, signal, sys
expressions, names, seconds = json.load(sys.stdin)
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_PROF, seconds)
for matches in (re.compile(expression).match for expression in expressions):
    print(json.dumps([name for name in names if matches(name)]), flush=True)
"""


def match_expressions(
    patterns: Sequence[str], names: Sequence[str], too_slow: Callable[[str], WeighbridgeError]
) -> dict[str, set[str]]:
    """The names that each `re:` pattern among these matches. `too_slow` words the refusal."""
    patterns = [pattern for pattern in patterns if pattern.startswith("re:")]
    if not patterns:
        return {}
    seconds = _SECONDS + _MORE_SECONDS_PER_MATCH * len(patterns) * len(names)
    order = [[pattern.removeprefix("re:") for pattern in patterns], names, seconds]
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _PROGRAM],
        input=json.dumps(order).encode(),
        capture_output=True,
    )
    answers = done.stdout.split(b"\n")[:-1]
    if len(answers) == len(patterns):
        return {p: set(json.loads(answer)) for p, answer in zip(patterns, answers, strict=True)}
    if done.returncode != -signal.SIGPROF:
        cause = f"the process that matches `re:` patterns ended with status {done.returncode}"
        raise TransientError(ErrorCode.UNIT_CRASHED, f"{cause}; try again")
    raise too_slow(f"{patterns[len(answers)]!r} was still being matched after {seconds:.0f} s")
