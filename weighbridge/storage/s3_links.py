"""Links with which anyone can download a published file straight from S3."""

import bisect
import time
from collections.abc import Sequence

from botocore.credentials import RefreshableCredentials

from weighbridge.storage.s3 import S3Folder
from weighbridge.storage.s3_client import bucket_and_key, session, signing_client
from weighbridge.storage.s3_errors import explained
from weighbridge.storage.settings import storage_settings


def sign_links(
    folder: str, names: Sequence[str], seconds: int, endpoint: str | None
) -> tuple[list[str], int]:
    """Returns a link to each file, and the time at which they stop working.

    A signature covers the host's name, so `endpoint` is the server as the reader reaches it.
    """
    S3Folder(folder).reach()  # Its answer tells the bucket's region.
    bucket, prefix = bucket_and_key(f"{folder.rstrip('/')}/")
    is_paid = bucket in storage_settings().s3_requester_pays_buckets
    place = {"Bucket": bucket, **({"RequestPayer": "requester"} if is_paid else {})}
    with explained("sign a link to", folder):
        sign, now = signing_client(bucket, endpoint).generate_presigned_url, int(time.time())
        seconds = _within_life_of_credentials(bucket, seconds)
        links = [sign("get_object", place | {"Key": prefix + name}, seconds) for name in names]
    return links, now + seconds


def _within_life_of_credentials(bucket: str, seconds: int) -> int:
    credentials = session(bucket).get_credentials()
    if not isinstance(credentials, RefreshableCredentials):
        return seconds
    credentials.get_frozen_credentials()  # They are renewed now, if it is time.
    # botocore does not say when they end, only whether they do within a given time.
    return max(1, bisect.bisect_left(range(1, seconds + 1), True, key=credentials.refresh_needed))
