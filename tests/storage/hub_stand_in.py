"""A Hub and its CDN on loopback, with the real ones' quota, redirects and signed links.

Each call to `/resolve/` or `/api/resolve-cache/` counts against the quota, as the Hub's page on
rate limits says. A link that was resolved with a `Range` serves that range alone, and a caller
that accepts Xet's file info gets that in place of a link.
"""

import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from tests import servers

COMMIT = "a" * 40
SIGNATURE = "a-secret-signature"
PAGE_SIZE = 50
WINDOW_SECONDS = 300


class Hub:
    def __init__(self):
        self.repos, self.revisions = {}, {"main", COMMIT}
        """Each repository's files, by `org/name` or `datasets/org/name`."""
        self.quota, self.now = 3000, lambda: 0
        self.calls, self.tokens = Counter(), {"hub": set(), "cdn": set()}
        self.refusals = {"api": [], "resolver": [], "cdn": []}
        """Answers to give before the usual ones."""
        self._used, self._generation, self._lock = Counter(), 0, threading.Lock()

    def add(self, repo, folder):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.repos[repo] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return f"hf://{repo}"

    def expire_links(self):
        self._generation += 1

    def answer(self, host, request):
        url = urlsplit(request.path)
        kind = "cdn" if host == "cdn" else "resolver" if "/resolve" in url.path else "api"
        with self._lock:
            self.calls[kind] += 1
            self.tokens[host].add(request.headers.get("Authorization"))
            if self.refusals[kind]:
                return self.refusals[kind].pop(0)
            return getattr(self, f"_{kind}")(url.path, dict(parse_qsl(url.query)), request.headers)

    def _api(self, path, query, headers):
        pattern = r"/api/(\w+)/([^/]+/[^/]+)/(revision|tree)/([^/]+)/?([^/]*)"
        kind, repo, action, revision, folder = map(unquote, re.fullmatch(pattern, path).groups())
        files = self.repos.get(f"{kind}/{repo}".removeprefix("models/"))
        if files is None:
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        if revision not in self.revisions:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        if action == "revision":
            return 200, json.dumps({"id": repo, "sha": COMMIT}).encode()
        prefix, items = folder and f"{folder}/", {}
        for name in sorted(name for name in files if name.startswith(prefix)):
            top, is_deeper, _ = name.removeprefix(prefix).partition("/")
            items[top] = {"type": "directory" if is_deeper else "file", "path": prefix + top}
            items[top] |= {"oid": "0", "size": 0 if is_deeper else len(files[name])}
        if not items:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        first = int(query.get("cursor", 0))
        following = {"Link": f'<{self.url}{path}?cursor={first + PAGE_SIZE}>; rel="next"'}
        page = json.dumps([*items.values()][first : first + PAGE_SIZE]).encode()
        return 200, page, following if first + PAGE_SIZE < len(items) else {}

    def _resolver(self, path, query, headers):
        window, into = divmod(self.now(), WINDOW_SECONDS)
        self._used[window] += 1
        if self._used[window] > self.quota:
            return 429, b"", {"RateLimit": f'"resolvers";r=0;t={int(WINDOW_SECONDS - into)}'}
        place = unquote(path.removeprefix("/api/resolve-cache"))
        if path.startswith("/api/"):
            return self._content(place, headers)
        if not path.endswith(".safetensors"):
            return 307, b"", {"Location": f"/api/resolve-cache{path}"}
        if "xet-fileinfo" in headers.get("Accept", ""):
            return 200, b"{}", {"X-Linked-Etag": "0" * 64}
        terms = {
            "Signature": SIGNATURE,
            "Expires": self._generation,
            "Range": headers["Range"] or "any",
        }
        link = f"{self.cdn_url}/{quote(place, safe='')}?{urlencode(terms)}"
        return 302, b"", {"Location": link, "X-Linked-Etag": "0" * 64}

    def _cdn(self, path, query, headers):
        is_valid = query["Range"] in ("any", headers["Range"])
        if not is_valid or query["Expires"] != str(self._generation):
            return 403, b"Auth failed"
        return self._content(unquote(path[1:]), headers)

    def _content(self, place, headers):
        repo, name = place[1:].split(f"/resolve/{COMMIT}/")
        content = self.repos[repo][name]
        if headers["Range"] is None:
            return 200, content
        first, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        return 206, content[first : last + 1]


@contextmanager
def hub_stand_in():
    hub = Hub()

    class Handler(servers.QuietHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        host = "hub"

        def do_GET(self):
            self.answer(*hub.answer(self.host, self))

        def do_HEAD(self):
            status, _, *headers = hub.answer(self.host, self)
            self.answer(status, b"", *headers)

    with (
        servers.http_server(Handler) as hub.url,
        servers.http_server(type("Cdn", (Handler,), {"host": "cdn"})) as hub.cdn_url,
    ):
        yield hub
