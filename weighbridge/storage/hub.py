"""Model repositories on the Hugging Face Hub, read by ranges at one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from urllib.parse import unquote

import httpx2
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from weighbridge.errors import RequestError, StorageError, TransientError, WeighbridgeError
from weighbridge.storage.files import Entry, File, Listing, ReadableFolder
from weighbridge.storage.retries import with_retries

_URI = re.compile(
    r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)
_TIMEOUT_SECONDS = 60


def _translate(error: HfHubHTTPError, uri: str) -> WeighbridgeError:
    status = error.response.status_code
    if isinstance(error, GatedRepoError):
        return StorageError(
            "access_denied",
            f"{uri} is gated; accept its terms on the Hub, and set HF_TOKEN where the job runs",
        )
    if isinstance(error, RevisionNotFoundError):
        return StorageError("not_found", f"{uri}: there is no such branch, tag or commit")
    if status in (401, 403, 404):
        return StorageError(
            "not_found",
            f"{uri} is not on the Hub, or is private (HTTP {status}); check the name, or set "
            "HF_TOKEN where the job runs",
        )
    if status >= 500 or status in (408, 429):
        return TransientError("hub_unavailable", f"cannot read {uri}: HTTP {status}")
    return StorageError("storage_error", f"cannot read {uri}: HTTP {status}")


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        raise _translate(error, uri) from error
    except HFValidationError as error:
        raise RequestError("invalid_request", f"{uri}: {error}") from error
    except OfflineModeIsEnabled as error:
        raise StorageError("storage_error", f"cannot read {uri}: unset HF_HUB_OFFLINE") from error
    except httpx2.HTTPError as error:
        raise TransientError("hub_unavailable", f"cannot read {uri}: {error!r}") from error


class HubFile(File):
    remote = True

    def __init__(self, uri: str, entry: Entry, url: str) -> None:
        super().__init__(uri, entry)
        self._url = url
        self._signed_url: str | None = None

    def _read(self, start: int, stop: int) -> bytes:
        return with_retries(lambda: self._get(start, stop))

    def _get(self, start: int, stop: int) -> bytes:
        # The Hub limits requests, and the server to which it redirects does not: go there directly.
        signed_url = self._signed_url
        headers = {} if signed_url else build_hf_headers()
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with (
            _explained(self.uri),
            get_session().stream(
                "GET", signed_url or self._url, headers=headers, timeout=_TIMEOUT_SECONDS
            ) as response,
        ):
            if signed_url and response.is_error:
                self._signed_url = None
                raise TransientError("hub_unavailable", f"the link to {self.uri} has expired")
            hf_raise_for_status(response)
            if response.status_code != 206 and stop - start != self.size:
                raise StorageError(
                    "storage_error",
                    f"the server of {self.uri} ignores ranges; download the model, and name "
                    "its folder as the source",
                )
            if response.url.netloc != httpx2.URL(self._url).netloc:
                self._signed_url = str(response.url)
            return response.read()


class HubFolder(ReadableFolder):
    def __init__(self, uri: str) -> None:
        parts = _URI.fullmatch(uri)
        if not parts:
            raise RequestError(
                "invalid_request", f"{uri} is not of the form hf://org/name[@revision][/path]"
            )
        self._repo = parts["repo"]
        self._commit = self._resolve(uri, unquote(parts["revision"] or "main"))
        path = (parts["path"] or "").strip("/")
        self._prefix = f"{path}/" if path else ""
        self.uri = f"hf://{self._repo}@{self._commit}/{path}".rstrip("/")

    def _resolve(self, uri: str, revision: str) -> str:
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        with _explained(uri):
            info = HfApi().model_info(self._repo, revision=revision, timeout=_TIMEOUT_SECONDS)
        return str(info.sha)

    def list(self, subfolder: str = "") -> Listing:
        path = f"{self._prefix}{subfolder}".rstrip("/")
        files, folders = [], []
        with _explained(self.uri):
            try:
                items = [*HfApi().list_repo_tree(self._repo, path or None, revision=self._commit)]
            except RemoteEntryNotFoundError:
                items = []
        for item in items:
            name = item.path.removeprefix(self._prefix)
            if isinstance(item, RepoFile):
                files.append(Entry(name, item.size, self._commit))
            else:
                folders.append(name)
        return Listing(sorted(files), sorted(folders))

    def open(self, entry: Entry) -> File:
        url = hf_hub_url(self._repo, self._prefix + entry.name, revision=self._commit)
        return HubFile(f"{self.uri}/{entry.name}", entry, url)

    @cached_property
    def _top_files(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.list().files}

    def file(self, name: str) -> File | None:
        # From the listing: mirrors answer a question about an absent file with an error.
        entry = self._top_files.get(name)
        return self.open(entry) if entry else None
