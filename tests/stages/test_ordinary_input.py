"""Checkpoints as people really keep them."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.torch import load_file

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama
from weighbridge.contract.errors import RequestError
from weighbridge.contract.parsing import parse_request, read_job_file
from weighbridge.stages.conversion import plan_request
from weighbridge.storage.allow import contains


def plan_within(source, allow):
    request = parse_request({"source": str(source), "target": {"format": "fp8"}})
    return plan_request(request, [str(root) for root in allow])


def test_side_files_come_along_and_duplicate_weights_do_not(llama, tmp_path):
    wanted = ["LICENSE", "chat_template.jinja", "tokenizer.model", "1_Pooling/config.json"]
    wanted += ["2_Dense/config.json", "2_Dense/model.safetensors"]
    unwanted = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"]
    unwanted += ["onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth", ".git/HEAD"]
    unwanted += ["lost+found/#12"]
    for name in wanted + unwanted:
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_text(name)
    large = np.random.default_rng(0).bytes(9 << 20)
    (llama / "figure.png").write_bytes(large)
    weighbridge.convert(llama, "fp8", tmp_path / "out", validation={"level": "weights"})
    assert [(tmp_path / "out" / name).read_text() for name in wanted] == wanted
    assert (tmp_path / "out/figure.png").read_bytes() == large
    assert not any((tmp_path / "out" / name).exists() for name in unwanted)


def test_one_named_file_brings_only_what_belongs_to_a_model(tmp_path):
    source = write_llama(tmp_path / "downloads", tokenizer=True)
    (source / "taxes.pdf").write_text("private")
    plan = weighbridge.plan(source / "model.safetensors", "fp8")
    assert plan.side_files == ["tokenizer.json", "tokenizer_config.json"]


def test_one_named_shard_stands_for_the_whole_model(llama):
    checkpoint = weighbridge.open_checkpoint(llama / "model-00002-of-00002.safetensors")
    assert set(checkpoint.tensors) == set(llama_tensors())


def test_json_with_a_bom_and_crlf(llama, tmp_path):
    for name in ("config.json", "model.safetensors.index.json"):
        text = json.dumps(json.loads((llama / name).read_text()), indent=1)
        (llama / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert weighbridge.convert(llama, "fp8", tmp_path / "out").report.verdict == "pass"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.json", '{"source": "é",\n"target": {"format": "fp8"}}'),
        ("job.yaml", "source: é\ntarget:\n  format: fp8\n"),
    ],
)
def test_job_files_with_a_bom_and_crlf(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read_job_file(tmp_path / name).source == "é"


def test_buffers_of_every_kind_are_kept(tmp_path):
    buffers = {
        "position_ids": np.arange(7).reshape(1, 7),
        "attn.causal_mask": np.triu(np.full((5, 5), -np.inf, np.float32), 1),
        "input_max": np.array(np.inf, ml_dtypes.bfloat16),
        "flags": np.array([True, False, True]),
        "nothing": np.empty((0, 3), np.float32),
    }
    source = write_checkpoint(tmp_path / "source", llama_tensors() | buffers, llama_config())
    for name, target in {"a": "fp8", "b": {"format": "torch", "dtype": "float16"}}.items():
        assert weighbridge.convert(source, target, tmp_path / name).report.verdict == "pass"
        stored = load_file(tmp_path / name / "model.safetensors")
        assert all(stored[name].tolist() == buffer.tolist() for name, buffer in buffers.items())


def test_config_from_stands_in_for_the_config_and_the_tokenizer(tmp_path):
    source = write_checkpoint(tmp_path / "bare", llama_tensors(), None)
    donor = write_llama(tmp_path / "donor", tokenizer=True)
    fields = {"config_from": donor, "validation": {"level": "weights"}}
    weighbridge.convert(source, "fp8", tmp_path / "out", **fields)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "llama"
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (donor / "tokenizer.json").read_bytes()


def test_a_hub_cache_folder_of_links_is_allowed_with_its_blobs(llama, tmp_path):
    repository = tmp_path / "hub/models--org--name"
    snapshot = repository / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, file in enumerate(list(llama.iterdir())):
        file.rename(repository / f"blobs/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert plan_within(snapshot, [snapshot]).source_bytes > 0
    assert weighbridge.convert(snapshot, "fp8", tmp_path / "out").report.verdict == "pass"


def test_a_path_or_a_link_that_leaves_the_allowed_folders(llama, tmp_path):
    other = write_llama(tmp_path / "llama-private")
    (llama / "NOTICE").symlink_to(other / "config.json")
    for source in (other, llama / "../llama-private", llama):
        with pytest.raises(RequestError) as raised:
            plan_within(source, [llama])
        assert raised.value.code == "not_allowed"


@pytest.mark.parametrize(
    ("root", "location", "expected"),
    [
        ("hf://", "hf://org/name", True),
        ("hf://org/name", "hf://org/name@v2/sub", True),
        ("hf://org", "hf://org-two/name", False),
        ("hf://org", "hf://org/name/../../other/name", False),
        ("s3://models/a/", "s3://models/a", True),
        ("s3://models/a", "s3://models/ab", False),
        ("/", "s3://models", False),
    ],
)
def test_prefixes_are_allowed_by_whole_segments(root, location, expected):
    assert contains(root, location) is expected
