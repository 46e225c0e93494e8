"""Deals the tensors out to the units that weigh them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from weighbridge.quality.pairing import Pair
from weighbridge.writing.engine import FileMap

_Holding = tuple[int, tuple[int, ...]]


def equal_shares(pairs: Sequence[Pair], count: int) -> list[list[Pair]]:
    shares: list[list[Pair]] = [[] for _ in range(count)]
    total, before = sum(pair.reference.stored_bytes for pair in pairs) + 1, 0
    for pair in pairs:
        shares[before * count // total].append(pair)
        before += pair.reference.stored_bytes
    return shares


def shares_by_file(pairs: Sequence[Pair], files: Iterable[FileMap], count: int) -> list[list[Pair]]:
    """Each goes to the file that holds most of it, as far as names tell. A miss costs only time.

    Workers of several releases may check one job, so all releases must deal alike.
    """
    if count == 1:
        return [list(pairs)]
    holders = _holders((name for pair in pairs for name in _enclosing(pair.candidate.name)), files)
    shares: list[list[Pair]] = [[] for _ in range(count)]
    loads = [0] * count
    for pair in pairs:
        known = filter(None, (holders[name][1] for name in _enclosing(pair.candidate.name)))
        index = min(next(known, range(count)), key=loads.__getitem__)
        shares[index].append(pair)
        loads[index] += pair.reference.stored_bytes
    return shares


def _holders(modules: Iterable[str], files: Iterable[FileMap]) -> dict[str, _Holding]:
    """Returns for each module the most bytes that a file holds of it, and all such files."""
    holders: dict[str, _Holding] = dict.fromkeys(modules, (0, ()))
    shared: dict[_Holding, _Holding] = {}  # Few of them differ.
    for index, file in enumerate(files):
        held: Counter[str] = Counter()
        for tensor, size in zip(file.tensors, file.sizes, strict=True):
            for module in filter(holders.__contains__, _enclosing(tensor or "")):
                held[module] += size
        for module, size in held.items():
            most, indexes = holders[module]
            if size >= most:
                holding = size, (*indexes, index) if size == most else (index,)
                holders[module] = shared.setdefault(holding, holding)
    return holders


def _enclosing(name: str) -> Iterator[str]:
    """The name, and then the modules around it, since a stored tensor may be renamed or fused."""
    while name:
        yield name
        name = name.rpartition(".")[0]
