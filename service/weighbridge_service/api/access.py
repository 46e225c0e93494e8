"""Admits a token's holder or, where there are no tokens, anyone but another site's page."""

import hmac
import ipaddress
import time
from collections.abc import Sequence
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from weighbridge.contract.document import Document
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError
from weighbridge.storage.allow import contains
from weighbridge_service.api.inputs import TheBackend
from weighbridge_service.settings import ServiceSettings

EXAMPLE_SOURCE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
_PRIVATE_SUFFIXES = (".localhost", ".svc", ".cluster.local")

_bearer = HTTPBearer(
    scheme_name="token",
    description="Needed once WEIGHBRIDGE_API_TOKENS is set. A read-only token may only read.",
    auto_error=False,
)
_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]

router = APIRouter(tags=["operations"])


class Access(Document):
    may_write: bool
    """Whether the caller may plan, submit, cancel and retry jobs."""

    example_source: str | None
    """A small public model to try. Null where this service may not read it from the Hub."""


@router.get("/access")
async def get_access(backend: TheBackend, credentials: _Credentials) -> Access:
    """What the caller may do here."""
    settings, token = backend.settings, credentials.credentials if credentials else ""
    is_allowed = any(contains(root, EXAMPLE_SOURCE) for root in settings.allow)
    return Access(
        may_write=not settings.has_tokens or _is_among(token, settings.tokens),
        example_source=EXAMPLE_SOURCE if is_allowed else None,
    )


async def require_access(request: Request, backend: TheBackend, credentials: _Credentials) -> None:
    settings = backend.settings
    if not settings.has_tokens:
        _refuse_other_sites(request, settings.public_url)
        return
    if credentials is None:
        message = "this service needs a token; send the header 'Authorization: Bearer TOKEN'"
        raise RequestError(ErrorCode.UNAUTHORIZED, message)
    if _is_among(credentials.credentials, settings.tokens):
        return
    if not _is_among(credentials.credentials, settings.read_tokens):
        raise RequestError(
            ErrorCode.UNAUTHORIZED, "the token is not known; ask the operator for one"
        )
    if request.method not in ("GET", "HEAD"):
        raise RequestError(
            ErrorCode.READ_ONLY_TOKEN, "this token may only read; use a read-write one"
        )


async def require_access_or_link(
    request: Request, backend: TheBackend, credentials: _Credentials
) -> None:
    expires, _, signature = request.query_params.get("link", "").partition("-")
    if not signature or not backend.settings.has_tokens:
        return await require_access(request, backend, credentials)
    job_id, name = request.path_params["id"], request.path_params["name"]
    expected = _signature(backend.settings, job_id, name, expires)
    if not _is_among(signature, [expected]) or int(expires) < time.time():
        raise RequestError(
            ErrorCode.INVALID_LINK, "the link has expired or is wrong; ask for a new one"
        )
    return None


def sign_link(settings: ServiceSettings, job_id: str, name: str, expires: int) -> str:
    """Signs with a key made of the tokens, which every API process has. New tokens end links."""
    return f"{expires}-{_signature(settings, job_id, name, str(expires))}"


def _signature(settings: ServiceSettings, job_id: str, name: str, expires: str) -> str:
    key = ",".join([*settings.tokens, *settings.read_tokens]).encode()
    return hmac.new(key, ascii((job_id, name, expires)).encode(), "sha256").hexdigest()


def _is_among(given: str, secrets: Sequence[str]) -> bool:
    return given.isascii() and any(hmac.compare_digest(given, secret) for secret in secrets)


def _refuse_other_sites(request: Request, public_url: str | None) -> None:
    headers, public = request.headers, urlsplit(public_url or "")
    host = headers.get("host", "localhost").lower()
    name = host.rpartition("]")[0].lstrip("[") or host.partition(":")[0]
    # A page may point its own domain at this machine, and would then count as the same origin.
    if name != public.hostname and _could_be_public_domain(name):
        raise RequestError(
            ErrorCode.UNKNOWN_HOST,
            f"a service without tokens does not answer to the name {name!r}; set "
            "WEIGHBRIDGE_PUBLIC_URL to its address, or set WEIGHBRIDGE_API_TOKENS",
        )
    ours = {None, f"http://{host}", f"https://{host}", f"{public.scheme}://{public.netloc}"}
    from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    follows_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
    if headers.get("origin") not in ours or (from_elsewhere and not follows_link):
        raise RequestError(
            ErrorCode.CROSS_ORIGIN, "pages on other origins may not use this service"
        )


def _could_be_public_domain(name: str) -> bool:
    """Tells whether someone could hold this name in public DNS."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(_PRIVATE_SUFFIXES)
    return False
