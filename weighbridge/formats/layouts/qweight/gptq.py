"""The layout of AutoGPTQ and GPTQModel, in its versions 1 and 2."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.refusals import contradicted, inconsistent, unsupported
from weighbridge.checkpoint.views import Transposed, View
from weighbridge.families.class_facts import Settings, facts_of, unnumbered
from weighbridge.families.expressions import match_expressions
from weighbridge.formats.layouts.layout import Declares, Layout
from weighbridge.formats.layouts.parts import Parts, refuse_leftover_config
from weighbridge.formats.layouts.qweight.parts import (
    checked_zeros,
    matrix,
    modules_of,
    read_scheme,
    side_config,
)
from weighbridge.formats.layouts.replaced_layers import as_in_class
from weighbridge.formats.schemes.integers.codes import (
    Codes,
    PackedAcross,
    PackedDown,
    words_for,
)
from weighbridge.formats.schemes.integers.tensor import Guarded, in_order
from weighbridge.formats.schemes.scheme import Part, WrongPartError
from weighbridge.storage.files import File
from weighbridge_kernels.dtypes import Array, DType

_BITS = (2, 3, 4, 8)


class Gptq(Layout):
    method = "gptq"

    def declared_beside(self, stored: Checkpoint, files: Mapping[str, File]) -> Config | None:
        return side_config(stored, files.get("quantize_config.json"), self.method)

    def read(self, stored: Checkpoint, declared: Config) -> Iterable[Tensor]:
        refuse_leftover_config(stored, "GPTQ")
        if _version(declared) not in ("gptq", "gptq_v2") or declared.get("is_marlin_format"):
            raise unsupported(stored, "holds GPTQ weights that were rearranged for one kernel")
        parts, settings_of, is_biasless = (
            Parts(stored),
            _overrides(stored, declared),
            _biasless(stored),
        )
        for module in modules_of(stored):
            words = stored.tensors[f"{module}.qweight"]
            if (settings := settings_of(module)) is None:
                raise contradicted(stored, words, "is quantized, but `dynamic` leaves it out")
            weight = _read_weight(parts, words, settings, is_biasless(module))
            parts.put(words, as_in_class(stored, weight))
        return parts.tensors()

    def declares(self, stored: Checkpoint, declared: Config) -> Declares:
        """Unless the config lists the quantized layers, runtimes go by the tensors."""
        quantized, listed = set(modules_of(stored)), declared.get("modules_in_block_to_quantize")
        if isinstance(listed, list) and listed:
            runs = (run if isinstance(run, list) else [run] for run in listed)
            kinds = [str(kind) for run in runs for kind in run]
            quantized = {module for module in quantized if any(kind in module for kind in kinds)}
        quantized = quantized | {"lm_head"} if declared.get("lm_head") else quantized - {"lm_head"}
        return lambda names: not quantized.isdisjoint(names)


def _version(declared: Config) -> str:
    return str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()


def _overrides(stored: Checkpoint, declared: Config) -> Callable[[str], Config | None]:
    """Returns each module's settings under `dynamic`, whose first matching expression wins."""
    dynamic = declared.get("dynamic") or {}
    if not isinstance(dynamic, dict) or not all(isinstance(d, dict) for d in dynamic.values()):
        raise inconsistent(stored, "`dynamic` in its config is not an object of objects")
    patterns = {key: f"re:{key.removeprefix('-:').removeprefix('+:')}" for key in dynamic}
    matched = match_expressions(
        list(patterns.values()),
        modules_of(stored),
        lambda problem: inconsistent(stored, f"its config's {problem}"),
    )

    def settings_of(module: str) -> Config | None:
        key = next((key for key, pattern in patterns.items() if module in matched[pattern]), "")
        return None if key.startswith("-:") else declared | dynamic.get(key, {})

    return settings_of


