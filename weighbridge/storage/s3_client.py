"""Sets up the boto3 clients as the operator says, and makes every call to them."""

import os
import threading
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.model import OperationModel

from weighbridge.storage.retries import with_retries
from weighbridge.storage.s3_errors import status_of, storage_errors
from weighbridge.storage.settings import StorageSettings

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")

_CONFIG = Config(
    signature_version="s3v4",
    # The default checksums use a framing that some S3 servers store as part of the object.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    # Data goes with its MD5, which the signature covers and the server verifies.
    s3={"payload_signing_enabled": False},
    # The second is for botocore to renew credentials that were refused. Other retries are ours.
    retries={"mode": "standard", "total_max_attempts": 2},
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=64,
)
_session_lock = threading.RLock()  # A boto3 session is not thread-safe, though its clients are.


def bucket_and_key(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def place_of(uri: str, **more: Any) -> dict[str, Any]:
    bucket, key = bucket_and_key(uri)
    return {"Bucket": bucket, "Key": key, **more}


def call(action: str, uri: str, request: "Callable[[S3Client], T]") -> T:
    """Makes a request that is safe to repeat. `action` and `uri` word its failure."""

    def attempt() -> T:
        with storage_errors(action, uri):
            return request(client(bucket_and_key(uri)[0]))

    return with_retries(attempt)


def call_unless(
    statuses: Collection[int], action: str, uri: str, request: "Callable[[S3Client], T]"
) -> T | None:
    """Works as `call` does, but returns None for a refusal with one of these HTTP statuses."""

    def tolerant(s3: "S3Client") -> T | None:
        try:
            return request(s3)
        except exceptions.ClientError as error:
            # The refusal may be that of STS, which was asked for credentials on the way.
            if status_of(error) in statuses and not error.operation_name.startswith("AssumeRole"):
                return None
            raise

    return call(action, uri, tolerant)


class _Connection(NamedTuple):
    client: "S3Client"
    regions: dict[str, str]
    """This holds the region of each bucket whose server has named one, as in a redirect."""


def client(bucket: str) -> "S3Client":
    return _connection_to(bucket).client


def _connection_to(bucket: str) -> _Connection:
    settings = StorageSettings.read()
    is_unsigned = bucket in settings.s3_unsigned_buckets
    is_paid = bucket in settings.s3_requester_pays_buckets
    with _session_lock:
        return _connect(_current_session(is_unsigned), settings, is_unsigned, is_paid)


def signing_client(bucket: str, endpoint: str | None) -> "tuple[S3Client, Credentials | None]":
    """Returns a client for the bucket's own region, as signing a link follows no redirect."""
    with _session_lock:
        s3, regions = _connection_to(bucket)
        is_aws = endpoint is None and ".amazonaws.com" in s3.meta.endpoint_url
        session = _current_session(bucket in StorageSettings.read().s3_unsigned_buckets)
        signer = _signing_client(session, regions.get(bucket), endpoint, is_aws)
        return signer, session.get_credentials()


def _current_session(is_unsigned: bool) -> boto3.Session:
    variables = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _session(variables, is_unsigned)


@cache
def _session(variables: tuple[tuple[str, str], ...], is_unsigned: bool) -> boto3.Session:
    made = boto3.Session()
    # Raised here, the failure is not cached. A client would stay without credentials for good.
    if not is_unsigned and made.get_credentials() is None:
        raise exceptions.NoCredentialsError()
    return made


@cache
def _connect(
    session: boto3.Session, settings: StorageSettings, is_unsigned: bool, is_paid: bool
) -> _Connection:
    config = _CONFIG.merge(Config(signature_version=UNSIGNED)) if is_unsigned else _CONFIG
    made = session.client("s3", config=config)
    options = {
        "ServerSideEncryption": settings.s3_encryption or (settings.s3_kms_key and "aws:kms"),
        "SSEKMSKeyId": settings.s3_kms_key,
        "RequestPayer": "requester" if is_paid else None,
    }
    made.meta.events.register("provide-client-params.s3", partial(_add_options, options))
    made.meta.events.register("before-call.s3.UploadPart", _declare_binary)
    regions: dict[str, str] = {}
    made.meta.events.register("response-received.s3", partial(_note_region, regions))
    return _Connection(made, regions)


@cache
def _signing_client(
    session: boto3.Session, region: str | None, endpoint: str | None, is_aws: bool
) -> "S3Client":
    # By default a link names AWS's global host, which does not know buckets in newer regions.
    config = Config(signature_version="s3v4", s3={"addressing_style": "virtual"} if is_aws else {})
    made = session.client("s3", region, endpoint_url=endpoint, config=config)
    made.meta.events.register("before-sign.s3.GetObject", _move_payer_to_query)
    return made


def _add_options(
    options: dict[str, str | None],
    params: dict[str, Any],
    model: OperationModel,
    context: dict[str, Any],
    **_: Any,
) -> None:
    taken = model.input_shape.members if model.input_shape else {}
    params |= {name: value for name, value in options.items() if value and name in taken}
    context["bucket"] = params.get("Bucket")


def _declare_binary(params: dict[str, Any], **_: Any) -> None:
    """Uses AWS's name for binary data, or SeaweedFS may take codes for text, and pack them."""
    params["headers"]["Content-Type"] = "binary/octet-stream"


def _note_region(
    regions: dict[str, str],
    parsed_response: dict[str, Any] | None,
    context: dict[str, Any],
    **_: Any,
) -> None:
    reply = parsed_response or {}
    headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    if region := headers.get("x-amz-bucket-region") or reply.get("Error", {}).get("Region"):
        regions[context["bucket"]] = region


def _move_payer_to_query(request: Any, **_: Any) -> None:
    """Puts the consent to pay into the link, as whoever follows one sends no header of ours."""
    if payer := request.headers.get("x-amz-request-payer"):
        del request.headers["x-amz-request-payer"]
        request.params["x-amz-request-payer"] = payer
