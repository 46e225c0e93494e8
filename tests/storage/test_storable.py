"""Stored plans come back whole, and whoever can write one cannot have other code run."""

import gzip
import json
from functools import partial

import numpy as np
import pytest

from weighbridge.checkpoint.encoding import PLAIN_TOLERANCE
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.checkpoint.views import PickedRows, Transposed
from weighbridge.contract.findings import Finding
from weighbridge.formats.layouts.amx.parameters import Kind
from weighbridge.storage import storable
from weighbridge.storage.files import MemoryFile
from weighbridge.storage.local import LocalFolder
from weighbridge_kernels.dtypes import BF16, E4M3, F32

VALUES = np.arange(12, dtype=F32).reshape(4, 3)
TENSOR = "weighbridge.checkpoint.tensor:PlainTensor"


def through(*values, files=None):
    return list(storable.load(storable.dump(values, files or {}), files or {}))


def test_values_keep_their_types():
    values = [
        {"a": [1, 1.0, True, None, "\ud800", float("inf")], (0, "k"): ((), ((1,), b"\0"))},
        [BF16, E4M3, Kind.BIAS, PLAIN_TOLERANCE],
        Finding(severity="warn", code="c", message="m"),
        None,
        [],
    ]
    assert repr(through(*values)) == repr(values)


def test_shared_tensors_stay_shared_and_read_as_before():
    file = MemoryFile("f", VALUES.tobytes())
    plain = PlainTensor("t", (4, 3), F32, file, 0)
    picked, marked = (PickedRows(plain, 2, np.array([1, 0])) for _ in range(2))
    marked.twin, marked.row_block = picked, 32
    [[marked, picked, transposed]] = through([marked, picked, Transposed(plain)], files={"f": file})
    assert marked.twin is picked and picked.whole is transposed.whole
    assert (marked.row_block, picked.row_block) == (32, 1) and not hasattr(picked, "twin")
    assert np.array_equal(picked.read(), VALUES[[1, 0, 3, 2]])
    assert np.array_equal(transposed.read(), VALUES.T)


def test_a_file_is_only_a_key_to_those_that_the_reader_has(tmp_path):
    (tmp_path / "weights").write_bytes(b"data")
    file = LocalFolder(str(tmp_path)).file("weights")
    content = storable.dump([file], {"key": file})
    assert b"weights" not in gzip.decompress(content)
    assert list(storable.load(content, {"key": "the reader's"})) == ["the reader's"]
    with pytest.raises(KeyError):
        list(storable.load(content, {}))


@pytest.mark.parametrize("value", [lambda: 0, partial(print), {1}, LocalFolder("/"), PlainTensor])
def test_what_is_not_marked_is_not_stored(value):
    with pytest.raises(TypeError, match="not marked as storable"):
        storable.dump([[value]], {})


def make(kind, *items):
    return ["make", kind, [len(items)], {"values": items}]


def set_field(name):
    return ["set", 0, 1, name, {"values": ["x"]}]


@pytest.mark.parametrize(
    "lines",
    [
        [make("function", "os:getcwd")],
        [make("function", "builtins:len")],
        [make("function", "weighbridge.storage.storable:import_module")],
        [make("function", "weighbridge.storage.locations:open_folder")],
        [make("function", "weighbridge.storage.local:os.getcwd")],
        [make("function", TENSOR)],
        [make("weighbridge.storage.local:LocalFolder", "/")],
        [make("weighbridge.storage.local:Path", "/")],
        [make(TENSOR)],
        [["new", "weighbridge.storage.local:LocalFile", 1]],
        [["new", "weighbridge.checkpoint.views:RowRange", 1], set_field("__array_interface__")],
        [make("file", "pinned"), set_field("uri")],
        [make("function", "weighbridge.writing.stored:store_plain"), set_field("field")],
        [make("dtype", "O")],
        [make("dtype", "u1,O")],
    ],
    ids=str,
)
def test_nothing_else_can_be_named_or_changed(lines):
    pinned = MemoryFile("pinned", b"")
    content = gzip.compress("\n".join(map(json.dumps, lines)).encode())
    with pytest.raises((TypeError, ValueError), match=r"storable|no function|field|be set|number"):
        list(storable.load(content, {"pinned": pinned}))
    assert pinned.uri == "pinned"
