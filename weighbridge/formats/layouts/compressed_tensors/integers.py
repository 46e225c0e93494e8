"""Integers in compressed-tensors: `pack-quantized` words, and `int-quantized` bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from weighbridge.checkpoint import Config, Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.families.roles import module_of
from weighbridge.formats.layouts.compressed_tensors.compressor import Compressor, Declaration
from weighbridge.formats.layouts.parts import Names, Parts, store_parts
from weighbridge.formats.schemes.integers.codes import (
    WORD,
    Codes,
    PackedAcross,
    PackedDown,
    SignedBytes,
    as_words,
    pack_down,
    words_for,
)
from weighbridge.formats.schemes.integers.scheme import BITS, Integers
from weighbridge.formats.schemes.integers.tensor import Guarded
from weighbridge.formats.schemes.scheme import Part, WrongPartError
from weighbridge.storage.storable import storable
from weighbridge.writing.banded import EncodedPart
from weighbridge.writing.stored import StoredTensor
from weighbridge_kernels.dtypes import I8, Array

# compressed-tensors spreads a range over all 255 steps, and clips the largest value.
_INPUT_LIMIT = 127.5
_SHAPE: np.dtype[np.int64] = np.dtype(np.int64)


class IntegerCompressor(Compressor[Integers]):
    scheme_type, codes = Integers, ((WORD, "weight_packed"), (I8, "weight"))
    names: ClassVar[Names] = {
        "codes": "weight_packed",
        "scales": "weight_scale",
        "zeros": "weight_zero_point",
        "groups": "weight_g_idx",
        "input_scale": "input_scale",
    }

    def read_scheme(self, weights: Config, declared: Config) -> Integers | None:
        bits, is_symmetric = weights.get("num_bits", 8), bool(weights.get("symmetric", True))
        if weights.get("type", "int") != "int" or type(bits) is not int or bits not in BITS:
            return None
        match weights.get("strategy"), weights.get("group_size"):
            case "group" | None, int(size) if size > 0:
                is_reordered = weights.get("actorder") in (True, "group", "dynamic")
                return Integers(bits, size, is_symmetric, is_reordered)
            case ("channel", _) | (None, -1):
                return Integers(bits, "channel", is_symmetric)
            case ("tensor", _) | (None, None):
                return Integers(bits, "tensor", is_symmetric)
        return None

    def read_inputs(
        self, inputs: Config, declared: Config, parts: Parts, module: str
    ) -> InputQuantization | None:
        if (inputs.get("type", "int"), inputs.get("num_bits", 8)) != ("int", 8):
            return None
        is_symmetric = bool(inputs.get("symmetric", True))
        rounding = InputQuantization("token", _INPUT_LIMIT, codes="int8", is_symmetric=is_symmetric)
        match inputs:
            case {"dynamic": True, "strategy": "token" | "tensor" as granularity}:
                return replace(rounding, granularity=granularity)
            case {"strategy": "tensor"}:
                scale = parts.take_number(module, self.names["input_scale"])
                zero = None if is_symmetric else _InputZero(parts.take(module, "input_zero_point"))
                return replace(rounding, granularity="tensor", static_scale=scale, static_zero=zero)
        return None

    def read(
        self, parts: Parts, codes: Tensor, scheme: Integers, inputs: InputQuantization | None
    ) -> Tensor:
        module = codes.name.rpartition(".")[0]
        scales = parts.take(module, self.names["scales"])
        matrix: Codes
        if codes.dtype == I8:
            matrix = SignedBytes(codes, (codes.rows, codes.cols), scheme.bits)
        else:
            stated = parts.take(module, "weight_shape")
            shape = _shape(parts, codes, stated, scheme)
            matrix = PackedAcross(codes, shape, scheme.bits)
            scales = Guarded(scales, stated, shape, f"should hold {list(shape)}; correct it")
        found: dict[Part, Tensor] = {"codes": matrix, "scales": scheme.as_table(scales, matrix)}
        if scheme.is_reordered or parts.has(module, self.names["groups"]):
            found["groups"] = parts.take(module, self.names["groups"])
        if not scheme.is_symmetric:
            found["zeros"] = _zeros(parts.take(module, self.names["zeros"]), matrix, scheme)
        elif parts.has(module, self.names["zeros"]):
            zeros = _zeros(parts.take(module, self.names["zeros"]), matrix, scheme)
            problem = "is not zero, but the config says symmetric; set `symmetric` to false"
            found["scales"] = Guarded(found["scales"], zeros, matrix.middle, problem)
        return scheme.decode(f"{module}.weight", found, inputs)

    def store(
        self, weight: Tensor, group: Sequence[Tensor], scheme: Integers
    ) -> list[StoredTensor]:
        parts = scheme.encode(weight, group)
        if scheme.has_dynamic_inputs:
            return store_parts(weight, parts, {**self.names, "codes": "weight"})
        rows, bits = weight.rows, scheme.bits
        parts["codes"] = _in_words(parts["codes"], (rows, words_for(weight.cols, bits)), as_words)
        if zeros := parts.get("zeros"):
            shape = words_for(rows, bits), zeros.shape[1]
            parts["zeros"] = _in_words(zeros, shape, partial(pack_down, bits=bits))
        stated = EncodedPart(_SHAPE, (2,), lambda stream: [partial(np.array, weight.shape, _SHAPE)])
        module = module_of(weight.name)
        return [*store_parts(weight, parts, self.names), stated.named(f"{module}.weight_shape")]

    def declare(self, scheme: Integers) -> Declaration:
        """No `actorder` is written, as any value of it shuts out some runtimes' kernels."""
        weights = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.is_symmetric}
        if isinstance(scheme.covers, int):
            grouping = {"strategy": "group", "group_size": scheme.covers}
            return Declaration("pack-quantized", weights | grouping)
        if not scheme.has_dynamic_inputs:
            return Declaration("pack-quantized", weights | {"strategy": scheme.covers})
        inputs = weights | {"strategy": "token", "dynamic": True}
        return Declaration("int-quantized", weights | {"strategy": scheme.covers}, inputs)