def _read_weight(parts: Parts, words: Tensor, settings: Config, is_biasless: bool) -> Tensor:
    module, scheme = words.name.removesuffix(".qweight"), read_scheme(parts.stored, settings, _BITS)
    is_reordered = settings.get("desc_act", parts.has(module, "g_idx"))
    is_reordered = is_reordered and scheme.covers != "channel" and not settings.get("static_groups")
    groups = parts.take(module, "g_idx") if is_reordered or parts.has(module, "g_idx") else None
    scales = matrix(parts.take(module, "scales"))
    codes = _codes(matrix(words), scales, groups, scheme.bits)
    zeros = checked_zeros(parts.take(module, "qzeros"), scales, codes, scheme)
    zeros, scales = _zeros(zeros, (scales.cols, scales.rows), settings), Transposed(scales)
    if settings.get("sym"):
        problem = (
            "does not hold the zeros of `sym: true`; correct `sym` or `checkpoint_format` "
            "(`gptq` or `gptq_v2`) in the config"
        )
        scales = Guarded(scales, zeros, codes.middle, problem)
        scheme = replace(scheme, is_symmetric=True)
    if groups and not is_reordered:
        problem = "is out of order, which runtimes heed only under `desc_act`; set that"
        expected = partial(in_order, codes.cols, scheme.group_size(codes.cols))
        scales = Guarded(scales, groups, expected, problem)
    if is_biasless and parts.has(module, "bias"):
        problem = "is not zero, but the config gives this layer no bias; correct the config"
        scales = Guarded(scales, parts.take(module, "bias"), 0, problem)
    found: dict[Part, Tensor] = {"codes": codes, "scales": scales, "zeros": zeros}
    if groups and is_reordered:
        found["groups"] = groups
    return scheme.decode(f"{module}.weight", found, None)


def _codes(words: Tensor, scales: Tensor, groups: Tensor | None, bits: int) -> Codes:
    if words.dtype.kind != "i" or words.cols != scales.cols:
        raise WrongPartError(words, f"integers in {scales.cols} columns, as GPTQ packs it")
    columns = groups.cols if groups else words.rows * words.dtype.itemsize * 8 // bits
    if (rows := words_for(columns, bits, words.dtype)) != words.rows or not columns:
        raise WrongPartError(words, f"{[rows, words.cols]}, for {columns} inputs of {bits} bits")
    return PackedAcross(Transposed(words), (words.cols, columns), bits)


def _zeros(words: Tensor, shape: tuple[int, int], settings: Config) -> Tensor:
    """Version 1 stores each zero less one, and its two makers differ where that wraps around."""
    bits, meta = settings["bits"], settings.get("meta")
    if _version(settings) == "gptq_v2":
        return PackedDown(Transposed(words), shape, bits)
    if bits != 3 and isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")):
        return PackedDown(Transposed(_IncrementedWords(words, bits)), shape, bits)
    return _IncrementedZeros(Transposed(words), shape, bits)


def _biasless(stored: Checkpoint) -> Callable[[str], bool]:
    """AutoGPTQ stores a bias of zeros for each layer whose class has none."""
    if (facts := facts_of(stored)) is None:
        return lambda module: False
    applying = filter(Settings(facts, stored.config or {}).applies, facts.facts)
    unused = {fact.name for fact in applying if fact.kind == "unused"}

    def has_place(name: str) -> bool:
        if unnumbered(facts.loaded_name(name)) in unused:
            return False
        return facts.knows(name) or bool(facts.joined(facts.loaded_name(name)))

    return lambda module: has_place(f"{module}.weight") and not has_place(f"{module}.bias")


class _IncrementedZeros(PackedDown):
    """AutoGPTQ adds the one within the zero's own bits."""

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        zeros: Array = (super()._read(start, stop, dtype) - self.offset + 1) & (2**self.bits - 1)
        return zeros + np.uint8(self.offset)


class _IncrementedWords(View):
    """GPTQModel subtracts the ones from whole words, so a zero of 0 borrows from its neighbour."""

    def __init__(self, words: Tensor, bits: int) -> None:
        super().__init__(words, words.shape)
        self.ones = sum(1 << place for place in range(0, 8 * words.dtype.itemsize, bits))

    def _read(self, start: int, stop: int, dtype: DType) -> Array:
        words: Array = self.whole.read(start, stop) + self.ones
        return words
