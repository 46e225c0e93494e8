import argparse
import json
import os
import random
import weakref
import zipfile

import numpy as np
import pytest
import torch

import weighbridge
from tests.models import llama_config, llama_tensors, write_checkpoint, write_llama
from weighbridge.contract.errors import WeighbridgeError
from weighbridge.torch.arrays import to_torch

PT = {"format": "torch", "container": "pt"}


def awkward_state():
    generator = torch.Generator().manual_seed(0)
    whole = torch.randn(6, 10, generator=generator)
    return {
        "plain": whole.bfloat16(),
        "transposed": whole.t(),
        "rows": whole[2:4],
        "columns": whole[:, 3:7],
        "parameter": torch.nn.Parameter(whole.half()),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "expanded": torch.arange(5).expand(2, 5),
        "flags": whole > 0,
        "naïve 名前": torch.arange(3, dtype=torch.int8),
    }


def read_all(source):
    tensors = weighbridge.open_checkpoint(source).tensors
    return {name: to_torch(t.read().reshape(t.shape)) for name, t in tensors.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, {n: t.detach() for n, t in expected.items()}, rtol=0, atol=0)


def test_a_transpose_is_not_held_once_all_its_rows_are_read(tmp_path):
    saved = torch.randn(6, 10).t()
    torch.save({"transposed": saved}, tmp_path / "model.pt")
    tensor = weighbridge.open_checkpoint(tmp_path / "model.pt").tensors["transposed"]
    bands = [tensor.read(*band) for band in ((0, 2), (0, 5), (5, 10))]
    assert torch.equal(torch.cat([to_torch(band) for band in bands[1:]]), saved)
    assert bands[0].base is bands[2].base
    matrix = weakref.ref(bands[0].base)
    del bands
    assert matrix() is None


@pytest.mark.parametrize("as_zip", [True, False])
def test_reads_what_torch_saves(tmp_path, as_zip):
    torch.save(awkward_state(), tmp_path / "a.pt", _use_new_zipfile_serialization=as_zip)
    assert_same(read_all(tmp_path / "a.pt"), awkward_state())


@pytest.mark.parametrize("mmap", [True, False])
def test_torch_loads_what_we_write(tmp_path, mmap):
    state = awkward_state() | {"newer dtype": torch.tensor([1, 65535], dtype=torch.uint16)}
    torch.save(state, tmp_path / "a.pt")
    weighbridge.convert(tmp_path / "a.pt", PT, tmp_path / "out")
    assert_same(torch.load(tmp_path / "out/model.pt", weights_only=True, mmap=mmap), state)
    assert zipfile.ZipFile(tmp_path / "out/model.pt").testzip() is None


def test_a_pt_file_is_moved_into_place_on_s3(tmp_path, s3, s3_prefix):
    result = weighbridge.convert(write_llama(tmp_path / "source"), PT, s3_prefix)
    bucket, prefix = s3_prefix.removeprefix("s3://").split("/")
    keys = [item["Key"] for item in s3.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]]
    assert sorted(keys) == [f"{prefix}/{file.name}" for file in result.output.files]
    s3.download_file(bucket, f"{prefix}/model.pt", tmp_path / "model.pt")
    expected = {name: to_torch(array) for name, array in llama_tensors().items()}
    assert_same(torch.load(tmp_path / "model.pt", weights_only=True), expected)


def test_a_rejected_pt_file_never_appears(tmp_path):
    other = write_checkpoint(tmp_path / "other", llama_tensors(seed=1), llama_config())
    with pytest.raises(weighbridge.RejectedError):
        weighbridge.convert(write_llama(tmp_path / "source"), PT, tmp_path / "out", reference=other)
    assert not list((tmp_path / "out").rglob("*.pt"))


def test_sharded_bin_files_with_a_tied_head_convert_like_safetensors(tmp_path):
    state = {name: to_torch(array) for name, array in llama_tensors(tied=True).items()}
    state = {"lm_head.weight": state["model.embed_tokens.weight"], **state}
    source = tmp_path / "bin"
    source.mkdir()
    homes = {n: f"pytorch_model-0000{1 + (i > 9)}-of-00002.bin" for i, n in enumerate(state)}
    for file in set(homes.values()):
        torch.save({n: t for n, t in state.items() if homes[n] == file}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    (source / "config.json").write_text(json.dumps(llama_config(tied=True)))
    weighbridge.convert(source, "fp8", tmp_path / "a")
    weighbridge.convert(write_llama(tmp_path / "safe", tied=True), "fp8", tmp_path / "b")
    assert_same(read_all(tmp_path / "a"), read_all(tmp_path / "b"))


def test_a_training_checkpoint_gives_its_state_dict(tmp_path):
    layer = torch.nn.Linear(4, 3)
    saved = {"model": layer.state_dict(), "args": argparse.Namespace(rate=0.1), "epoch": 3}
    torch.save(saved, tmp_path / "last.pth")
    assert_same(read_all(tmp_path), dict(layer.state_dict()))


def test_pickled_code_is_named_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": torch.ones(2), "extra": MakesFolder()}, tmp_path / "a.pt")
    with pytest.raises(WeighbridgeError, match=r"'extra' is pickled code \(posix.mkdir\)"):
        weighbridge.open_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path, as_zip):
    path = tmp_path / "a.pt"
    torch.save(awkward_state(), path, _use_new_zipfile_serialization=as_zip)
    whole, dice, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole[: dice.choice([len(whole), dice.randrange(len(whole)) + 1])])
        damaged[dice.randrange(len(damaged))] = dice.randrange(256)
        path.write_bytes(damaged)
        try:
            for tensor in weighbridge.open_checkpoint(path).tensors.values():
                assert tensor.read().size == np.prod(tensor.shape)
        except WeighbridgeError:
            refused += 1
    assert refused > 200
