"""A multipart upload that is left open, so that nothing shows until the ledger picks a winner."""

import base64
import hashlib
import json
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from weighbridge.errors import WeighbridgeError
from weighbridge.storage.files import Upload
from weighbridge.storage.s3_client import client, explained

_MIN_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 4


def part_size(file_size: int) -> int:
    return max(_MIN_PART_BYTES, -(-file_size // _MAX_PARTS))


def content_md5(data: bytes | bytearray) -> str:
    """The one checksum that every S3 server verifies."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


class S3Upload(Upload):
    def __init__(self, bucket: str, key: str, size: int) -> None:
        self._bucket, self._key, self._uri = bucket, key, f"s3://{bucket}/{key}"
        self._client = client()
        self._part_size = part_size(size)
        self._pending = bytearray()
        self._etags: list[Future[str]] = []
        with explained("write", self._uri):
            self._id = self._client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT)

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            room = self._part_size - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]
            if len(self._pending) == self._part_size:
                self._flush()

    def _flush(self) -> None:
        if len(self._etags) >= _PARTS_IN_FLIGHT:
            self._etags[-_PARTS_IN_FLIGHT].result()
        self._etags.append(self._senders.submit(self._send, len(self._etags) + 1, self._pending))
        self._pending = bytearray()

    def _send(self, number: int, part: bytearray) -> str:
        with explained("write", self._uri):
            return self._client.upload_part(
                Bucket=self._bucket,
                Key=self._key,
                UploadId=self._id,
                PartNumber=number,
                Body=bytes(part),
                ContentMD5=content_md5(part),
            )["ETag"]

    def finish(self) -> str:
        if self._pending or not self._etags:
            self._flush()
        etags = [etag.result() for etag in self._etags]
        self._senders.shutdown()
        return json.dumps([self._id, etags])

    def abort(self) -> None:
        self._senders.shutdown(cancel_futures=True)
        with suppress(WeighbridgeError), explained("abort", self._uri):
            self._client.abort_multipart_upload(
                Bucket=self._bucket, Key=self._key, UploadId=self._id
            )
