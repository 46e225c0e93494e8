import errno
import json
import os
import shutil

import numpy as np
import pytest

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.contract.parsing import read_job_file

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
WEIGHT = "model.layers.1.mlp.up_proj.weight"


def refusal(source, tmp_path, target="fp8", **fields):
    with pytest.raises(WeighbridgeError) as raised:
        weighbridge.convert(source, target, tmp_path / "out", **fields)
    assert not raised.value.retryable
    assert not list((tmp_path / "out").rglob("*"))
    return raised.value


def replace_in(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def set_home(folder, tensor, file):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][tensor] = file
    (folder / INDEX).write_text(json.dumps(index))


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
FAULTS = [
    ("missing_shard", SHARD, lambda f: (f / SHARD).unlink()),
    ("missing_shard", SHARD, lambda f: [(f / SHARD).unlink(), (f / INDEX).unlink()]),
    ("truncated_file", SHARD, lambda f: os.truncate(f / SHARD, (f / SHARD).stat().st_size - 1)),
    ("truncated_file", SHARD, lambda f: os.truncate(f / SHARD, 100)),
    ("truncated_file", SHARD, lambda f: os.truncate(f / SHARD, 0)),
    ("lfs_pointer", "git lfs pull", lambda f: (f / SHARD).write_text(LFS_POINTER)),
    ("invalid_header", SHARD, lambda f: (f / SHARD).write_text("<html>Not found</html>")),
    ("invalid_header", "[64, 65]", lambda f: replace_in(f / SHARD, b"[64,64]", b"[64,65]")),
    ("invalid_index", "../x.safetensors", lambda f: set_home(f, WEIGHT, "../x.safetensors")),
    ("invalid_index", "/x.safetensors", lambda f: set_home(f, WEIGHT, "/x.safetensors")),
    ("missing_tensor", "ghost.weight", lambda f: set_home(f, "ghost.weight", SHARD)),
    ("invalid_json", "config.json", lambda f: (f / "config.json").write_text("{")),
    ("missing_config", "config_from", lambda f: (f / "config.json").unlink()),
    ("ambiguous_source", INDEX, lambda f: write_llama(f)),
    ("unknown_format", "no weights", lambda f: [p.unlink() for p in f.glob("model*")]),
]


@pytest.mark.parametrize(("code", "named", "spoil"), FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(llama, tmp_path, code, named, spoil):
    spoil(llama)
    error = refusal(llama, tmp_path)
    assert error.code == code
    assert named in error.message


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", [WEIGHT, "model.norm.weight"])
@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_a_weight_that_is_not_finite(tmp_path, name, value, granularity):
    tensors = llama_tensors()
    tensors[name].flat[-1] = value
    source = write_checkpoint(tmp_path / "source", tensors, llama_config())
    target = {"format": "fp8", "granularity": granularity, "max_shard_size": "30kB"}
    error = refusal(source, tmp_path, target, validation={"level": "none"})
    assert error.code == "non_finite_weight"
    assert name in error.message


def test_a_value_too_large_for_float16(tmp_path):
    tensors = llama_tensors()
    tensors[WEIGHT][0, 0] = 1e6
    source = write_checkpoint(tmp_path / "source", tensors, llama_config())
    error = refusal(source, tmp_path, {"format": "torch", "dtype": "float16"})
    assert error.code == "overflow"
    assert WEIGHT in error.message


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"skip": ["*.donw_proj"]}, "matches no module"),
        ({"skip": ["*.k_proj"]}, "skip all of them or none"),
        ({"skip": ["re:("]}, "not a regular expression"),
        ({"skip": ["re:a{99999999999}"]}, "not a regular expression"),
        ({"skip": ["*"]}, "no linear layer left"),
        ({"granularty": "tensor"}, "did you mean 'granularity'"),
        ({"quantize_lm_head": True}, "head is its embedding"),
    ],
)
def test_a_wrong_option(tmp_path, options, named):
    source = write_llama(tmp_path / "source", tied=True)
    assert named in refusal(source, tmp_path, {"format": "fp8", **options}).message


def test_a_source_that_is_not_there(tmp_path):
    error = refusal(tmp_path / "org/name", tmp_path)
    assert error.code == "not_found"
    assert "hf://" in error.message


def test_generation_by_name_is_refused_where_it_cannot_run(llama, tmp_path):
    error = refusal(llama, tmp_path, validation={"level": "generation"})
    assert error.code == "cannot_generate"
    assert "no tokenizer" in error.message


