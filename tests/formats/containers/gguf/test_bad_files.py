import random
import shutil
import struct
import time
import tracemalloc

import numpy as np
import pytest

from tests.formats.containers.gguf import fuzz
from tests.formats.containers.gguf.files import Type, fixture, relabel, tiny_llama
from tests.formats.layouts.llama_cpp.outputs import convert, refusal
from weighbridge import WeighbridgeError


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(keys=(), tensors=(), counts=None, version=3):
    counts = counts or (len(tensors), len(keys))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors])


def tensor(name, shape, offset=0, kind=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def array(kind, count):
    return text(b"a") + struct.pack("<IIQ", 9, kind, count)


FLAG = text(b"a") + struct.pack("<IB", 7, 1)
BAD_HEADERS = {
    "does not start as a GGUF": b"GGML",
    "version 1": header(version=1),
    "claims 4611686018427387904 tensors": header(counts=(2**62, 0)),
    "1099511627776 keys": header(counts=(0, 2**40)),
    "name of 1125899906842624 bytes": header([struct.pack("<Q", 2**50)]),
    "claims 1125899906842624 bytes": header([text(b"a") + struct.pack("<IQ", 8, 2**50)]),
    "claims 1099511627776 strings": header([array(8, 2**40)]),
    "claims 800000000 bytes": header([array(12, 10**8)]),
    "unknown value type 9": header([array(9, 1)]),
    "key a appears twice": header([FLAG, FLAG]),
    "general.alignment": header([text(b"general.alignment") + struct.pack("<II", 4, 0)]),
    "not UTF-8": header(tensors=[tensor(b"\xff", [8])]),
    "claims 9 axes": header(tensors=[tensor(b"w", [1] * 9)]),
    "shape or offset of w overflows": header(tensors=[tensor(b"w", [2**33, 2**33])]),
    "offset of v overflows": header(tensors=[tensor(b"v", [8], 2**64 - 32)]),
    "b overlaps": header(tensors=[tensor(b"a", [16]), tensor(b"b", [16], 32)]),
    "b follows a gap": header(tensors=[tensor(b"a", [8]), tensor(b"b", [8], 64)]),
    "tensor a appears twice": header(tensors=[tensor(b"a", [8]), tensor(b"a", [8], 32)]),
    "whole Q4_K blocks": header(tensors=[tensor(b"w", [128, 2], kind=12)]),
    "cut short": header(tensors=[tensor(b"w", [2**20, 2**20])]),
    "holds no tensors": header(),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
}


@pytest.mark.parametrize("cause", BAD_HEADERS)
def test_a_bad_header_is_named_quickly_and_in_little_memory(cause, tmp_path):
    path = tmp_path / "model.gguf"
    with path.open("wb") as file:
        file.write(BAD_HEADERS[cause])
        file.truncate(2**30)
    refusal(path)  # Imports all that it needs.
    tracemalloc.start()
    started, error = time.process_time(), refusal(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause in error.message
    assert str(path) in error.message
    assert peak < 2**20
    assert time.process_time() - started < 1


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    path = tiny_llama().save(tmp_path / "model.gguf")
    whole = path.read_bytes()
    for size in [*range(1, 1000, 37), len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert refusal(path).code == "truncated_file", size


@pytest.mark.parametrize("fault", ["removed", "cut", "renamed", "exchanged", "foreign"])
def test_a_faulty_part_is_named(fault, tmp_path):
    parts = [tmp_path / part.name for part in sorted(fixture("llama_split").glob("*.gguf"))]
    for part in parts:
        shutil.copyfile(fixture("llama_split") / part.name, part)
    source = parts[0]
    if fault == "removed":
        parts[1].unlink()
    elif fault == "cut":
        parts[1].write_bytes(parts[1].read_bytes()[:-100])
    elif fault == "renamed":
        source = parts[1] = parts[1].rename(tmp_path / "alone.gguf")
    elif fault == "exchanged":
        shutil.copyfile(parts[2], parts[1])
    else:
        tiny_llama().save(tmp_path / "other.gguf", split_max_tensors=4)
        (tmp_path / "other-00002-of-00003.gguf").rename(parts[1])
    error = refusal(source)
    codes = {"cut": "truncated_file", "foreign": "missing_tensor"}
    assert error.code == codes.get(fault, "missing_shard")
    assert fault == "foreign" or parts[1].name in error.message


@pytest.mark.parametrize("type_id", [4, 99])
def test_an_unknown_type_is_named_with_its_tensor(type_id, tmp_path):
    path = relabel(tiny_llama().save(tmp_path / "model.gguf"), "blk.0.ffn_up.weight", type_id)
    assert f"blk.0.ffn_up.weight has the ggml type {type_id}" in refusal(path).message


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q5_1])
@pytest.mark.parametrize("label", ["little", "big"])
def test_data_in_the_other_byte_order_is_noticed(kind, label, tmp_path):
    from gguf import GGML_QUANT_SIZES, GGUFEndian

    contents = tiny_llama()
    values = contents.values("token_embd.weight")
    contents.tensors.clear()
    contents.put("w", values, kind)
    data, size = contents.tensors["w"][1].view(np.uint8), GGML_QUANT_SIZES[kind][1]
    contents.tensors["w"] = kind, data
    if label == "little":
        first = data.reshape(-1, size)[:, : 4 if kind == Type.F32 else 2]
        first[:] = first[:, ::-1].copy()
    path = contents.save(tmp_path / "model.gguf", endianess=GGUFEndian[label.upper()])
    assert refusal(path, target={"names": "stored"}).code == "wrong_byte_order"


def test_a_scale_that_is_not_finite_fails_the_job(tmp_path):
    contents = tiny_llama()
    contents.tensors["blk.0.ffn_up.weight"][1][5, :2] = (0, 0x7E)
    for packed in (False, True):
        with pytest.raises(WeighbridgeError, match=r"up_proj\.weight holds NaN"):
            convert(contents.save(tmp_path / "model.gguf"), tmp_path / "out", {"packed": packed})


def test_damaged_headers_are_read_or_refused_and_nothing_else(tmp_path):
    for name, whole in fuzz.samples(tmp_path).items():
        generator = random.Random(name)
        outcomes = {fuzz.attempt(name, fuzz.damage(whole, generator)) for _ in range(250)}
        assert "read" in outcomes
        assert len(outcomes) > 2
