"""A unit reads its own part of the plan and its own tensors, however many jobs take turns."""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open

import weighbridge
from tests.formats.containers.gguf.files import tiny_llama
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama
from tests.stages.stepping import SteppedJob
from weighbridge.contract.errors import StorageError, WeighbridgeError
from weighbridge.formats.containers.safetensors import writer
from weighbridge.stages import conversion as planning
from weighbridge.stages import sections, shares, state, workspace
from weighbridge.stages.calibrate import load_calibration, load_peaks
from weighbridge.stages.shares import shares_by_file
from weighbridge.storage.files import File, MemoryFile
from weighbridge.writing.engine import FileMap

WEIGHTS = {"level": "weights"}
SMALL = {"max_shard_size": 30_000}
FP8 = {"format": "fp8", **SMALL}


@pytest.fixture
def reads(monkeypatch):
    """Notes each read of a stored file, on any storage, as its URI, start and stop."""
    noted, read = [], File.read

    def noting(file, start, stop):
        if not isinstance(file, MemoryFile):
            noted.append((file.uri, start, stop))
        return read(file, start, stop)

    monkeypatch.setattr(File, "read", noting)
    return noted


def take_turns(jobs, reads):
    """Runs the jobs' units in turn, and returns the first job's reads by stage and unit."""
    by_unit = {}
    for job in jobs:
        job.results["plan"] = [job.unit("plan")]
    for stage in jobs[0].results["plan"][0]["stages"]:
        done = {job: [] for job in jobs}
        for index in range(len(stage["unit_bytes"])):
            for job in reversed(jobs):
                reads.clear()
                done[job].append(job.unit(stage["name"], index))
            by_unit[stage["name"], index] = list(reads)
        for job in jobs:
            job.results[stage["name"]] = done[job]
    assert all(job.results["publish"][0]["status"] == "succeeded" for job in jobs)
    return by_unit


def stepped(tmp_path, source, name, target=FP8, **fields):
    job = SteppedJob(tmp_path, source, tmp_path / name, target, validation=WEIGHTS, **fields)
    if target is None:
        request = job.context.request.model_copy(update={"target": None})
        job.context = job.context.model_copy(update={"request": request})
    return job


def outcome_of(job):
    output = job.finish().output
    files = output.files if output else ()
    hashes = {f.name: f.sha256 for f in files if not f.name.startswith("weighbridge-")}
    return hashes, job.report().model_dump(include={"verdict", "tensors", "gates"})


def converted(target):
    def write(folder):
        weighbridge.convert(write_llama(folder / "in"), target, folder / "made", validation=WEIGHTS)
        return folder / "made"

    return write


def write_stacked_experts(folder):
    tensors = {name: t for name, t in llama_tensors().items() if ".mlp." not in name}
    for layer in range(2):
        for name, rows in (("experts.gate_up_proj", (4, 128)), ("experts.down_proj", (4, 64))):
            values = np.random.default_rng(layer).normal(size=(*rows, 64))
            tensors[f"model.layers.{layer}.mlp.{name}"] = values.astype(np.float32)
    config = llama_config() | {"model_type": "qwen3_moe", "auto_map": {"AutoModel": "own.Model"}}
    return write_checkpoint(folder, tensors, config, shards=3)


SOURCES = {
    "safetensors": lambda folder: write_llama(folder, shards=5),
    "pt": converted({"format": "torch", "container": "pt"}),
    "nvfp4": converted({"format": "nvfp4", "swizzled_scales": True, **SMALL}),
    "ranks": converted({"format": "amx", "tp": 2, **SMALL}),
    "gguf": lambda folder: tiny_llama(128).save(folder.with_suffix(".gguf")),
    "stacked": write_stacked_experts,
}
JOBS = [
    ("safetensors", FP8),
    ("safetensors", {"format": "fp8", "layout": "scale-weight", **SMALL}),
    ("safetensors", {"format": "nvfp4", "swizzled_scales": True, **SMALL}),
    ("safetensors", {"format": "amx", "tp": 2, "quantize": "int8", **SMALL}),
    ("safetensors", {"format": "amx", "layout": "tensors", **SMALL}),
    ("safetensors", {"format": "torch", "container": "pt"}),
    ("pt", {"format": "mxfp4", **SMALL}),
    ("nvfp4", {"format": "torch", **SMALL}),
    ("ranks", FP8),
    ("gguf", {"format": "torch", "packed": True, **SMALL}),
    ("stacked", FP8),
    ("safetensors", None),
    ("ranks", None),
]


