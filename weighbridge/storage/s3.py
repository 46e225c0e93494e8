"""Reads and writes prefixes in S3, and in servers that speak its protocol."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.storage.files import (
    Entry,
    File,
    Folder,
    Listing,
    RemoteFile,
    Upload,
    taken,
    upload_gone,
)
from weighbridge.storage.marks import has_mark, is_private, mark_name
from weighbridge.storage.parallel import map_in_threads
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.s3_client import bucket_and_key, call, call_unless, place_of
from weighbridge.storage.s3_upload import (
    S3Upload,
    abort_upload,
    begin_upload,
    content_md5,
    copy_in_parts,
    open_uploads,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MARK = "weighbridge-writer"
_PROBE_NAME = ".probe"


class _Head(NamedTuple):
    entry: Entry
    writer: str | None
    version_id: str | None


class S3File(RemoteFile):
    def _read(self, start: int, stop: int) -> bytes:
        get = place_of(self.uri, Range=f"bytes={start}-{stop - 1}", IfMatch=self.version)
        data = call_unless(
            (412, 416), "read", self.uri, lambda s3: s3.get_object(**get)["Body"].read()
        )
        if data is None:
            raise self._changed()
        return data


class S3Folder(Folder):
    """An object's mark is part of its metadata, so whoever replaces the object drops the mark."""

    def __init__(self, uri: str, writer: str | None = None, cache: ReadCache | None = None) -> None:
        if not bucket_and_key(uri)[0]:
            message = f"{uri} names no bucket; use s3://bucket/prefix"
            raise RequestError(ErrorCode.INVALID_REQUEST, message)
        self.uri, self.writer, self._cache = uri.rstrip("/"), writer, cache or ReadCache()
        self._bucket, self._prefix = bucket_and_key(f"{self.uri}/")
        self._metadata = {_MARK: writer} if writer else {}

    def _uri_of(self, name: str) -> str:
        return f"{self.uri}/{name}"

    def list(self, subfolder: str = "") -> Listing:
        return self._starting_with(f"{subfolder}/" if subfolder else "")

    def _starting_with(self, start: str) -> Listing:
        def fetch(s3: "S3Client") -> Listing:
            files, folders = [], []
            pages = s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + start, Delimiter="/"
            )
            for page in pages:
                files += [
                    Entry(item["Key"].removeprefix(self._prefix), item["Size"], item["ETag"])
                    for item in page.get("Contents", ())
                    if not item["Key"].endswith("/")  # consoles mark a folder with such a key
                ]
                folders += [
                    item["Prefix"].removeprefix(self._prefix).removesuffix("/")
                    for item in page.get("CommonPrefixes", ())
                ]
            return Listing(sorted(files), sorted(folders))

        return call("list", self.uri, fetch)

    def open(self, entry: Entry) -> File:
        return S3File(self._uri_of(entry.name), entry, self._cache)

    def file(self, name: str) -> File | None:
        head = self._head(name)
        return self.open(head.entry) if head else None

    def _head(self, name: str) -> _Head | None:
        uri = self._uri_of(name)

        def fetch() -> Any:
            return call_unless((404,), "read", uri, lambda s3: s3.head_object(**place_of(uri)))

        try:
            head = fetch()
        except StorageError as error:
            # S3 calls a missing key forbidden, unless the caller may list the bucket.
            if error.code != ErrorCode.ACCESS_DENIED:
                raise
            is_listed = any(entry.name == name for entry in self._starting_with(name).files)
            head = fetch() if is_listed else None
        if head is None:
            return None
        metadata = {key.lower(): value for key, value in head.get("Metadata", {}).items()}
        entry = Entry(name, head["ContentLength"], head["ETag"])
        return _Head(entry, metadata.get(_MARK), head.get("VersionId"))

    def is_marked(self, name: str, writers: Collection[str]) -> bool:
        head = self._head(name)
        if head is None:
            return False
        return head.writer in writers if head.writer else has_mark(self, head.entry, writers)

    def _mark_if_unmarked(self, name: str) -> None:
        """Adds a mark file if the server, or the uploading release, left the metadata out."""
        if self.writer and not is_private(name):
            head = self._head(name)
            if head and not head.writer:
                self.put(mark_name(head.entry, self.writer), b"")

    def put(self, name: str, data: bytes) -> None:
        call("write", self._uri_of(name), partial(self._put, name, data))

    def create(self, name: str, data: bytes) -> bool:
        request = partial(self._put, name, data, IfNoneMatch="*")
        if call_unless((412,), "write", self._uri_of(name), request) is None:
            return False
        self._mark_if_unmarked(name)
        return True

    def _put(self, name: str, data: bytes, s3: "S3Client", **condition: Any) -> object:
        place = place_of(self._uri_of(name), Metadata=self._metadata, **condition)
        return s3.put_object(**place, Body=data, ContentMD5=content_md5(data))

    def upload(self, name: str, size: int) -> Upload:
        return S3Upload(self._uri_of(name), size, self._metadata)

    def commit(self, name: str, ticket: str) -> None:
        uri, (upload_id, etags) = self._uri_of(name), json.loads(ticket)
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        options = place_of(uri, UploadId=upload_id, MultipartUpload={"Parts": parts})

        def complete(s3: "S3Client") -> object:
            return s3.complete_multipart_upload(**options, IfNoneMatch="*")

        # Some servers ignore the condition, so the key is looked up first.
        reply = None if self._head(name) else call_unless((404, 409, 412), "write", uri, complete)
        if reply:
            self._mark_if_unmarked(name)
        elif not (stored := self._head(name)):
            raise upload_gone(uri)
        elif not self._came_from(stored, upload_id, len(etags)):
            raise taken(uri)

    def _came_from(self, stored: _Head, upload_id: str, parts: int) -> bool:
        """Tells a repeated commit from one that lost to a rival, which S3 answers alike."""
        if not stored.entry.version.strip('"').endswith(f"-{parts}"):
            return False
        if stored.writer:
            return stored.writer == self.writer
        return upload_id not in open_uploads(self._uri_of(stored.entry.name))

    def abort_uploads(self, names: set[str]) -> None:
        def abort_all(uri: str) -> None:
            for upload_id in open_uploads(uri):
                abort_upload(uri, upload_id)

        map_in_threads(abort_all, map(self._uri_of, names))

    def move(self, name: str, new_name: str, on_progress: Callable[[int], None]) -> None:
        old, new = self._head(name), self._head(new_name)
        if old is None:
            if new is None:
                message = f"{self._uri_of(name)} was deleted during the job"
                raise StorageError(ErrorCode.NOT_FOUND, message)
            return
        if new is None:
            self.commit(new_name, self._copy(old, new_name, on_progress))
        elif new.entry.size != old.entry.size or not self.is_marked(new_name, [self.writer or ""]):
            raise taken(self._uri_of(new_name))
        self.purge(name)

    def _copy(self, old: _Head, new_name: str, on_progress: Callable[[int], None]) -> str:
        name, size, _ = old.entry
        uris = self._uri_of(name), self._uri_of(new_name)
        ticket = copy_in_parts(*uris, size, self._metadata, on_progress)
        # SeaweedFS would refuse CopySourceIfMatch for every multipart object.
        if self._head(name) != old:
            raise taken(self._uri_of(name))
        return ticket

    def purge(self, name: str) -> None:
        if (head := self._head(name)) is None:
            return
        if head.version_id:
            with suppress(StorageError):  # The right to delete a version is optional.
                self.delete(name, VersionId=head.version_id)
                return
        self.delete(name)

    def delete(self, name: str, **version: Any) -> None:
        uri = self._uri_of(name)
        call_unless((404,), "delete", uri, lambda s3: s3.delete_object(**place_of(uri), **version))

    def probe(self) -> None:
        self.reach()  # Some servers accept a write to a bucket that does not exist.
        # Rights are checked before the condition, so only the first probe stores anything.
        self.create(_PROBE_NAME, b"")

    def reach(self) -> None:
        # Rights that are limited to a prefix would not allow HeadBucket.
        options: dict[str, Any] = {"Bucket": self._bucket, "Prefix": self._prefix, "MaxKeys": 1}
        call("reach", self.uri, lambda s3: s3.list_objects_v2(**options))

    def check_permissions(self, name: str, moves: bool) -> None:
        # The rights to clean up come first, so that a refusal leaves no bytes behind.
        self.delete(name)
        self.abort_uploads({name})
        abort_upload(self._uri_of(name), begin_upload(self._uri_of(name), self._metadata))
        try:
            upload = self.upload(name, 1)
            upload.write(b"1")
            self.commit(name, upload.finish())
            if head := self._head(name):
                self.open(head.entry).require_readable()
                if moves:
                    self._copy(head, name, lambda size: None)
        finally:
            self.abort_uploads({name})
            self.purge(name)
