"""Counts the misses and false alarms of the verdict over seeded mutations of tiny checkpoints.

Stock transformers, diffusers and sentence-transformers say whether each mutation has an effect.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import diffusers
import transformers

from tests.mutations.families import FAMILIES
from tests.mutations.trials import Subject

LEVELS = ("auto", "weights")


def try_family(family, seeds):
    """Returns the counts by level, effect and verdict, and prints each miss and false alarm."""
    warnings.simplefilter("ignore")
    for library in (transformers, diffusers):
        library.logging.set_verbosity(library.logging.CRITICAL)
        library.logging.disable_progress_bar()
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(Path(folder), family)
        for seed in seeds:
            for level, outcome in zip(LEVELS, subject.try_mutation(seed, LEVELS), strict=True):
                counts[level, outcome.has_effect, outcome.verdict] += 1
                if outcome.is_miss or outcome.is_false_alarm:
                    kind = "miss" if outcome.is_miss else "false alarm"
                    print(
                        f"{kind} at {level}: {outcome.mutation} {outcome.reason[:200]}", flush=True
                    )
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="mutations in all")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    arguments = parser.parse_args()
    families, first = arguments.families, arguments.first_seed
    sizes = (len(range(place, arguments.count, len(families))) for place in range(len(families)))
    with ProcessPoolExecutor() as pool:
        seeds = (range(first, first + size) for size in sizes)
        counts = sum(pool.map(try_family, families, seeds), Counter())
    print("| Level | Mutation | Rejected | Warned of | Passed |\n|---|---|--:|--:|--:|")
    for level in LEVELS:
        for has_effect in (True, False):
            row = " | ".join(
                str(counts[level, has_effect, each]) for each in ("fail", "warn", "pass")
            )
            print(f"| `{level}` | {'has an effect' if has_effect else 'has none'} | {row} |")


if __name__ == "__main__":
    main()
