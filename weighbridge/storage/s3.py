"""Prefixes in S3, and in servers that speak its protocol."""

import json
from concurrent.futures import ThreadPoolExecutor

from botocore.exceptions import ClientError, IncompleteReadError, ResponseStreamingError

from weighbridge.errors import RequestError
from weighbridge.storage.files import Entry, File, Folder, Listing, Upload, taken
from weighbridge.storage.s3_client import client, explained, status_of
from weighbridge.storage.s3_upload import S3Upload, content_md5, part_size

_READ_ATTEMPTS = 3
_COPY_PART_BYTES = 256 << 20


class S3File(File):
    remote = True

    def __init__(self, bucket: str, key: str, entry: Entry) -> None:
        super().__init__(f"s3://{bucket}/{key}", entry)
        self._bucket, self._key, self._client = bucket, key, client()

    def _read(self, start: int, stop: int) -> bytes:
        with explained("read", self.uri):
            # boto3 retries a request, but not a body that breaks off.
            for _ in range(_READ_ATTEMPTS - 1):
                try:
                    return self._get(start, stop)
                except (IncompleteReadError, ResponseStreamingError):
                    continue
            return self._get(start, stop)

    def _get(self, start: int, stop: int) -> bytes:
        try:
            return self._client.get_object(
                Bucket=self._bucket,
                Key=self._key,
                Range=f"bytes={start}-{stop - 1}",
                IfMatch=self.version,
            )["Body"].read()
        except ClientError as error:
            if status_of(error) in (412, 416):
                raise self._changed() from error
            raise


class S3Folder(Folder):
    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/")
        self._bucket, _, prefix = self.uri.removeprefix("s3://").partition("/")
        if not uri.removeprefix("s3://").partition("/")[0]:
            raise RequestError("invalid_request", f"{uri} names no bucket; use s3://bucket/prefix")
        self._prefix = f"{prefix}/" if prefix else ""
        with explained("reach", uri):
            self._client = client()

    def list(self, subfolder: str = "") -> Listing:
        prefix = f"{self._prefix}{subfolder}/" if subfolder else self._prefix
        files, folders = [], []
        with explained("list", self.uri):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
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

    def open(self, entry: Entry) -> File:
        return S3File(self._bucket, self._prefix + entry.name, entry)

    def file(self, name: str) -> File | None:
        with explained("read", f"{self.uri}/{name}"):
            try:
                head = self._client.head_object(Bucket=self._bucket, Key=self._prefix + name)
            except ClientError as error:
                if status_of(error) == 404:
                    return None
                raise
        return self.open(Entry(name, head["ContentLength"], head["ETag"]))

    def put(self, name: str, data: bytes) -> None:
        with explained("write", f"{self.uri}/{name}"):
            self._client.put_object(
                Bucket=self._bucket,
                Key=self._prefix + name,
                Body=data,
                ContentMD5=content_md5(data),
            )

    def create(self, name: str, data: bytes) -> bool:
        with explained("write", f"{self.uri}/{name}"):
            try:
                self._client.put_object(
                    Bucket=self._bucket,
                    Key=self._prefix + name,
                    Body=data,
                    ContentMD5=content_md5(data),
                    IfNoneMatch="*",
                )
            except ClientError as error:
                if status_of(error) == 412:
                    return False
                raise
        return True

    def upload(self, name: str, size: int) -> Upload:
        return S3Upload(self._bucket, self._prefix + name, size)

    def commit(self, name: str, ticket: str) -> None:
        upload_id, etags = json.loads(ticket)
        with explained("write", f"{self.uri}/{name}"):
            try:
                self._client.complete_multipart_upload(
                    Bucket=self._bucket,
                    Key=self._prefix + name,
                    UploadId=upload_id,
                    MultipartUpload={
                        "Parts": [{"PartNumber": n, "ETag": e} for n, e in enumerate(etags, 1)]
                    },
                    IfNoneMatch="*",
                )
            except ClientError as error:
                # A repeat is answered like a rival. A multipart ETag ends in its count of parts,
                # which sorts out most rivals; the check of the stored bytes finds the rest.
                stored = self.file(name) if status_of(error) in (404, 412) else None
                if stored is None:
                    raise
                if not stored.version.strip('"').endswith(f"-{len(etags)}"):
                    raise taken(stored.uri) from error

    def abort_uploads(self, names: set[str]) -> None:
        keys = {self._prefix + name for name in names}
        with explained("clean up", self.uri):
            pages = self._client.get_paginator("list_multipart_uploads")
            found = pages.paginate(Bucket=self._bucket, Prefix=self._prefix)
            for upload in [upload for page in found for upload in page.get("Uploads", ())]:
                if upload["Key"] in keys:
                    self._abort(upload["Key"], upload["UploadId"])

    def _abort(self, key: str, upload_id: str) -> None:
        try:
            self._client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload_id)
        except ClientError as error:
            if status_of(error) != 404:
                raise

    def move(self, name: str, new_name: str) -> None:
        old, new = self.file(name), self.file(new_name)
        if old and new and old.size != new.size:
            raise taken(new.uri)
        if not new:
            with explained("write", f"{self.uri}/{new_name}"):
                self.commit(new_name, self._copy(name, new_name))
        self.delete(name)

    def _copy(self, name: str, new_name: str) -> str:
        """Copies within the server, in parts, since one request copies 5 GB at most."""
        bucket, old_key, key = self._bucket, self._prefix + name, self._prefix + new_name
        head = self._client.head_object(Bucket=bucket, Key=old_key)
        size = head["ContentLength"]
        step = max(_COPY_PART_BYTES, part_size(size))
        upload_id = self._client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]

        def copy_part(start: int) -> str:
            return self._client.upload_part_copy(
                Bucket=bucket,
                Key=key,
                UploadId=upload_id,
                PartNumber=start // step + 1,
                CopySource={"Bucket": bucket, "Key": old_key},
                CopySourceRange=f"bytes={start}-{min(start + step, size) - 1}",
            )["CopyPartResult"]["ETag"]

        with ThreadPoolExecutor(8) as pool:
            etags = [*pool.map(copy_part, range(0, size, step))]
        # Not by CopySourceIfMatch, which SeaweedFS refuses for every multipart object.
        if self._client.head_object(Bucket=bucket, Key=old_key)["ETag"] != head["ETag"]:
            raise taken(f"{self.uri}/{name}")
        return json.dumps([upload_id, etags])

    def delete(self, name: str) -> None:
        with explained("delete", f"{self.uri}/{name}"):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def probe(self) -> None:
        # Some servers accept a write to a bucket that does not exist.
        with explained("reach", self.uri):
            self._client.head_bucket(Bucket=self._bucket)
