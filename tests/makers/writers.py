"""Quantized checkpoints that their formats' own makers pack, by plain rounding.

Each function quantizes every `*_proj` matrix of the folder `source`, and writes the folder `out`.
It returns what the maker decodes from the written file: float32 arrays of [N, K] under
`<module>.weight`. Scales are widened to float32 first, so no product is rounded to 16 bits.
"""

from pathlib import Path

from tests.makers import packages


def write_gptq(
    source,
    out,
    *,
    bits=4,
    group_size=32,
    sym=True,
    desc_act=False,
    version=1,
    dynamic=None,
    lm_head=False,
    pack_dtype="int32",
):
    """GPTQModel is the maker. A `group_size` of -1 gives one scale for each row."""
    folder = packages.install("gptqmodel", *packages.GPTQMODEL)
    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    options |= {
        "version": version,
        "dynamic": dynamic,
        "lm_head": lm_head,
        "pack_dtype": pack_dtype,
    }
    return _write(folder, "with_gptqmodel", source, out, options)


def write_autogptq(source, out, *, bits=4, group_size=32, sym=True, desc_act=False):
    """AutoGPTQ is the maker. It writes GPTQ v1 in float16, with a bias for every matrix."""
    folder = packages.install("autogptq", *packages.AUTOGPTQ)
    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return _write(folder, "with_autogptq", source, out, options)


def write_awq(source, out, *, group_size=32, modules_to_not_convert=None):
    """AutoAWQ is the maker. Its `gemm` has only 4 bits with zeros, in float16."""
    folder = packages.install("autoawq", *packages.AUTOAWQ)
    options = {"group_size": group_size, "modules_to_not_convert": modules_to_not_convert}
    return _write(folder, "with_autoawq", source, out, options)


def write_nf4(source, out, *, nested=False, quant_type="nf4", quant_storage="uint8", blocksize=64):
    """bitsandbytes is the maker. Its other `quant_type` is `fp4`."""
    folder = packages.install("bitsandbytes", *packages.BITSANDBYTES)
    options = {"nested": nested, "quant_type": quant_type}
    options |= {"quant_storage": quant_storage, "blocksize": blocksize}
    return _write(folder, "with_bitsandbytes", source, out, options)


def write_compressed_tensors(
    source,
    out,
    *,
    bits=4,
    symmetric=True,
    strategy="group",
    group_size=32,
    format="pack-quantized",
    activations=None,
    g_idx=False,
    release=None,
):
    """The maker is our own compressed-tensors, unless `g_idx` or `release` asks for an older one.

    `activations` may be `dynamic`, `static` or `static-asymmetric`; static scales are made up.
    Release 0.9.1 stores zero points unpacked, and 0.17.1 packs them. Both have `weight_g_idx`.
    """
    options = {"bits": bits, "symmetric": symmetric, "strategy": strategy, "group_size": group_size}
    options |= {"format": format, "activations": activations, "g_idx": g_idx}
    if not (g_idx or release):
        from tests.makers.with_compressed_tensors import write  # It takes seconds to import.

        return write(Path(source), Path(out), **options)
    folder = packages.install("compressed-tensors", f"compressed-tensors=={release or '0.17.1'}")
    return _write(folder, "with_compressed_tensors", source, out, options)


def _write(folder, script, source, out, options):
    function = f"tests.makers.{script}.write"
    return packages.call(folder, function, Path(source).resolve(), Path(out).resolve(), **options)
