"""Reads a repository on the Hugging Face Hub at one commit, from the local cache if it can."""

import re
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi, HfUri, constants, hf_hub_url, parse_hf_uri
from huggingface_hub.errors import HfUriError, RemoteEntryNotFoundError, RevisionResolutionError
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import RequestError, StorageError
from weighbridge.storage.files import Entry, File, Listing, ReadableFolder
from weighbridge.storage.hub_errors import TIMEOUT_SECONDS, not_cached, storage_errors
from weighbridge.storage.hub_file import HubFile
from weighbridge.storage.local import LocalFolder
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.retries import with_retries


class HubFolder(ReadableFolder):
    def __init__(self, uri: str, workspace: str | None, cache: ReadCache) -> None:
        """The processes that name one `workspace` share their links to the files."""
        self._repo, self._workspace, self._cache = _parse(uri), workspace, cache
        self._commit = with_retries(partial(self._find_commit, uri))
        kind, path = self._repo.type, self._repo.path_in_repo
        self._prefix = f"{path}/" if path else ""
        pinned = HfUri(kind, self._repo.id, self._commit, path).to_uri()
        self.uri = pinned.replace("hf://models/", "hf://", 1)
        name = repo_folder_name(repo_id=self._repo.id, repo_type=kind)
        snapshot = Path(constants.HF_HUB_CACHE, name, "snapshots", self._commit)
        self._downloads = LocalFolder(str(snapshot / path))

    def _find_commit(self, uri: str) -> str:
        repo, revision = self._repo, self._repo.revision or constants.DEFAULT_REVISION
        if REGEX_COMMIT_HASH.fullmatch(revision):
            return revision
        if not constants.is_offline_mode():
            # `resolve_revision` would point the cache at a commit that it lacks.
            with storage_errors(uri):
                info = HfApi().repo_info(
                    repo.id, repo_type=repo.type, revision=revision, timeout=TIMEOUT_SECONDS
                )
            return str(info.sha)
        try:
            known = HfApi().resolve_revision(
                repo.id, repo_type=repo.type, revision=revision, local_files_only=True
            )
        except RevisionResolutionError:
            raise not_cached(uri) from None
        return known.resolved

    def list(self, subfolder: str = "") -> Listing:
        if not constants.is_offline_mode():
            return with_retries(partial(self._list_online, subfolder))
        listing = self._downloads.list(subfolder)
        if not subfolder and not listing.files and not listing.folders:
            raise not_cached(self.uri)
        files = [entry._replace(version=self._commit) for entry in listing.files]
        return Listing(files, listing.folders)

    def _list_online(self, subfolder: str) -> Listing:
        # `list_repo_tree` has no timeout, and sleeps unseen through a rate limit.
        path = quote(f"{self._prefix}{subfolder}".rstrip("/"), safe="")
        repo = f"{constants.ENDPOINT}/api/{self._repo.type}s/{self._repo.id}"
        url, items = f"{repo}/tree/{self._commit}/{path}".rstrip("/"), []
        with storage_errors(self.uri), suppress(RemoteEntryNotFoundError):
            while url:
                page = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_SECONDS)
                hf_raise_for_status(page)
                items += page.json()
                url = page.links.get("next", {}).get("url", "")
        files, folders = [], []
        for item in items:
            name = item["path"].removeprefix(self._prefix)
            if item["type"] == "file":
                files.append(Entry(name, item["size"], self._commit))
            else:
                folders.append(name)
        return Listing(sorted(files), sorted(folders))

    def open(self, entry: Entry) -> File:
        repo, path = self._repo, self._prefix + entry.name
        url = hf_hub_url(repo.id, path, repo_type=repo.type, revision=self._commit)
        uri = f"{self.uri}/{entry.name}"
        return HubFile(uri, entry, self._cache, url, self._workspace, self._downloaded(entry))

    def _downloaded(self, entry: Entry) -> File | None:
        with suppress(StorageError):  # The cache may be another user's.
            file = self._downloads.file(entry.name)
            return file if file and file.size == entry.size else None
        return None

    @cached_property
    def _top_files(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.list().files}

    def file(self, name: str) -> File | None:
        # The listing is used, as mirrors answer a question about an absent file with an error.
        entry = self._top_files.get(name)
        return self.open(entry) if entry else None


def _parse(uri: str) -> HfUri:
    try:
        parsed = parse_hf_uri(re.sub("(?<!:)/+", "/", uri))
    except HfUriError as error:
        message = f"{uri} is not like hf://[datasets/]org/name[@revision][/path]: {error.msg}"
        raise RequestError(ErrorCode.INVALID_REQUEST, message) from None
    if parsed.is_bucket:
        message = f"{uri}: a bucket has no commit to pin; download it, or use a repository"
        raise RequestError(ErrorCode.INVALID_REQUEST, message)
    # Both become part of a path in the cache, which these would leave.
    revision = parsed.revision or ""
    if revision.startswith("/") or ".." in f"{revision}/{parsed.path_in_repo}".split("/"):
        raise RequestError(ErrorCode.INVALID_REQUEST, f"{uri} leads out of its repository")
    return parsed