def _shape(parts: Parts, codes: Tensor, stated: Tensor, scheme: Integers) -> tuple[int, int]:
    """Returns the weight's shape, which its words leave open by a few columns of padding."""
    if stated.dtype.kind != "i" or stated.shape != (2,):
        raise WrongPartError(stated, "two integers")
    columns = int(parts.read_once_per_kind(stated, codes)[0, 1])
    if columns < 1 or words_for(columns, scheme.bits) != codes.cols:
        expected = [codes.rows, words_for(columns, scheme.bits)]
        raise WrongPartError(codes, f"{expected}, for {columns} columns of {scheme.bits} bits")
    return codes.rows, columns


def _zeros(stored: Tensor, codes: Tensor, scheme: Integers) -> Tensor:
    shape = scheme.table_shape(codes.rows, codes.cols)
    if stored.dtype == I8:  # Early releases did not pack them.
        return SignedBytes(scheme.as_table(stored, codes), shape, scheme.bits)
    expected = words_for(shape[0], scheme.bits), shape[1]
    if stored.dtype != WORD or stored.shape != expected:
        raise WrongPartError(stored, f"{WORD} {list(expected)}, {scheme.describe(codes)}")
    return PackedDown(stored, shape, scheme.bits)


def _in_words(
    part: EncodedPart, shape: tuple[int, int], pack: Callable[[Array], Array]
) -> EncodedPart:
    def packed(piece: Callable[[], Array]) -> Callable[[], Array]:
        return lambda: pack(piece())

    return EncodedPart(WORD, shape, lambda stream: map(packed, part.pieces(stream)))


@storable
@dataclass(eq=False)
class _InputZero:
    """This reads a calibrated zero point once, as every forward pass asks for it."""

    part: Tensor

    def __post_init__(self) -> None:
        if self.part.rows * self.part.cols != 1:
            raise WrongPartError(self.part, "one number")

    @cached_property
    def value(self) -> float:
        return float(self.part.read()[0, 0])

    def __call__(self) -> float:
        return self.value
