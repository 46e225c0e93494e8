"""A multipart upload that is left open, so that nothing shows until the ledger picks a winner."""

import base64
import hashlib
import json
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress

from weighbridge.errors import WeighbridgeError
from weighbridge.storage.files import Upload
from weighbridge.storage.s3_client import client, explained

_MIN_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 6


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
        self._part, self._filled = bytearray(self._part_size), 0
        self._etags: list[Future[str]] = []
        self._in_flight: dict[Future[str], bytearray] = {}
        with explained("write", self._uri):
            self._id = self._client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT)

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
        """That of any part which has arrived, so that one slow request holds up no other."""
        if len(self._in_flight) < _PARTS_IN_FLIGHT:
            return bytearray(self._part_size)
        arrived = wait(self._in_flight, return_when=FIRST_COMPLETED).done.pop()
        arrived.result()
        return self._in_flight.pop(arrived)

    def _send(self, number: int, part: bytearray) -> str:
        with explained("write", self._uri):
            return self._client.upload_part(
                Bucket=self._bucket,
                Key=self._key,
                UploadId=self._id,
                PartNumber=number,
                # boto3 sends a bytearray at once, and bytes in copies after a `100 Continue`.
                Body=part,  # type: ignore[arg-type]
                ContentMD5=content_md5(part),
            )["ETag"]

    def finish(self) -> str:
        if self._filled or not self._etags:
            self._start_sending(self._part[: self._filled])
        etags = [etag.result() for etag in self._etags]
        self._senders.shutdown()
        return json.dumps([self._id, etags])

    def abort(self) -> None:
        self._senders.shutdown(cancel_futures=True)
        with suppress(WeighbridgeError), explained("abort", self._uri):
            self._client.abort_multipart_upload(
                Bucket=self._bucket, Key=self._key, UploadId=self._id
            )
