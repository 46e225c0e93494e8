"""Sorts S3's failures into transient and final, and says in our terms what to do about each."""

from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import (
    NoCredentialsError,
    StorageError,
    TransientError,
    WeighbridgeError,
)
from weighbridge.storage.retries import asked_wait

# They come with a status that looks final, or with 200. Some are from STS or KMS.
_TRANSIENT_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IDPCommunicationError",
    "IncompleteBody",
    "InternalError",
    "KMS.KMSInternalException",
    "KMS.ThrottlingException",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
_CREDENTIAL_CODES = {
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidAccessKeyId",
    "InvalidIdentityToken",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_FULL_CODES = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
_WRITE = "s3:PutObject, and any encryption that the bucket demands (WEIGHBRIDGE_S3_ENCRYPTION)"
_READ = "s3:GetObject, and kms:Decrypt if a KMS key is used"
_NEEDS = {
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
    "CompleteMultipartUpload": _WRITE,
    "CreateMultipartUpload": _WRITE,
    "DeleteObject": "s3:DeleteObject",
    "GetObject": _READ,
    "HeadObject": _READ,
    "ListMultipartUploads": "s3:ListBucketMultipartUploads on the bucket",
    "ListObjectsV2": "s3:ListBucket, and for a bucket whose requester pays, its name in "
    "WEIGHBRIDGE_S3_REQUESTER_PAYS_BUCKETS",
    "PutObject": _WRITE,
    "UploadPart": "s3:PutObject, and kms:Decrypt if a KMS key is used",
    "UploadPartCopy": "s3:GetObject and s3:PutObject",
}
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


def status_of(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


@contextmanager
def storage_errors(action: str, uri: str) -> Iterator[None]:
    failure = f"cannot {action} {uri}"
    try:
        yield
    except exceptions.ClientError as error:
        raise _translate(error, f"{failure}: {error}") from error
    except _NETWORK_ERRORS as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            message = f"{failure}: {error}; set AWS_CA_BUNDLE"
            raise StorageError(ErrorCode.STORAGE_ERROR, message) from error
        raise _unavailable(f"S3 does not answer; {failure}: {error}") from error
    except (exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError) as error:
        raise _unavailable(f"the source of AWS credentials fails; {failure}: {error}") from error
    except exceptions.NoCredentialsError as error:
        raise NoCredentialsError(
            ErrorCode.ACCESS_DENIED,
            f"{failure}: no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE, or name a public bucket in WEIGHBRIDGE_S3_UNSIGNED_BUCKETS",
        ) from error
    except exceptions.BotoCoreError as error:
        raise StorageError(ErrorCode.STORAGE_ERROR, f"{failure}: {error}") from error


def _translate(error: exceptions.ClientError, failure: str) -> WeighbridgeError:
    status, code = status_of(error), error.response.get("Error", {}).get("Code")
    if status == 507 or code in _FULL_CODES:
        return StorageError(ErrorCode.NO_SPACE, failure)
    if status == 501 or code == "NotImplemented":
        needs = "If-None-Match on writes, and UploadPartCopy for a file that loads without a config"
        message = f"{failure}; a destination's store needs {needs}"
        return StorageError(ErrorCode.STORAGE_ERROR, message)
    if code in _TRANSIENT_CODES or status >= 500 or status in (408, 429, 499):
        headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        return _unavailable(f"S3 is busy or failing; {failure}", asked_wait(headers))
    if code in _CREDENTIAL_CODES:
        message = f"{failure}; renew or correct the AWS_* credentials"
        return StorageError(ErrorCode.ACCESS_DENIED, message)
    if status in (401, 403):
        needs = _NEEDS.get(error.operation_name, "other AWS_* credentials")
        return StorageError(ErrorCode.ACCESS_DENIED, f"{failure}; this needs {needs}")
    if status == 404:
        return StorageError(ErrorCode.NOT_FOUND, f"{failure}; check the bucket and the key")
    return StorageError(ErrorCode.STORAGE_ERROR, failure)


def _unavailable(message: str, retry_after: float | None = None) -> TransientError:
    return TransientError(ErrorCode.STORAGE_UNAVAILABLE, message, retry_after)
