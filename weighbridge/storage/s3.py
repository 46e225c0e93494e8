"""Prefixes in S3, and in servers that speak its protocol."""

import json
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.storage.files import Entry, File, Folder, Listing, Upload, taken, upload_gone
from weighbridge.storage.marks import has_mark, is_private, mark_name
from weighbridge.storage.s3_client import bucket_and_key, call, call_unless
from weighbridge.storage.s3_upload import (
    S3Upload,
    abort_upload,
    begin_upload,
    content_md5,
    copy_in_parts,
    open_uploads,
    place_of,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MARK = "weighbridge-writer"
_PROBE_NAME = ".probe"
_REQUESTS_AT_ONCE = 8


class _Head(NamedTuple):
    entry: Entry
    writer: str | None
    version_id: str | None


class S3File(File):
    remote = True

    def _read(self, start: int, stop: int) -> bytes:
        def get(s3: "S3Client") -> bytes:
            span = f"bytes={start}-{stop - 1}"
            reply = s3.get_object(**place_of(self.uri), Range=span, IfMatch=self.version)
            return reply["Body"].read()

        data = call_unless((412, 416), "read", self.uri, get)
        if data is None:
            raise self._changed()
        return data


class S3Folder(Folder):
    """An object's mark is part of its metadata, so whoever replaces the object drops the mark."""

    def __init__(self, uri: str, writer: str | None = None) -> None:
        if not bucket_and_key(uri)[0]:
            raise RequestError(
                ErrorCode.INVALID_REQUEST, f"{uri} names no bucket; use s3://bucket/prefix"
            )
        self.uri, self.writer = uri.rstrip("/"), writer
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
        return S3File(self._uri_of(entry.name), entry)

    def file(self, name: str) -> File | None:
        head = self._head(name)
        return self.open(head.entry) if head else None

    def _head(self, name: str) -> _Head | None:
        uri = self._uri_of(name)
        fetch = partial(
            call_unless, (404,), "read", uri, lambda s3: s3.head_object(**place_of(uri))
        )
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

    def _mark_if_bare(self, name: str) -> None:
        """Marks an object apart if its store, or the release that uploaded it, left it unmarked."""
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
        self._mark_if_bare(name)
        return True

    def _put(self, name: str, data: bytes, s3: "S3Client", **condition: Any) -> object:
        place, md5 = place_of(self._uri_of(name)), content_md5(data)
        return s3.put_object(
            **place, Body=data, ContentMD5=md5, Metadata=self._metadata, **condition
        )

    def upload(self, name: str, size: int) -> Upload:
        return S3Upload(self._uri_of(name), size, self._metadata)

    def commit(self, name: str, ticket: str) -> None:
        uri, (upload_id, etags) = self._uri_of(name), json.loads(ticket)

        def complete(s3: "S3Client") -> object:
            return s3.complete_multipart_upload(
                **place_of(uri),
                UploadId=upload_id,
                MultipartUpload={
                    "Parts": [{"PartNumber": n, "ETag": etag} for n, etag in enumerate(etags, 1)]
                },
                IfNoneMatch="*",
            )

        # A look comes first, for the stores that ignore the condition.
        reply = None if self._head(name) else call_unless((404, 409, 412), "write", uri, complete)
        if reply:
            self._mark_if_bare(name)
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

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            [*pool.map(abort_all, map(self._uri_of, names))]

    def move(self, name: str, new_name: str, on_progress: Callable[[int], None]) -> None:
        old, new = self._head(name), self._head(new_name)
        if old is None:
            if new is None:
                raise StorageError(
                    ErrorCode.NOT_FOUND, f"{self._uri_of(name)} was deleted during the job"
                )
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
        # Not by CopySourceIfMatch, which SeaweedFS refuses for every multipart object.
        if self._head(name) != old:
            raise taken(self._uri_of(name))
        return ticket

    def delete(self, name: str) -> None:
        self._delete(name)

    def purge(self, name: str) -> None:
        if (head := self._head(name)) is None:
            return
        if head.version_id:
            with suppress(StorageError):  # The right to delete a version is optional.
                self._delete(name, VersionId=head.version_id)
                return
        self._delete(name)

    def _delete(self, name: str, **version: Any) -> None:
        uri = self._uri_of(name)
        call_unless((404,), "delete", uri, lambda s3: s3.delete_object(**place_of(uri), **version))

    def probe(self) -> None:
        self.reach()  # Some servers accept a write to a bucket that does not exist.
        # Rights are checked before the condition, so only the first probe stores anything.
        self.create(_PROBE_NAME, b"")

    def reach(self) -> None:
        # Not by HeadBucket, which rights that are limited to a prefix do not allow.
        options: dict[str, Any] = {"Bucket": self._bucket, "Prefix": self._prefix, "MaxKeys": 1}
        call("reach", self.uri, lambda s3: s3.list_objects_v2(**options))

    def rehearse(self, name: str, moves: bool) -> None:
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