@pytest.mark.parametrize(("kind", "target"), JOBS, ids=str)
def test_units_read_no_header_and_agree_with_units_that_plan_again(
    tmp_path, monkeypatch, reads, kind, target
):
    source = SOURCES[kind](tmp_path / "source")
    monkeypatch.setattr(planning, "CHECK_UNIT_BYTES", 50_000)
    monkeypatch.setattr(shares, "BATCH_PAIRS", 2)
    jobs = [stepped(tmp_path, source, name, target) for name in ("first", "second")]
    by_unit = take_turns(jobs, reads)
    assert ("check", 1) in by_unit or target["container"] == "pt"
    files = state.JobState.restore(jobs[0].context, jobs[0].results).summary.files
    for (stage, index), own in by_unit.items():
        # A reader of any format starts at a file's first byte, and no tensor does.
        headers = {Path(uri) for uri, start, _ in own if not start and "/units/" not in uri}
        headers = {path for path in headers if path.suffix not in (".json", ".md")}
        if stage in ("convert", "publish"):
            assert not headers
        elif stage == "check" and index and target:
            assert {path.name.removesuffix(".staged") for path in headers} == {files[index].name}
        elif target or kind == "safetensors":  # Our own results are also hashed, from the start.
            assert not [path for path in headers if path.is_relative_to(source)]

    other = stepped(tmp_path, source, "other", target)
    other.results["plan"] = [other.unit("plan")]
    monkeypatch.setattr(sections, "CODE_HASH", "of another version")
    assert outcome_of(other.run_until("check")) == outcome_of(jobs[0])


def test_a_unit_reads_only_the_bytes_of_its_own_tensors(tmp_path, reads):
    source, reference = (write_llama(tmp_path / name, shards=7) for name in ("in", "reference"))
    jobs = [stepped(tmp_path, source, name, reference=str(reference)) for name in ("a", "b")]
    for job in jobs:
        job.run_until("convert")
    sizes = {name: tensor.nbytes for name, tensor in llama_tensors().items()}
    count = len(jobs[0].results["plan"][0]["stages"][0]["unit_bytes"])
    taken = {}
    for stage, first, folder in (("convert", 0, source), ("check", 1, reference)):
        for job in jobs:
            job.run_until(stage)
        for index in range(first, count):
            jobs[1].unit(stage, index)
            reads.clear()
            jobs[0].unit(stage, index)
            inputs = [read for read in reads if Path(read[0]).parent in (source, reference)]
            assert {Path(uri).parent for uri, _, _ in inputs} == {folder}
            taken[stage, index] = sum(stop - start for _, start, stop in inputs)
    shards = sorted((tmp_path / "a").glob("*.safetensors"))
    for (_, index), size in taken.items():
        with safe_open(shards[index], "np") as shard:
            assert size == sum(sizes.get(name, 0) for name in shard.keys())  # noqa: SIM118


def test_a_unit_s_part_of_the_plan_does_not_grow_with_the_model(tmp_path, reads):
    fetched = []
    for layers in (2, 16):
        config = llama_config() | {"num_hidden_layers": layers}
        source = write_checkpoint(tmp_path / f"in{layers}", llama_tensors(layers=layers), config)
        by_unit = take_turns([stepped(tmp_path, source, f"out{layers}")], reads)
        sizes = Counter()
        for (stage, index), own in by_unit.items():
            if stage == "convert" or (stage == "check" and index):
                size = sum(stop - start for uri, start, stop in own if uri.endswith(".parts"))
                sizes[stage] = max(sizes[stage], size)
        fetched.append(sizes)
    for stage in ("convert", "check"):
        assert 0 < fetched[1][stage] < 1.2 * fetched[0][stage]


def test_a_unit_on_s3_fetches_its_part_of_the_plan_and_its_own_file(tmp_path, s3_prefix, reads):
    source, target = write_llama(tmp_path / "in"), FP8 | {"max_shard_size": 80_000}
    jobs = [stepped(tmp_path, source, name, target) for name in "ab"]
    for job, name in zip(jobs, "ab", strict=True):
        places = {"destination": f"{s3_prefix}/{name}", "workspace": f"{s3_prefix}/jobs/{name}"}
        job.context = job.context.model_copy(update=places)
    by_unit = take_turns(jobs, reads)

    def requests(*unit):
        return Counter(Path(uri).name for uri, _, _ in by_unit[unit] if uri.startswith("s3://"))

    assert sum(n for name, n in requests("convert", 1).items() if name.endswith(".parts")) == 1
    checked = requests("check", 1)
    assert checked.pop("model-00002-of-00002.safetensors") <= 2
    assert [(Path(name).suffix, n) for name, n in checked.items()] == [(".parts", 1)] * 2


