"""Signs links with which anyone can download a published file straight from S3."""

import bisect
import time
from collections.abc import Sequence

from botocore.credentials import Credentials, RefreshableCredentials

from weighbridge.storage.s3 import S3Folder
from weighbridge.storage.s3_client import bucket_and_key, signing_client
from weighbridge.storage.s3_errors import storage_errors
from weighbridge.storage.settings import StorageSettings


def sign_links(
    folder: str, names: Sequence[str], seconds: int, endpoint: str | None
) -> tuple[list[str], int]:
    """Returns a link to each file, and the time at which they stop working.

    A signature covers the host's name, so `endpoint` is the server as the reader reaches it.
    """
    S3Folder(folder).reach()  # Its answer tells the bucket's region.
    bucket, prefix = bucket_and_key(f"{folder.rstrip('/')}/")
    is_paid = bucket in StorageSettings.read().s3_requester_pays_buckets
    place = {"Bucket": bucket, **({"RequestPayer": "requester"} if is_paid else {})}
    with storage_errors("sign a link to", folder):
        signer, credentials = signing_client(bucket, endpoint)
        sign, now = signer.generate_presigned_url, int(time.time())
        seconds = _within_life_of(credentials, seconds)
        links = [sign("get_object", place | {"Key": prefix + name}, seconds) for name in names]
    return links, now + seconds


def _within_life_of(credentials: Credentials | None, seconds: int) -> int:
    if not isinstance(credentials, RefreshableCredentials):
        return seconds
    credentials.get_frozen_credentials()  # They are renewed now, if it is time.
    # botocore does not say when they end, only whether they do within a given time.
    return max(1, bisect.bisect_left(range(1, seconds + 1), True, key=credentials.refresh_needed))
