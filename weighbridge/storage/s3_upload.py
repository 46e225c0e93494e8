"""Leaves multipart uploads open, so that nothing shows until the ledger accepts an attempt."""

import base64
import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING

from weighbridge.contract.errors import WeighbridgeError
from weighbridge.storage.files import Upload, upload_gone
from weighbridge.storage.s3_client import bucket_and_key, call, call_unless, place_of

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_MIN_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
PARTS_IN_FLIGHT = 6
_COPY_PART_BYTES = 256 << 20
_COPIES_IN_FLIGHT = 8


def _part_size(file_size: int) -> int:
    return max(_MIN_PART_BYTES, -(-file_size // _MAX_PARTS))


def content_md5(data: bytes | bytearray) -> str:
    """Returns the one checksum that every S3 server verifies."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def begin_upload(uri: str, metadata: Mapping[str, str]) -> str:
    """Returns the upload's id."""
    options = place_of(uri, Metadata=metadata)
    return call("write", uri, lambda s3: s3.create_multipart_upload(**options))["UploadId"]


def open_uploads(uri: str) -> list[str]:
    """Returns the ids of one key's unfinished uploads. MinIO lists none by a shorter prefix."""
    bucket, key = bucket_and_key(uri)

    def fetch(s3: "S3Client") -> list[str]:
        pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=key)
        uploads = [upload for page in pages for upload in page.get("Uploads", ())]
        return [upload["UploadId"] for upload in uploads if upload["Key"] == key]

    return call("list the uploads of", uri, fetch)


def abort_upload(uri: str, upload_id: str) -> None:
    options = place_of(uri, UploadId=upload_id)
    call_unless((404,), "clean up", uri, lambda s3: s3.abort_multipart_upload(**options))


def _add_part(uri: str, request: "Callable[[S3Client], str]") -> str:
    etag = call_unless((404,), "write", uri, request)
    if etag is None:
        raise upload_gone(uri)
    return etag


def copy_in_parts(
    old: str, new: str, size: int, metadata: Mapping[str, str], on_progress: Callable[[int], None]
) -> str:
    """Returns the ticket of a copy within the server. One request copies 5 GB at most."""
    step = max(_COPY_PART_BYTES, _part_size(size))
    upload_id = begin_upload(new, metadata)

    def copy_part(start: int) -> str:
        stop = min(start + step, size)
        part = place_of(new, UploadId=upload_id, PartNumber=start // step + 1)
        part |= {"CopySource": place_of(old), "CopySourceRange": f"bytes={start}-{stop - 1}"}
        etag = _add_part(new, lambda s3: s3.upload_part_copy(**part)["CopyPartResult"]["ETag"])
        on_progress(stop - start)
        return etag

    with ThreadPoolExecutor(_COPIES_IN_FLIGHT) as pool:
        return json.dumps([upload_id, list(pool.map(copy_part, range(0, size, step)))])


class S3Upload(Upload):
    def __init__(self, uri: str, size: int, metadata: Mapping[str, str]) -> None:
        self._uri = uri
        self._part_size = _part_size(size)
        self._part, self._filled = bytearray(self._part_size), 0
        self._etags: list[Future[str]] = []
        self._in_flight: dict[Future[str], bytearray] = {}
        self._id = begin_upload(uri, metadata)
        self._senders = ThreadPoolExecutor(PARTS_IN_FLIGHT)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            count = min(len(rest), self._part_size - self._filled)
            memoryview(self._part)[self._filled : self._filled + count] = rest[:count]
            self._filled += count
            rest = rest[count:]
            if self._filled == self._part_size:
                self._start_sending(self._part)
                self._part, self._filled = self._free_buffer(), 0

    def _start_sending(self, part: bytearray) -> None:
        self._etags.append(self._senders.submit(self._send, len(self._etags) + 1, part))
        self._in_flight[self._etags[-1]] = part

    def _free_buffer(self) -> bytearray:
        """Reuses the buffer of any part that has arrived, so a slow request holds up no other."""
        if len(self._in_flight) < PARTS_IN_FLIGHT:
            return bytearray(self._part_size)
        arrived = wait(self._in_flight, return_when=FIRST_COMPLETED).done.pop()
        arrived.result()
        return self._in_flight.pop(arrived)

    def _send(self, number: int, part: bytearray) -> str:
        # boto3 sends a bytearray at once, and bytes in copies after a `100 Continue`.
        options = place_of(self._uri, UploadId=self._id, PartNumber=number, Body=part)
        md5 = content_md5(part)
        return _add_part(self._uri, lambda s3: s3.upload_part(**options, ContentMD5=md5)["ETag"])

    def finish(self) -> str:
        if self._filled or not self._etags:
            self._start_sending(self._part[: self._filled])
        etags = [etag.result() for etag in self._etags]
        self._senders.shutdown()
        return json.dumps([self._id, etags])

    def abort(self) -> None:
        self._senders.shutdown(cancel_futures=True)
        with suppress(WeighbridgeError):
            abort_upload(self._uri, self._id)
