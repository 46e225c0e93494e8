"""Keeps a plan in the workspace as one file of named sections, so a unit fetches only its own."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from gzip import BadGzipFile
from io import BytesIO
from pathlib import Path
from typing import Any

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.stages import workspace
from weighbridge.stages.protocol import JobContext
from weighbridge.storage import storable
from weighbridge.storage.files import Entry, File, MemoryFile

Span = tuple[int, int]


def _hash_code() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


CODE_HASH = _hash_code()
"""Sections hold this code's own objects, so only code with the same hash reads them."""


class SectionTable(Document):
    code_hash: str
    file: str
    spans: dict[str, Span]
    copies: dict[str, tuple[str, Span]]
    """This holds the name and the place of each file that was only in memory, by its key."""


def save_sections(
    job: JobContext, sections: Mapping[str, Iterable[Any]], files: Mapping[str, File]
) -> dict[str, Any]:
    """Stores each section, which is a series of values, and returns the table that finds them.

    `files` are those that the sections name. One that is only in memory is stored beside them.
    """
    content = BytesIO()

    def append(data: bytes) -> Span:
        start = content.tell()
        return start, start + content.write(data)

    spans = {name: append(storable.dump(values, files)) for name, values in sections.items()}
    in_memory = {key: file for key, file in files.items() if isinstance(file, MemoryFile)}
    copies = {key: (file.name, append(file.read_all())) for key, file in in_memory.items()}
    name = workspace.put(job, ".parts", content.getvalue())
    table = SectionTable(code_hash=CODE_HASH, file=name, spans=spans, copies=copies)
    return table.model_dump(mode="json")


class _EmbeddedFile(File):
    def __init__(self, name: str, span: Span, holder: Callable[[], File]) -> None:
        super().__init__(name, Entry(name, span[1] - span[0], ""))
        self._offset, self._holder = span[0], holder

    def _read(self, start: int, stop: int) -> bytes:
        return self._holder().read(self._offset + start, self._offset + stop)


class StoredSections(Mapping[str, Iterable[Any]]):
    """Fetches a section whenever it is asked for, and rebuilds its values one by one."""

    def __init__(self, job: JobContext, table: SectionTable, files: Mapping[str, File]) -> None:
        self._spans, self._file = table.spans, cache(partial(workspace.find, job, table.file))
        copies = {key: _EmbeddedFile(*copy, self._file) for key, copy in table.copies.items()}
        self._files = {**files, **copies}

    @classmethod
    def open(
        cls, job: JobContext, table: Mapping[str, Any] | None, files: Mapping[str, File]
    ) -> "StoredSections | None":
        """Returns None if there is no table, or if other code has stored it."""
        if table is None or table.get("code_hash") != CODE_HASH:
            return None
        return cls(job, SectionTable.model_validate(table), files)

    def __getitem__(self, name: str) -> Iterator[Any]:
        return self._load(self._file().read(*self._spans[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)

    def _load(self, content: bytes) -> Iterator[Any]:
        try:
            yield from storable.load(content, self._files)
        except (ValueError, TypeError, LookupError, EOFError, BadGzipFile, zlib.error) as error:
            message = f"the stored plan {self._file().uri} is damaged ({error}); retry the job"
            raise StorageError(ErrorCode.STORAGE_ERROR, message) from error
