"""What GPTQ and AWQ have in common."""

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.json_files import read_json_object
from weighbridge.checkpoint.refusals import inconsistent, unsupported
from weighbridge.formats.schemes.integers.codes import (
    Codes,
    words_for,
)
from weighbridge.formats.schemes.integers.scheme import Integers
from weighbridge.formats.schemes.scheme import WrongPartError
from weighbridge.storage.files import File
from weighbridge_kernels.dtypes import DType


def side_config(stored: Checkpoint, file: File | None, method: str) -> Config | None:
    """Returns the config in a file of its own, unless that was left beside plain weights."""
    if file is None or not modules_of(stored):
        return None
    return {"quant_method": method} | read_json_object(file)


def modules_of(stored: Checkpoint) -> list[str]:
    return [name.removesuffix(".qweight") for name in stored.tensors if name.endswith(".qweight")]


def read_scheme(stored: Checkpoint, settings: Config, all_bits: tuple[int, ...]) -> Integers:
    bits, size = settings.get("bits"), settings.get("group_size", -1)
    if type(bits) is not int or type(size) is not int or (size < 1 and size != -1):
        problem = "its config needs whole numbers for `bits` and `group_size` (-1 for whole rows)"
        raise inconsistent(stored, problem)
    if bits not in all_bits:
        raise unsupported(stored, f"holds weights of {bits} bits")
    return Integers(bits, "channel" if size == -1 else size, is_symmetric=False)


def matrix(part: Tensor, dtype: DType | None = None) -> Tensor:
    if len(part.shape) != 2 or 0 in part.shape or (dtype is not None and part.dtype != dtype):
        raise WrongPartError(part, f"a matrix of {dtype}" if dtype is not None else "a matrix")
    return part


def checked_zeros(zeros: Tensor, scales: Tensor, codes: Codes, scheme: Integers) -> Tensor:
    """Returns the zeros, once they and the scales have been found to fit the codes."""
    rows, groups = scheme.table_shape(codes.rows, codes.cols)
    if scales.shape != (groups, rows):
        raise WrongPartError(scales, f"{[groups, rows]}, {scheme.describe(codes)}")
    word = codes.whole.dtype
    words = words_for(rows, scheme.bits, word)
    if zeros.dtype != word or zeros.shape != (groups, words):
        raise WrongPartError(zeros, f"{word} {[groups, words]}, {scheme.describe(codes)}")
    return zeros
