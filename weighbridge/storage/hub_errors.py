"""Sorts the Hub's failures into transient and final, and passes its own reason on."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError, TransientError, WeighbridgeError
from weighbridge.storage.retries import asked_wait

TIMEOUT_SECONDS = 60
_MAX_REASON_LENGTH = 500


@contextmanager
def storage_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        raise _translate(error, uri) from error
    except HFValidationError as error:
        raise RequestError(ErrorCode.INVALID_REQUEST, f"{uri}: {error}") from error
    except httpx2.HTTPError as error:
        failure = f"cannot read {uri}: {error!r}"
        if "CERTIFICATE_VERIFY_FAILED" in failure:
            raise StorageError(ErrorCode.STORAGE_ERROR, f"{failure}; set SSL_CERT_FILE") from error
        raise unavailable(f"the Hub does not answer; {failure}") from error


def unavailable(message: str, retry_after: float | None = None) -> TransientError:
    return TransientError(ErrorCode.HUB_UNAVAILABLE, message, retry_after)


def not_cached(uri: str) -> StorageError:
    return StorageError(
        ErrorCode.NOT_FOUND,
        f"{uri} is not in the Hub's cache on this machine, and HF_HUB_OFFLINE is set; fetch it "
        "with `hf download`, or unset HF_HUB_OFFLINE",
    )


def _translate(error: HfHubHTTPError, uri: str) -> WeighbridgeError:
    status, headers = error.response.status_code, error.response.headers
    reason = (error.server_message or "")[:_MAX_REASON_LENGTH]
    answer = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
    if status == 429:
        limit = parse_ratelimit_headers(headers)
        # The Hub counts whole seconds, so its window may last a moment longer than it says.
        wait = limit.reset_in_seconds + 1 if limit and not limit.remaining else asked_wait(headers)
        return unavailable(
            f"the Hub's rate limit is used up{f' for the next {wait:.0f} s' if wait else ''}, so "
            f"{uri} cannot be read; an HF_TOKEN, or a paid account's, has a higher limit",
            wait,
        )
    if status >= 500 or status == 408:
        message = f"the Hub is failing; cannot read {uri} ({answer})"
        return unavailable(message, asked_wait(headers))
    if isinstance(error, GatedRepoError):
        cure = "accept its terms on the Hub, and set HF_TOKEN where the job runs"
        return StorageError(ErrorCode.ACCESS_DENIED, f"{uri} is gated ({answer}); {cure}")
    if isinstance(error, RevisionNotFoundError):
        return StorageError(
            ErrorCode.NOT_FOUND,
            f"{uri}: there is no such branch, tag or commit; write a slash in its name as %2F",
        )
    if isinstance(error, RepositoryNotFoundError) or status == 404:
        cure = "check the name, or set HF_TOKEN where the job runs"
        return StorageError(
            ErrorCode.NOT_FOUND, f"{uri} is not on the Hub, or is private ({answer}); {cure}"
        )
    if status in (401, 403):
        cure = "check HF_TOKEN where the job runs"
        return StorageError(ErrorCode.ACCESS_DENIED, f"the Hub refuses {uri} ({answer}); {cure}")
    return StorageError(ErrorCode.STORAGE_ERROR, f"cannot read {uri} ({answer})")
