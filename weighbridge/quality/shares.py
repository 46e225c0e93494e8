"""Deals the tensors out to the units that weigh them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from weighbridge.engine import WeightFile
from weighbridge.quality.pairing import Pair


def equal_shares(pairs: Sequence[Pair], count: int) -> list[list[Pair]]:
    shares: list[list[Pair]] = [[] for _ in range(count)]
    total, before = sum(pair.reference.stored_bytes for pair in pairs) + 1, 0
    for pair in pairs:
        shares[before * count // total].append(pair)
        before += pair.reference.stored_bytes
    return shares


def shares_by_file(pairs: Sequence[Pair], files: Sequence[WeightFile]) -> list[list[Pair]]:
    """Each goes to the file that holds most of it, as far as names tell. A miss costs only time."""
    holders: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for index, file in enumerate(files):
        for segment in file.segments:
            for module in _enclosing(segment.tensor or ""):
                holders[module][index] += segment.size
    shares: list[list[Pair]] = [[] for _ in files]
    loads, anywhere = [0] * len(files), dict.fromkeys(range(len(files)), 0)
    for pair in pairs:
        known = (holders[name] for name in _enclosing(pair.candidate.name) if name in holders)
        held = next(known, anywhere)
        index = max(held, key=lambda index: (held[index], -loads[index]))
        shares[index].append(pair)
        loads[index] += pair.reference.stored_bytes
    return shares


def _enclosing(name: str) -> Iterator[str]:
    """The name, and then the modules around it, since a stored tensor may be renamed or fused."""
    while name:
        yield name
        name = name.rpartition(".")[0]