def test_too_many_tensors_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("weighbridge.checkpoint.checkpoint.MAX_TENSORS", 20)
    with pytest.raises(WeighbridgeError, match="over 20 tensors") as refusal:
        weighbridge.plan(write_llama(tmp_path / "model", shards=3), "fp8")
    assert refusal.value.code == "too_many_tensors"


@pytest.mark.parametrize(
    ("key", "pattern", "named"),
    [
        ("ignore", r"re:(\w|\w|.|.)*\d\d\d", "was still being matched"),
        ("ignore", "re:(", "wrong expression"),
        ("targets", "re:a{99999999999}", "is too long"),
    ],
)
def test_a_wrong_expression_in_a_config(llama, tmp_path, key, pattern, named):
    source = tmp_path / "fp8"
    weighbridge.convert(llama, "fp8", source, validation={"level": "none"})
    listed = f'"{key}": ['
    replace_in(source / "config.json", listed.encode(), f"{listed}{json.dumps(pattern)}, ".encode())
    error = refusal(source, tmp_path, "torch")
    assert error.code == "inconsistent_checkpoint"
    assert named in error.message


@pytest.mark.parametrize(
    ("name", "count", "limit"), [("config.json", 8_000_000, "16 MB"), (INDEX, 3_000_000, "values")]
)
def test_a_json_file_past_a_limit_is_refused(llama, tmp_path, name, count, limit):
    replace_in(llama / name, b"{", b'{"padding": [' + b"0," * count + b"0],")
    error = refusal(llama, tmp_path)
    assert error.code == "limit_exceeded"
    assert name in error.message
    assert limit in error.message


def test_a_config_that_is_nested_too_deep_is_refused(llama, tmp_path):
    replace_in(llama / "config.json", b"{", b'{"deep": ' + b"[" * 300 + b"]" * 300 + b",")
    error = refusal(llama, tmp_path)
    assert (error.code, "config.json is nested" in error.message) == ("limit_exceeded", True)


def test_a_local_side_file_that_may_not_be_read_fails_the_plan(llama, monkeypatch):
    def deny_licence(path, *arguments, stock=os.open, **options):  # No mode stops root.
        if str(path).endswith("LICENSE"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stock(path, *arguments, **options)

    (llama / "LICENSE").write_text("for members")
    monkeypatch.setattr(os, "open", deny_licence)
    with pytest.raises(WeighbridgeError, match="LICENSE: Permission denied"):
        weighbridge.plan(llama, "fp8")


def test_an_index_and_a_tokenizer_of_tens_of_megabytes_are_taken(llama, tmp_path):
    names = {f"model.layers.0.mlp.experts.{n}.down_proj.weight": SHARD for n in range(300_000)}
    replace_in(llama / INDEX, b'"metadata": {}', f'"metadata": {json.dumps(names)}'.encode())
    shutil.copy(llama / INDEX, llama / "tokenizer.json")
    waived = {"level": "weights", "enforce": False}  # It is as large as a tokenizer, but is none.
    report = weighbridge.convert(llama, "fp8", tmp_path / "out", validation=waived).report
    assert "limit_exceeded" not in {finding.code for finding in report.findings}
    assert (tmp_path / "out/tokenizer.json").stat().st_size > 25_000_000


def multiplied(first, level):
    """Returns YAML of nine levels, each of which names the one before it ten times."""
    levels = [level.format(n=n, inner=", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 10)]
    return f"[&a0 {first}, {', '.join(levels)}]"


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (multiplied("x", "&a{n} [{inner}]"), "aliases"),
        (multiplied("{k: v}", "&a{n} {{<<: [{inner}]}}"), "aliases"),
        ("&a [*a]", "aliases"),
        ("[" * 5000 + "]" * 5000, "nested"),
    ],
    ids=["lists", "merges", "cycle", "depth"],
)
def test_yaml_that_swells_is_refused(tmp_path, value, cause):
    (tmp_path / "job.yaml").write_text(f"source: x\ntarget: {{format: {value}}}")
    with pytest.raises(WeighbridgeError, match=rf"job\.yaml: .*{cause}") as raised:
        read_job_file(tmp_path / "job.yaml")
    assert raised.value.code == "invalid_request"


def test_ordinary_yaml_aliases_work(tmp_path):
    (tmp_path / "job.yaml").write_text("source: &model x\nlabels: {<<: {a: *model}}")
    assert read_job_file(tmp_path / "job.yaml").labels == {"a": "x"}
