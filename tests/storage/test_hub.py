import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import constants

import weighbridge
from tests.models import ABOUT_THE_JOB, llama_config, write_checkpoint, write_llama
from tests.stages.stepping import SteppedJob
from tests.storage.hub_stand_in import COMMIT, SIGNATURE, hub_stand_in
from weighbridge.contract.errors import RequestError, StorageError, TransientError
from weighbridge.storage.allow import contains
from weighbridge.storage.read_cache import ReadCache
from weighbridge.storage.snapshot import Snapshot, take_snapshot

SHARD = "model-00001-of-00002.safetensors"
WEIGHTS = {"level": "weights"}


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(monkeypatch):
    with hub_stand_in() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        yield hub


@pytest.fixture
def source(hub, llama):
    return hub.add("org/name", llama)


def hashes(output):
    return {f.name: f.sha256 for f in output.files if not f.name.startswith(ABOUT_THE_JOB)}


def test_the_real_hub_is_pinned_and_read_by_ranges():
    snapshot = take_snapshot("source", "hf://HuggingFaceTB/SmolLM2-135M-Instruct/config.json")
    assert len(snapshot.folder.partition("@")[2]) == 40
    assert json.loads(snapshot.files["config.json"].read_all())["model_type"] == "llama"
    assert snapshot.files["model.safetensors"].read(8, 10) == b'{"'


def test_threads_share_one_link_for_all_ranges_and_renew_it_once(hub, source, llama):
    file, content = take_snapshot("source", source).files[SHARD], (llama / SHARD).read_bytes()
    for resolved in (1, 2):
        with ThreadPoolExecutor(8) as pool:
            pieces = pool.map(lambda start: file.read(start, start + 100), range(0, 4000, 100))
            assert b"".join(pieces) == content[:4000]
        assert hub.calls["resolver"] == resolved
        hub.expire_links()
    assert hub.tokens == {"hub": {"Bearer hf_secret"}, "cdn": {None}}


def test_resolver_calls_do_not_grow_with_units_or_processes(hub, source, tmp_path):
    counts = []
    for size in (10**9, 40_000):
        hub.calls.clear()
        target = {"format": "fp8", "max_shard_size": size}
        job = SteppedJob(tmp_path, source, tmp_path / str(size), target, validation=WEIGHTS)
        assert job.finish().status == "succeeded"
        counts.append(hub.calls["resolver"])
    # A shard costs one call. The config and the index cost a redirect, a look and a read each.
    assert counts == [2 + 2 * 3] * 2


def test_jobs_that_take_turns_ask_the_cdn_for_no_header_after_planning(hub, tmp_path):
    source = hub.add("org/turns", write_llama(tmp_path / "turns", shards=12))
    target = {"format": "fp8", "max_shard_size": 20_000}
    jobs = [SteppedJob(tmp_path, source, tmp_path / n, target, validation=WEIGHTS) for n in "ab"]
    jobs[0].cache = jobs[1].cache = ReadCache()
    for job in jobs:
        job.run_until("convert")
    hub.calls.clear()
    for stage in jobs[0].results["plan"][0]["stages"]:
        turns = [
            [job.unit(stage["name"], index) for job in jobs]
            for index in range(len(stage["unit_bytes"]))
        ]
        for job, results in zip(jobs, zip(*turns, strict=True), strict=True):
            job.results[stage["name"]] = results
    assert [job.finish().status for job in jobs] == ["succeeded"] * 2
    assert hub.calls == {"cdn": 12}  # Each shard is one block, which the shared cache keeps.


def test_a_unit_with_its_own_cache_fetches_no_block_twice(hub, source, tmp_path):
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=WEIGHTS)
    for stage in ("convert", "check"):
        job.run_until(stage)
        hub.calls.clear()
        job.unit(stage)
        assert hub.calls == {"cdn": 2}  # Each of the two shards is one block.


def test_workers_that_start_together_on_expired_links_resolve_each_once(hub, tmp_path):
    tensors = {f"model.layers.{n}.mlp.up_proj.weight": np.ones((2, 2), "f4") for n in range(60)}
    source = hub.add("org/many", write_checkpoint(tmp_path / "many", tensors, llama_config(), 60))
    pinned = take_snapshot("source", source).to_json()
    assert len(pinned["files"]) == 62  # The listing has two pages.

    def work(_):
        files = Snapshot.from_json(pinned, str(tmp_path / "workspace")).files
        return [file.read(0, 8) for name, file in files.items() if name.startswith("model-0000")]

    for resolved in (9, 18):
        with ThreadPoolExecutor(16) as pool:
            assert all(map(len, pool.map(work, range(16))))
        assert hub.calls["resolver"] == resolved
        hub.expire_links()


def test_a_signed_link_is_in_no_output_log_or_error(hub, source, tmp_path, caplog, clock):
    caplog.set_level(logging.INFO)
    job = SteppedJob(tmp_path, source, tmp_path / "out", validation=WEIGHTS)
    job.finish()
    hub.refusals["cdn"] += [(403, b"Auth failed")] * 100
    with pytest.raises(TransientError, match="CDN refuses") as raised:
        take_snapshot("source", source).files[SHARD].read(0, 1)
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert SIGNATURE not in f"{stored} {job.results} {caplog.text} {raised.getrepr(style='native')}"
    assert "HTTP Request" in caplog.text


def test_the_rate_limit_is_waited_out_for_as_long_as_the_hub_says(
    hub, source, tmp_path, clock, caplog
):
    hub.quota, hub.now = 0, lambda: clock.now
    with pytest.raises(TransientError, match=r"rate limit .* HF_TOKEN") as raised:
        SteppedJob(tmp_path, source, tmp_path / "out").finish()
    assert (raised.value.code, raised.value.retry_after) == ("hub_unavailable", 301)

    hub.quota = 8
    weighbridge.convert(source, "fp8", tmp_path / "out", validation=WEIGHTS)
    assert clock.pauses == [301]
    assert "rate limit" in caplog.text


