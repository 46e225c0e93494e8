import json
import os
import shutil
import threading
import time

import pytest

import weighbridge
from tests.stages.test_lanes import LAYERS, QUICK, write_model
from weighbridge.quality import model_run
from weighbridge.quality.probes import causal
from weighbridge.stages import reference_cache, reference_identity
from weighbridge.stages.reference_cache import ReferenceCache, cache_in
from weighbridge.storage.locations import open_folder

KEYS = [letter * 64 for letter in "abc"]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_STORE", str(tmp_path / "store"))
    return write_model(tmp_path / "source")


@pytest.fixture
def run(tmp_path, blocks_run):
    def figures_and_passes(source, target="fp8", **validation):
        blocks_run.clear()
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        validation = QUICK | {"tokens": 100, "enforce": False} | validation
        result = weighbridge.convert(source, target, tmp_path / "out", validation=validation)
        return result.report.generation, len(blocks_run) / LAYERS

    return figures_and_passes


@pytest.mark.parametrize("is_divided", [False, True])
def test_a_second_format_pays_for_its_own_pass_alone(
    source, tmp_path, run, monkeypatch, divide, is_divided
):
    with monkeypatch.context() as patch:
        patch.setenv("WEIGHBRIDGE_CACHE_SIZE", "0")
        expected, _ = run(source, "int8")
    assert not (tmp_path / "store").exists()
    if is_divided:
        divide()
    assert run(source)[1] == 2
    assert run(shutil.copytree(source, tmp_path / "copy"), "int8") == (expected, 1)


def change_one_weight(source):
    """The file keeps its size and its time."""
    file = source / "model.safetensors"
    status, content = file.stat(), bytearray(file.read_bytes())
    content[-5000] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def change_config(source):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))


def change_tokenizer(source):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))


def change_text(source):
    (source.parent / "text.txt").write_text("Another text. " * 20)


def damage_entries(source):
    for entry in source.parent.glob("store/*/*"):
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)


def swap_entries(source):
    first, second = source.parent.glob("store/*/*")
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


@pytest.mark.parametrize(
    "change",
    [change_one_weight, change_config, change_tokenizer, change_text, damage_entries, swap_entries],
)
def test_a_stale_or_damaged_entry_is_not_used(source, tmp_path, run, monkeypatch, change):
    (text := tmp_path / "text.txt").write_text("The first text. " * 20)
    run(source, text_uri=str(text))
    change(source)
    found = run(source, text_uri=str(text))
    assert run(source, text_uri=str(text)) == (found[0], 1)
    monkeypatch.delenv("WEIGHBRIDGE_STORE")
    assert found == run(source, text_uri=str(text))


def test_other_prompts_and_other_code_get_their_own_entries(source, run, monkeypatch):
    run(source)
    generation, passes = run(source, prompts=["Hi, who"], max_new_tokens=5)
    assert passes == 1
    monkeypatch.setattr(reference_identity, "CODE_HASH", "another")
    assert run(source, prompts=["Hi, who"], max_new_tokens=5) == (generation, 2)


def test_a_remote_reference_is_known_by_its_versions(source, run, s3_prefix):
    def upload():
        for file in source.iterdir():
            open_folder(s3_prefix).put(file.name, file.read_bytes())

    upload()
    assert [run(s3_prefix)[1], run(s3_prefix, "int8")[1]] == [2, 1]
    change_one_weight(source)
    upload()
    assert run(s3_prefix)[1] == 2


def test_two_files_of_one_remote_folder_are_two_references(source, run, s3_prefix):
    (source / "first.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    change_one_weight(source)
    (source / "model.safetensors").rename(source / "second.safetensors")
    for file in source.iterdir():
        open_folder(s3_prefix).put(file.name, file.read_bytes())
    names = ["first", "second", "first"]
    assert [run(f"{s3_prefix}/{name}.safetensors")[1] for name in names] == [2, 2, 1]


def test_the_cached_references_thread_takes_the_candidates_samples(source, run, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_THREADS", "1")
    expected, _ = run(source)
    monkeypatch.setenv("WEIGHBRIDGE_THREADS", "2")
    has_twin, twin_of, run_body = threading.Event(), model_run.twin_of, causal.run_body

    def slow_candidate(model, *arguments):
        assert model.checkpoint.uri == str(source) or has_twin.wait(60)
        return run_body(model, *arguments)

    monkeypatch.setattr(causal, "run_body", slow_candidate)
    monkeypatch.setattr(model_run, "twin_of", lambda model: (twin_of(model), has_twin.set())[0])
    assert run(source) == (expected, 1)


def test_a_cache_that_cannot_be_written_fails_no_job(source, tmp_path, run):
    (tmp_path / "store").write_text("a file is in the way")
    assert [run(source)[1] for _ in range(2)] == [2, 2]


def test_the_oldest_entries_make_room_and_all_expire(location, monkeypatch):
    monkeypatch.setenv("WEIGHBRIDGE_CACHE_SIZE", "2.5kB")
    monkeypatch.setenv("WEIGHBRIDGE_CACHE_DAYS", "2")
    cache, folder, now = (
        ReferenceCache(cache_in(location)),
        open_folder(cache_in(location)),
        time.time(),
    )

    def set_age(days):
        clock = type("Clock", (), {"time": staticmethod(lambda: now + days * 86400)})
        monkeypatch.setattr(reference_cache, "time", clock)

    for days, key in enumerate(KEYS):
        set_age(days / 2)
        cache.put(key, bytes(1000))
    cache.put("d" * 64, bytes(3000))
    assert [bool(cache.get(key)) for key in (*KEYS, "d" * 64)] == [False, True, True, False]
    set_age(2.75)
    assert [bool(cache.get(key)) for key in KEYS] == [False, False, True]
    cache.prune()
    assert len(folder.list().files) == 1
