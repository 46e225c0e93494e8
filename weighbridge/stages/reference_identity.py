"""Tells references apart by their content, for the keys of their cache."""

import hashlib
import json
from collections.abc import Callable, Iterable
from importlib.metadata import version

import numpy as np
import xxhash

from weighbridge.checkpoint import Band, Checkpoint, Tensor
from weighbridge.stages.sections import CODE_HASH
from weighbridge.storage.parallel import Pool
from weighbridge.storage.snapshot import Snapshot


def identity_of(
    reference: Checkpoint, origins: Iterable[Snapshot], on_band: Callable[[], None]
) -> str:
    """Hashes all that decides what the reference computes from given tokens.

    Local weights are read for this, as a file's name and time do not tell its content. Remote ones
    are known by the `origins` from which they were read, whose versions do.
    """

    def hash_band(item: tuple[Tensor, Band]) -> bytes:
        on_band()
        values = np.ascontiguousarray(item[0].read(*item[1]))
        return xxhash.xxh3_128_digest(values.reshape(-1).view(np.uint8).data)

    libraries = [version(name) for name in ("weighbridge", "torch", "transformers")]
    kv_rounding = repr(reference.rules.kv_rounding), sorted(reference.kv_scales)
    remote_files = [
        each.to_json() for each in origins if any(f.remote for f in each.files.values())
    ]
    outline = [CODE_HASH, libraries, reference.config, remote_files, kv_rounding]
    identity = hashlib.sha256(json.dumps(outline, sort_keys=True).encode())
    tensors = [reference.tensors[name] for name in sorted(reference.tensors)]
    tensors += [reference.kv_scales[key] for key in sorted(reference.kv_scales)]
    for tensor in tensors:
        inputs = tensor.encoding.inputs
        readers = (inputs.static_scale, inputs.static_zero) if inputs and not tensor.remote else ()
        scales = [read and read() for read in readers]
        form = tensor.name, tensor.shape, tensor.dtype, tensor.encoding.name, inputs, scales
        identity.update(repr(form).encode())
    with Pool(remote=False) as pool:
        bands = ((t, band) for t in tensors if not t.remote for band in t.bands())
        for digest in pool.map(hash_band, bands):
            identity.update(digest)
    return identity.hexdigest()
