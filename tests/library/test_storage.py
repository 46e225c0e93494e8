import json
import threading
import uuid
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants

import weighbridge
from weighbridge.errors import StorageError
from weighbridge.storage import s3_upload
from weighbridge.storage.files import Entry, MemoryFile
from weighbridge.storage.hub import HubFile
from weighbridge.storage.locations import open_folder
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.s3_client import client
from weighbridge.storage.snapshot import take_snapshot

COMMIT = "a" * 40


def upload(folder, name, content):
    writer = folder.upload(name, len(content))
    for start in range(0, len(content), 3_000_001):
        writer.write(content[start : start + 3_000_001])
    return writer.finish()


def test_an_upload_of_several_parts_shows_once_committed(location):
    folder, content = open_folder(location), np.random.default_rng(0).bytes(20_000_003)
    ticket, rival = upload(folder, "a b.bin", content), upload(folder, "a b.bin", b"rival")
    assert folder.file("a b.bin") is None
    folder.commit("a b.bin", ticket)
    folder.commit("a b.bin", ticket)
    with pytest.raises(StorageError, match="someone else"):
        folder.commit("a b.bin", rival)
    file = folder.file("a b.bin")
    assert b"".join(file.chunks()) == content
    assert (file.read(7, 7), file.read(5, 9)) == (b"", content[5:9])


def test_an_upload_reuses_no_buffer_that_is_still_being_sent(s3_prefix, monkeypatch):
    monkeypatch.setattr(s3_upload, "_PARTS_IN_FLIGHT", 2)
    folder, content = open_folder(s3_prefix), np.random.default_rng(0).bytes(5 * 8 << 20)
    folder.commit("a", upload(folder, "a", content))
    assert folder.file("a").read_all() == content


def test_the_server_refuses_a_part_that_was_damaged_on_its_way(s3_prefix):
    def damage(request, **_):
        signed.append(request.headers["Authorization"])
        request.body = b"damaged" + request.body[7:]

    events, signed = client().meta.events, []
    events.register("before-send.s3.UploadPart", damage)
    try:
        with pytest.raises(StorageError, match="BadDigest"):
            upload(open_folder(s3_prefix), "a", bytes(1000))
    finally:
        events.unregister("before-send.s3.UploadPart", damage)
    assert b"content-md5" in signed[0]


class RemoteFile(MemoryFile):
    remote = True

    def __init__(self, content):
        super().__init__(uuid.uuid4().hex, content)
        self.requests = []

    def _read(self, start, stop):
        self.requests.append((start, stop))
        return super()._read(start, stop)


def test_small_reads_share_requests_and_a_band_is_fetched_once_for_two_passes():
    content, block = np.random.default_rng(0).bytes(5_000_000), 1 << 20
    file, band = RemoteFile(content), (77, 4_000_000)
    for start, stop in [band, (9, 99), (block - 5, block + 5), (4_999_000, 5_000_000), band]:
        assert file.read_data(start, stop) == content[start:stop]
    assert file.requests == [band, (0, block), (block, 2 * block), (4 * block, 5_000_000)]


def test_the_read_cache_forgets_its_stalest_bytes_and_its_failures():
    cache, fetched = ReadCache(max_bytes=10), []
    with pytest.raises(ZeroDivisionError):
        cache.get("a", 4, lambda: 1 / 0)
    for key in "abacab":
        cache.get(key, 4, partial(fetched.append, key))
    assert fetched == list("abcb")
    assert cache.get("too large", 11, lambda: b"all the same") == b"all the same"


def test_a_name_is_created_once(location):
    folder = open_folder(location)
    assert [folder.create("sub/name", text) for text in (b"first", b"second")] == [True, False]
    assert folder.file("sub/name").read_all() == b"first"
    assert folder.list().folders == ["sub"]


def test_a_bucket_that_does_not_exist(llama, s3):
    with pytest.raises(StorageError, match="no-such-bucket") as raised:
        weighbridge.convert(llama, "fp8", "s3://no-such-bucket/out")
    assert raised.value.code == "not_found"


def test_wrong_credentials(s3_prefix, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError) as raised:
        weighbridge.open_checkpoint(s3_prefix)
    assert raised.value.code == "access_denied"


def test_the_real_hub_is_pinned_and_read_by_ranges():
    snapshot = take_snapshot("source", "hf://HuggingFaceTB/SmolLM2-135M-Instruct/config.json")
    assert len(snapshot.folder.partition("@")[2]) == 40
    assert json.loads(snapshot.files["config.json"].read_all())["model_type"] == "llama"
    assert snapshot.files["model.safetensors"].read(8, 10) == b'{"'


@pytest.fixture
def hub(monkeypatch):
    """A server that gives the answers that a test queues, and keeps the requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append((self.path, self.headers.get("Authorization")))
            status, headers, body = self.server.answers.pop(0)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.requests = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "hub_code", "code", "cure"),
    [
        (403, "GatedRepo", "access_denied", "accept its terms"),
        (401, "RepoNotFound", "not_found", "check the name"),
        (404, "RevisionNotFound", "not_found", "no such branch"),
    ],
)
def test_the_hubs_refusals_name_their_cure(hub, status, hub_code, code, cure):
    hub.answers.append((status, {"X-Error-Code": hub_code}, b""))
    with pytest.raises(StorageError, match=cure) as raised:
        weighbridge.open_checkpoint("hf://org/name@v2")
    assert raised.value.code == code
    assert hub.requests == [("/api/models/org/name/revision/v2", "Bearer hf_secret")]


def test_a_hub_read_is_retried_and_follows_its_signed_link_without_the_token(hub):
    signed = f"http://localhost:{hub.server_port}/signed"
    file = HubFile("hf://org/name/a", Entry("a", 10, COMMIT), f"{hub.url}/a")
    redirect, part = (302, {"Location": signed}, b""), (206, {}, b"23")
    hub.answers += [(503, {}, b""), redirect, part, part, (403, {}, b""), redirect, part]
    assert [file.read(2, 4) for _ in range(3)] == [b"23"] * 3
    at_hub, at_link = ("/a", "Bearer hf_secret"), ("/signed", None)
    assert hub.requests == [at_hub, at_hub, at_link, at_link, at_link, at_hub, at_link]


def test_a_server_that_ignores_ranges_is_not_believed(hub):
    hub.answers.append((200, {}, b"0123456789"))
    with pytest.raises(StorageError, match="ignores ranges"):
        HubFile("hf://org/name/a", Entry("a", 10, COMMIT), f"{hub.url}/a").read(2, 4)
