"""The boto3 client, and its failures in our terms."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import boto3
from botocore import exceptions
from botocore.config import Config

from weighbridge.errors import StorageError, TransientError, WeighbridgeError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


def client(endpoint: str | None = None) -> "S3Client":
    settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _client(settings, endpoint)


def presign(uri: str, seconds: int, endpoint: str | None) -> str:
    """A signature covers the host's name, so `endpoint` is the server as the reader reaches it."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    with explained("sign a link to", uri):
        place = {"Bucket": bucket, "Key": key}
        return client(endpoint).generate_presigned_url("get_object", place, seconds)


@cache
def _client(settings: tuple[tuple[str, str], ...], endpoint: str | None) -> "S3Client":
    config = Config(
        signature_version="s3v4",
        # The default checksums use a framing that some S3 servers store as part of the object.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        # Data goes with its MD5, which the signature covers and the server verifies.
        s3={"payload_signing_enabled": False},
        retries={"mode": "standard", "total_max_attempts": 5},
        connect_timeout=10,
        max_pool_connections=64,
    )
    made = boto3.Session().client("s3", endpoint_url=endpoint, config=config)
    made.meta.events.register("before-call.s3.UploadPart", _declare_binary)
    return made


def _declare_binary(params: dict[str, Any], **_: Any) -> None:
    """By the name that AWS uses. SeaweedFS otherwise takes FP8 for text, and compresses it."""
    params["headers"]["Content-Type"] = "binary/octet-stream"


def status_of(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _translate(error: exceptions.ClientError, failure: str) -> WeighbridgeError:
    status = status_of(error)
    if status == 404:
        return StorageError("not_found", f"{failure}; check the bucket and the key")
    if status in (401, 403):
        return StorageError("access_denied", f"{failure}; check the AWS_* credentials' rights")
    if status >= 500 or status in (408, 409, 429):
        return TransientError("storage_unavailable", failure)
    return StorageError("storage_error", failure)


@contextmanager
def explained(action: str, uri: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise _translate(error, f"cannot {action} {uri}: {error}") from error
    except _NETWORK_ERRORS as error:
        raise TransientError("storage_unavailable", f"cannot {action} {uri}: {error}") from error
    except exceptions.NoCredentialsError as error:
        raise StorageError(
            "access_denied",
            f"cannot {action} {uri}: no credentials; set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
        ) from error
    except exceptions.BotoCoreError as error:
        raise StorageError("storage_error", f"cannot {action} {uri}: {error}") from error
