from functools import partial

import numpy as np
import pytest

import weighbridge
from tests.servers import BUCKET
from weighbridge.contract.errors import StorageError
from weighbridge.storage import s3_upload
from weighbridge.storage.files import Entry, RemoteFile
from weighbridge.storage.locations import open_folder
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.s3_client import client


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
    monkeypatch.setattr(s3_upload, "PARTS_IN_FLIGHT", 2)
    folder, content = open_folder(s3_prefix), np.random.default_rng(0).bytes(5 * 8 << 20)
    folder.commit("a", upload(folder, "a", content))
    assert folder.file("a").read_all() == content


def test_a_part_that_was_damaged_on_its_way_is_refused_and_sent_again(s3_prefix):
    def damage(request, **_):
        if not signed:
            request.body = b"damaged" + request.body[7:]
        signed.append(request.headers["Authorization"])

    events, signed = client(BUCKET).meta.events, []
    events.register("before-send.s3.UploadPart", damage)
    try:
        folder = open_folder(s3_prefix)
        folder.commit("a", upload(folder, "a", bytes(1000)))
    finally:
        events.unregister("before-send.s3.UploadPart", damage)
    assert b"content-md5" in signed[0]
    assert folder.file("a").read_all() == bytes(1000)


class CountingFile(RemoteFile):
    def __init__(self, content):
        super().__init__("file", Entry("file", len(content), ""), ReadCache())
        self.content, self.requests = content, []

    def _read(self, start, stop):
        self.requests.append((start, stop))
        return self.content[start:stop]


def test_small_reads_share_requests_and_a_band_is_fetched_once_for_two_passes():
    content, block = np.random.default_rng(0).bytes(5_000_000), 1 << 20
    file, band = CountingFile(content), (77, 4_000_000)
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
