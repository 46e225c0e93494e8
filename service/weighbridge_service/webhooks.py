"""Tells a pipeline of a job's end, as the Standard Webhooks specification describes."""

import asyncio
import base64
import hmac
import json
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from importlib.metadata import version
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import httpx2

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.contract.job import Job
from weighbridge.contract.request import Webhook
from weighbridge_service.settings import ServiceSettings

TIMEOUT_SECONDS = 15
PAUSES_SECONDS = (5, 300, 1800, 7200, 18_000, 36_000, 50_400, 72_000, 86_400)
"""The pauses between attempts follow the specification, and add up to about 75 hours."""

_JITTER = 0.2
_MAX_MESSAGE_CHARACTERS = 1000

_tls_context = cache(httpx2.create_ssl_context)


class Attempt(NamedTuple):
    delivered: bool
    may_retry: bool
    description: str
    """The event log shows this, so it omits the URL's path and query, which may be secret."""

    retry_after: float = 0


def receiver_of(webhook: Webhook | None) -> tuple[str, str]:
    """Returns the webhook's host and its path."""
    parts = urlsplit(webhook.url if webhook else "")
    return parts.netloc.lower(), parts.path


def pause_after(attempt: Attempt, number: int) -> int | None:
    """Returns the seconds until the attempt that follows a failed one, or None if none does."""
    if not attempt.may_retry or number > len(PAUSES_SECONDS):
        return None
    pause = max(PAUSES_SECONDS[number - 1], min(attempt.retry_after, PAUSES_SECONDS[-1]))
    # Calls that failed together must not come back together.
    return math.ceil(pause * random.uniform(1, 1 + _JITTER))


def _retry_after(text: str) -> float:
    """Reads the header in either of its forms: seconds, or a date."""
    if text.isascii() and text.isdecimal():
        return float(text)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def _url_parts(url: httpx2.URL) -> list[object]:
    segments = unquote(url.raw_path.decode().partition("?")[0]).replace("\\", "/").split("/")
    return [url.scheme, url.host, url.port, *filter(None, segments)]


def require_allowed(url: str, roots: Sequence[str]) -> None:
    """Raises unless the URL is under a root, as parsed by the same client that will call it."""
    try:
        parts = _url_parts(httpx2.URL(url))
    except (httpx2.InvalidURL, ValueError):
        raise RequestError(
            ErrorCode.INVALID_REQUEST, "webhook.url: this is not a valid URL"
        ) from None
    allowed = [_url_parts(httpx2.URL(root)) for root in roots]
    if ".." in parts or not any(parts[: len(root)] == root for root in allowed):
        raise RequestError(
            ErrorCode.NOT_ALLOWED,
            f"webhook.url: this address on {parts[1]} is not one that this service may call; ask "
            "its operator to add it to WEIGHBRIDGE_ALLOW",
        )


def _body(job: Job, public_url: str) -> bytes:
    """Returns a summary of the job, since the job itself may list thousands of files."""
    fields = job.model_dump(mode="json")
    if job.error:
        fields["error"]["message"] = job.error.message[:_MAX_MESSAGE_CHARACTERS]
    job_url = f"{public_url}/jobs/{job.id}"
    data = {name: fields[name] for name in ("id", "status", "verdict", "retry_of", "error")} | {
        "labels": job.request.labels,
        "output_uri": job.output.uri if job.output else None,
        "job_url": job_url,
        "report_url": f"{job_url}/report" if job.status in ("succeeded", "rejected") else None,
    }
    event = {"type": f"job.{job.status}", "timestamp": fields["finished_at"], "data": data}
    return json.dumps(event, separators=(",", ":")).encode()


def _headers(message_id: str, body: bytes, keys: Sequence[bytes]) -> dict[str, str]:
    timestamp = str(int(time.time()))
    signed = f"{message_id}.{timestamp}.".encode() + body
    signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in keys)
    return {
        "content-type": "application/json",
        "user-agent": f"weighbridge/{version('weighbridge')}",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
    }


def send(job: Job, url: str, settings: ServiceSettings) -> Attempt:
    body = _body(job, settings.public_url or "")
    # A job that has failed may turn out to have published, and that is another message.
    message_id = f"msg_{job.id}_failed" if job.status == "failed" else f"msg_{job.id}"
    headers = _headers(message_id, body, settings.webhook_keys)
    try:
        require_allowed(url, settings.webhook_allow)  # The list may have changed since.
        return asyncio.run(_post(url, body, headers))
    except RequestError as error:
        return Attempt(False, False, error.message)
    except (httpx2.HTTPError, TimeoutError) as error:
        description = f"{httpx2.URL(url).host} did not answer ({type(error).__name__})"
        return Attempt(False, True, description)


async def _post(url: str, body: bytes, headers: dict[str, str]) -> Attempt:
    async with (
        # The client's own timeouts start afresh at each byte, which lets a receiver drip for ever.
        asyncio.timeout(TIMEOUT_SECONDS),
        httpx2.AsyncClient(verify=_tls_context(), timeout=None, follow_redirects=False) as client,
        # The reply is streamed so that its body is never read.
        client.stream("POST", url, content=body, headers=headers) as reply,
    ):
        description = f"{reply.url.host} answered {reply.status_code}"
        asked = _retry_after(reply.headers.get("Retry-After", ""))
        return Attempt(reply.is_success, reply.status_code != 410, description, asked)