@pytest.mark.parametrize("call", ["", f"@{COMMIT}"], ids=["revision", "listing"])
def test_the_rate_limit_of_the_api_reaches_the_caller_too(hub, source, call):
    hub.refusals["api"].append((429, b"", {"RateLimit": '"api";r=0;t=100'}))
    with pytest.raises(TransientError) as raised:
        take_snapshot("source", source + call)
    assert raised.value.retry_after == 101


def test_passing_failures_of_the_hub_and_of_its_cdn_cost_nothing(hub, source, tmp_path, clock):
    hub.refusals["api"] += [(503, b""), (502, b"")]
    hub.refusals["resolver"] += [(500, b""), (429, b"")]
    hub.refusals["cdn"] += [(403, b"AccessDenied"), (503, b""), (404, b""), (206, b"short")]
    assert SteppedJob(tmp_path, source, tmp_path / "out").finish().status == "succeeded"
    assert not any(hub.refusals.values())


@pytest.mark.parametrize(
    ("status", "headers", "code", "said"),
    [
        (403, {"X-Error-Code": "GatedRepo"}, "access_denied", "accept its terms"),
        (403, {"X-Error-Message": "Enable gated repositories"}, "access_denied", "Enable gated"),
        (401, {"X-Error-Code": "RepoNotFound"}, "not_found", "check the name"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "not_found", "no such branch"),
        (451, {"X-Error-Message": "Blocked here"}, "storage_error", "Blocked here"),
    ],
)
@pytest.mark.parametrize("kind", ["api", "resolver"])
def test_a_refusal_is_final_and_gives_the_hubs_reason(
    hub, source, kind, status, headers, code, said
):
    hub.refusals[kind] += [(status, b"", headers)] * 8
    with pytest.raises(StorageError, match=said) as raised:
        weighbridge.open_checkpoint(source)
    assert raised.value.code == code


def test_a_server_that_ignores_ranges_is_not_believed(hub, source):
    hub.refusals["cdn"].append((200, b"0123456789"))
    with pytest.raises(StorageError, match="ignores ranges"):
        take_snapshot("source", source).files[SHARD].read(2, 4)


@pytest.mark.parametrize(
    ("name", "pinned"),
    [
        ("hf://models/org/name/", f"hf://org/name@{COMMIT}"),
        ("hf://org/name@release%2Fv1/sub", f"hf://org/name@{COMMIT}/sub"),
        ("hf://models/org/name@refs/pr/7", f"hf://org/name@{COMMIT}"),
        ("hf://datasets/org/name/sub/a@b.txt", f"hf://datasets/org/name@{COMMIT}/sub/a@b.txt"),
        ("hf://spaces/org/name@refs/pr/7", f"hf://spaces/org/name@{COMMIT}"),
    ],
)
def test_names_are_read_as_huggingface_hub_reads_them(hub, name, pinned):
    hub.revisions |= {"release/v1", "refs/pr/7"}
    for kind in ("", "datasets/", "spaces/"):
        hub.repos[f"{kind}org/name"] = {"sub/a@b.txt": f"hf://{kind}org".encode()}
    snapshot = take_snapshot("source", name)
    assert snapshot.uri == pinned
    (file,) = Snapshot.from_json(snapshot.to_json()).files.values()
    assert pinned.startswith(file.read_all().decode())


@pytest.mark.parametrize(
    "name", ["hf://name", "hf://dataset/org/name", "hf://buckets/org/name", "hf://org/name@..%2Fx"]
)
def test_a_name_that_cannot_be_pinned_is_refused(hub, name):
    with pytest.raises(RequestError, match="hf://") as raised:
        weighbridge.open_checkpoint(name)
    assert (raised.value.code, hub.calls) == ("invalid_request", {})


def test_the_allowed_places_know_both_spellings_of_a_model():
    assert contains("hf://org", "hf://models/org/name")
    assert contains("hf://models/org", "hf://org/name")
    assert not contains("hf://org", "hf://datasets/org/name")
    assert not contains("hf://models", "hf://datasets/org/name")


@pytest.fixture
def cached(llama, hub_cache):
    repo = hub_cache / "models--org--name"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text(COMMIT)
    shutil.copytree(llama, repo / "blobs")
    (snapshot := repo / "snapshots" / COMMIT).mkdir(parents=True)
    for path in llama.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    return snapshot


def test_cached_files_are_read_from_disk_and_the_rest_from_the_hub(hub, source, cached, llama):
    (cached / SHARD).unlink()
    files = take_snapshot("source", source).files
    expected = {path.name: path.read_bytes() for path in llama.iterdir()}
    assert {name: file.read_all() for name, file in files.items()} == expected
    assert hub.calls["resolver"] == 1
    shutil.rmtree(cached)
    assert {name: file.read_all() for name, file in files.items()} == expected


def test_offline_a_job_runs_from_the_cache_alone(hub, source, cached, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    outputs = [
        weighbridge.convert(place, "fp8", tmp_path / name, validation=WEIGHTS).output
        for name, place in {"from hub": source, "from disk": llama}.items()
    ]
    assert hashes(outputs[0]) == hashes(outputs[1])
    for absent in ("hf://org/other", "hf://org/name@v2", f"hf://org/name@{'b' * 40}"):
        with pytest.raises(StorageError, match="HF_HUB_OFFLINE"):
            weighbridge.open_checkpoint(absent)
    assert not hub.calls
