"""Reads a file on the Hub. It is resolved to a link once, and its ranges go to that link.

The Hub limits how often it resolves, and the CDN behind its links does not limit reads.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial

import httpx2
from huggingface_hub import constants, get_hf_file_metadata
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.storage.files import Entry, File, RemoteFile
from weighbridge.storage.hub_errors import TIMEOUT_SECONDS, not_cached, storage_errors, unavailable
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.retries import asked_wait, with_retries
from weighbridge.storage.shared_answers import shared_answer

_MAX_SMALL_FILE_BYTES = 16 << 20
"""The Hub itself serves small files, such as the index. Each read counts, so one is shared."""

_is_using_link = ContextVar("is_using_link", default=False)
# httpx2 logs each URL, and a signed one opens a gated file to whoever reads the log.
logging.getLogger("httpx2").addFilter(lambda record: not _is_using_link.get())


class HubFile(RemoteFile):
    def __init__(
        self,
        uri: str,
        entry: Entry,
        cache: ReadCache,
        url: str,
        workspace: str | None,
        downloaded: File | None,
    ) -> None:
        super().__init__(uri, entry, cache)
        self.remote = downloaded is None
        self._url, self._workspace, self._downloaded = url, workspace, downloaded
        self._link = self._refused_link = ""
        self._lock = threading.Lock()

    def require_readable(self) -> None:
        """Asks nothing, as rights on the Hub are to a whole repository."""

    def _read(self, start: int, stop: int) -> bytes:
        if self._downloaded:
            with suppress(StorageError):  # The cache may be pruned during a job.
                return self._downloaded.read(start, stop)
        if constants.is_offline_mode():
            raise not_cached(self.uri)
        return with_retries(partial(self._fetch, start, stop))

    def _fetch(self, start: int, stop: int) -> bytes:
        link = self._current_link()
        get = partial(self._get, link, start, stop)
        if (
            stop - start == self.size
            and self.size <= _MAX_SMALL_FILE_BYTES
            and self._is_at_hub(link)
        ):
            share = partial(shared_answer, self._workspace, f"GET {self._url}", get)
            return self._cache.get(self._url, self.size, share)
        return get()

    def _current_link(self) -> str:
        with self._lock:
            if self._link == self._refused_link:
                stale = self._link.encode()
                answer = shared_answer(self._workspace, self._url, self._resolve, stale)
                self._link, self._refused_link = answer.decode(), ""
            return self._link

    def _resolve(self) -> bytes:
        # A `Range` would bind the link to that range. With the library's own `Accept`, the Hub
        # describes a file in place of linking to it.
        with storage_errors(self.uri):
            found = get_hf_file_metadata(
                self._url, timeout=TIMEOUT_SECONDS, headers={"Accept": "*/*"}
            )
        return found.location.encode()

    def _is_at_hub(self, link: str) -> bool:
        url, hub = httpx2.URL(link), httpx2.URL(self._url)
        is_public_hub = url.scheme == "https" and url.host in ("huggingface.co", "hf.co")
        return is_public_hub or (url.scheme, url.netloc) == (hub.scheme, hub.netloc)

    def _get(self, link: str, start: int, stop: int) -> bytes:
        headers = build_hf_headers() if self._is_at_hub(link) else {}
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with (
            _unlogged(),
            storage_errors(self.uri),
            get_session().stream("GET", link, headers=headers, timeout=TIMEOUT_SECONDS) as response,
        ):
            if response.is_error:
                self._raise_for(link, response)
            if response.status_code != 206 and stop - start != self.size:
                raise StorageError(
                    ErrorCode.STORAGE_ERROR,
                    f"the server of {self.uri} ignores ranges; download the model, and name "
                    "its folder as the source",
                )
            content = response.read()
        if len(content) != stop - start:
            raise unavailable(f"the Hub's answer for {self.uri} had the wrong length")
        return content

    def _raise_for(self, link: str, response: httpx2.Response) -> None:
        status = response.status_code
        is_link_refused = response.is_client_error and status not in (408, 429)
        with self._lock:
            if is_link_refused and self._link == link:
                self._refused_link = link
        # A mirror may sign links to itself.
        is_signed = "/resolve" not in httpx2.URL(link).path
        if self._is_at_hub(str(response.url)) and not (is_link_refused and is_signed):
            hf_raise_for_status(response)
        trouble = "refuses its link to" if is_link_refused else "fails to send"
        message = f"the Hub's CDN {trouble} {self.uri} (HTTP {status})"
        raise unavailable(message, asked_wait(response.headers))


@contextmanager
def _unlogged() -> Iterator[None]:
    token = _is_using_link.set(True)
    try:
        yield
    finally:
        _is_using_link.reset(token)