def test_a_worker_that_would_write_other_files_says_so(llama, tmp_path, monkeypatch):
    job = stepped(tmp_path, llama, "out").run_until("convert")
    monkeypatch.setattr(sections, "CODE_HASH", "of another version")
    monkeypatch.setattr(writer, "SUFFIX", ".other")
    with pytest.raises(WeighbridgeError, match="plans the job differently") as raised:
        job.unit("convert")
    assert raised.value.code == "version_mismatch"


def test_the_plan_keeps_what_the_first_release_reads(llama, tmp_path):
    job = stepped(tmp_path, llama, "out").run_until("convert")
    planned = workspace.load(job.context, job.results["plan"][0])
    assert planned["inputs"]["source"]["folder"] == str(llama)
    released = (
        "1a7edb288fd6c680dc5e3bc180a049708b530bd89903548572184a5b3b9a5267"  # as e43999a gives it
    )
    assert planned["fingerprint"] == released


def test_files_that_change_after_they_were_dealt_are_read_anew(llama, tmp_path):
    job = stepped(tmp_path, llama, "out").run_until("check")
    shard = sorted((tmp_path / "out").glob("*.safetensors"))[1]
    os.truncate(shard, shard.stat().st_size // 2)
    assert job.finish().status == "rejected"
    codes = {finding.code for finding in job.report().findings}
    assert codes == {"damaged_in_storage", "unreadable_output"}


def test_a_misplaced_tensor_is_traced_to_another_unit_s_share(tmp_path, monkeypatch):
    tensors, first, last = (
        llama_tensors(),
        *(f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 1)),
    )
    reference = write_checkpoint(tmp_path / "reference", tensors, llama_config())
    source = write_checkpoint(tmp_path / "in", tensors | {last: tensors[first]}, llama_config())
    job = stepped(tmp_path, source, "out", reference=str(reference)).run_until("check")
    count = len(job.results["convert"])
    checks = [workspace.load(job.context, job.unit("check", n)) for n in range(1, count)]
    [finding] = [finding for checked in checks for finding in checked["findings"]]
    assert finding["tensor"] == last and f"holds the weights of {first}" in finding["message"]


def test_a_damaged_or_lost_plan_is_named(llama, tmp_path):
    job = stepped(tmp_path, llama, "out").run_until("convert")
    [stored] = (job.workspace / "units").glob("*.parts")
    stored.write_bytes(bytes(byte ^ (at % 97 == 50) for at, byte in enumerate(stored.read_bytes())))
    with pytest.raises(StorageError, match=f"{stored.name} is damaged"):
        job.unit("convert")
    shutil.rmtree(stored.parent)
    with pytest.raises(StorageError, match="is gone"):
        job.unit("convert")


def test_a_unit_gets_only_the_peaks_of_its_own_layers(tmp_path, monkeypatch):
    source = write_llama(tmp_path / "in", tokenizer=True)
    (tmp_path / "text.txt").write_text("A short text to calibrate on. " * 3)
    target = FP8 | {"activations": "static", "kv_cache": True}
    calibration = {"text_uri": str(tmp_path / "text.txt")}
    job = stepped(tmp_path, source, "out", target, calibration=calibration)
    assert job.finish().status == "succeeded"
    restored = state.JobState.restore(job.context, job.results)
    whole = load_calibration(restored, job.results).peaks
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    for number, file in enumerate(restored.summary.files):
        own = {
            name: peak for name, peak in whole.items() if index.get(name, file.name) == file.name
        }
        assert load_peaks(restored, number, job.results) == own != whole
    del job.results["calibrate"][0]["by_file"]  # as the first release left it
    assert load_peaks(restored, 0, job.results) == whole


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_dealt_by_the_rule_that_every_release_has(seed):
    chance = random.Random(seed)

    def name():
        return ".".join(chance.choices("abc", k=chance.randint(1, 4)))

    def held(file, module):
        sizes = zip(file.tensors, file.sizes, strict=True)
        return [size for tensor, size in sizes if f"{tensor}.".startswith(f"{module}.")]

    files = [FileMap("", [None, name(), name()], chance.choices([0, 4, 8], k=3)) for _ in range(4)]
    tensors = [SimpleNamespace(name=name(), stored_bytes=chance.randint(1, 3)) for _ in range(30)]
    pairs = [SimpleNamespace(candidate=tensor, reference=tensor) for tensor in tensors]
    expected, loads = [[] for _ in files], [0] * len(files)
    for pair in pairs:
        module = pair.candidate.name
        while module and not any(held(file, module) for file in files):
            module = module.rpartition(".")[0]
        holders = [n for n, file in enumerate(files) if held(file, module) or not module]
        index = max(holders, key=lambda n: (sum(held(files[n], module)), -loads[n]))
        expected[index].append(pair)
        loads[index] += pair.reference.stored_bytes
    assert shares_by_file(pairs, files, len(files)) == expected
