"""Keeps the weights that calibrated rounding has chosen in the workspace, for later stages."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.job import StageName
from weighbridge.quality.yardsticks import Yardstick
from weighbridge.stages import workspace
from weighbridge.stages.protocol import JobContext, Results
from weighbridge.storage.locations import open_folder
from weighbridge.writing.engine import RoundedWeights

FOLDER = "rounded"
_FILE_BYTES = 64 << 20


class RoundedWeight(Document):
    name: str
    file: str
    span: tuple[int, int]
    sha256: str
    yardstick: Yardstick
    tokens: int


class TriedMix(Document):
    high_groups: int
    output_bytes: int
    kl: float | None
    """This is None if it is not finite."""

    lists: list[str]


class RoundProgress(Document):
    """Each unit of the stage `round` hands this to the next. Its files are in the workspace."""

    passages: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    """These files have the sampled text."""

    tokens: int = 0
    sha256: str = ""
    weighed_tokens: int = 0
    costs: dict[str, tuple[float, float]] = {}  # noqa: RUF012
    """Each group of a mix adds so much KL with 4 bits and with 8, summed over `weighed_tokens`."""

    states: dict[str, str] = {}  # noqa: RUF012
    spent_files: list[str] = []  # noqa: RUF012
    """These can go once this progress has been committed."""

    lists: list[str] = []  # noqa: RUF012
    """These files list the weights that have been rounded for the mix in hand."""

    trials: list[TriedMix] = []  # noqa: RUF012
    is_search_over: bool = False


def put_file(job: JobContext, content: bytes) -> str:
    """Writes a file that lasts until the job ends, under a name that is this attempt's own."""
    name = _new_name()
    open_folder(job.workspace).put(name, content)
    return name


def _new_name() -> str:
    return f"{FOLDER}/{secrets.token_hex(12)}"


class RoundedWriter:
    """Gathers small weights into larger files."""

    def __init__(self, job: JobContext) -> None:
        self._job, self._file, self._content = job, _new_name(), bytearray()
        self._weights: list[RoundedWeight] = []

    def add(self, name: str, content: bytes, yardstick: Yardstick, tokens: int) -> None:
        span = len(self._content), len(self._content) + len(content)
        place = {"file": self._file, "span": span, "sha256": hashlib.sha256(content).hexdigest()}
        self._weights.append(RoundedWeight(name=name, yardstick=yardstick, tokens=tokens, **place))
        self._content += content
        if len(self._content) >= _FILE_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._content:
            open_folder(self._job.workspace).put(self._file, bytes(self._content))
        self._file, self._content = _new_name(), bytearray()

    def close(self) -> str:
        """Returns the name of the list of all that was added."""
        self._flush()
        return save_list(self._job, self._weights)


def save_list(job: JobContext, weights: Iterable[RoundedWeight]) -> str:
    return put_file(job, json.dumps([weight.model_dump() for weight in weights]).encode())


def load_lists(job: JobContext, names: Sequence[str]) -> Iterator[RoundedWeight]:
    for name in names:
        yield from map(
            RoundedWeight.model_validate, json.loads(workspace.find(job, name).read_all())
        )


def round_result(job: JobContext, results: Results) -> dict[str, Any]:
    """Returns what the stage `round` ended with, which is nothing in a job that has none."""
    result = next(iter(results.get(StageName.ROUND, ())), None)
    return workspace.load(job, result) if result else {}


def load_rounded(
    job: JobContext, results: Results, index: int | None = None
) -> list[RoundedWeight]:
    """Returns the rounded weights of the weight file of this number, or else of all."""
    lists = round_result(job, results).get("by_file", [])
    return list(load_lists(job, lists if index is None else lists[index : index + 1]))


def fetchers_of(job: JobContext, weights: Iterable[RoundedWeight]) -> RoundedWeights:
    find = cache(partial(workspace.find, job))

    def fetch(weight: RoundedWeight) -> bytes:
        file = find(weight.file)
        content = file.read(*weight.span) if file.size >= weight.span[1] else b""
        if hashlib.sha256(content).hexdigest() != weight.sha256:
            message = f"the rounded codes of {weight.name} in {file.uri} are damaged; retry the job"
            raise StorageError(ErrorCode.STORAGE_ERROR, message)
        return content

    return {weight.name: partial(fetch, weight) for weight in weights}
