"""Adds each of an adapter's products, B A, to the rows of the tensors that it was trained on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.views import Reshaped, RowRange, matrices_of, stacked, transposed
from weighbridge.contract.errors import CheckpointError
from weighbridge.formats.layouts.peft.views import (
    ByExpert,
    Merged,
    WithColumnLengths,
    WithRowLengths,
)


@dataclass(frozen=True)
class Product:
    a: Tensor
    b: Tensor
    rank: int
    scale: float
    lengths: Tensor | None
    """DoRA has these."""
    misfit: Callable[[str], CheckpointError]
    """Words the error for an adapter that was trained on other shapes."""

    def require_shapes(self, rows: int, cols: int, count: int = 1) -> None:
        """The product has to be [rows, cols], for each of so many experts."""
        found = [(t.shape[0], t.rows * t.cols // t.shape[0]) for t in (self.a, self.b)]
        if found != [(count * self.rank, cols), (rows, count * self.rank)]:
            raise self.misfit(
                f"{self.a.name} is {list(self.a.shape)} and its B {list(self.b.shape)}, where a "
                f"rank of {self.rank} needs {[count * self.rank, cols]} and "
                f"{[rows, count * self.rank]}"
            )

    def require_lengths(self, count: int) -> None:
        if self.lengths and self.lengths.rows * self.lengths.cols != count:
            raise self.misfit(f"{self.lengths.name} is {list(self.lengths.shape)}, not [{count}]")


def _flat(tensor: Tensor) -> Tensor:
    """A convolution is a linear layer on all that its window covers."""
    shape = tensor.shape[0], tensor.rows * tensor.cols // tensor.shape[0]
    return tensor if tensor.shape == shape else Reshaped(tensor.name, shape, tensor)


def _rows(tensor: Tensor, first: int, count: int) -> Tensor:
    return RowRange(tensor.name, (count, tensor.cols), tensor, first)


def into_embedding(table: Tensor, product: Product) -> Tensor:
    product.require_shapes(table.cols, table.rows)
    product.require_lengths(table.cols)
    merged = Merged(table, transposed(product.a), transposed(product.b), product.scale)
    return WithColumnLengths(merged, product.lengths) if product.lengths else merged


def into_layer(pieces: Sequence[Tensor], product: Product, is_transposed: bool) -> Iterator[Tensor]:
    """The pieces' rows make up the layer's. A transposed one is stored as [in, out]."""
    matrices = [transposed(piece) if is_transposed else _flat(piece) for piece in pieces]
    product.require_shapes(rows := sum(each.rows for each in matrices), matrices[0].cols)
    product.require_lengths(rows)
    a, b, first = _flat(product.a), _flat(product.b), 0
    for piece, matrix in zip(pieces, matrices, strict=True):
        merged: Tensor = Merged(matrix, _rows(b, first, matrix.rows), a, product.scale)
        if lengths := product.lengths:
            column = Reshaped(lengths.name, (rows, 1), lengths)
            merged = WithRowLengths(merged, _rows(column, first, matrix.rows))
        first += matrix.rows
        merged = transposed(merged) if is_transposed else merged
        yield merged if merged.shape == piece.shape else Reshaped(piece.name, piece.shape, merged)


class Experts:
    """These are the pieces of a stacked parameter, as each expert's matrices of [out, in]."""

    def __init__(self, pieces: Mapping[Tensor, int | None], is_transposed: bool) -> None:
        self._pieces, self._is_transposed = pieces, is_transposed
        self._matrices: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for piece, expert in pieces.items():
            for number, matrix in enumerate(matrices_of(piece), expert or 0):
                own = transposed(matrix) if is_transposed else matrix
                self._matrices.setdefault(number, []).append((piece, own))
        first = [matrix for _, matrix in next(iter(self._matrices.values()))]
        self.shape = sum(matrix.rows for matrix in first), first[0].cols

    def is_flipped_in(self, product: Product) -> bool | None:
        """Returns whether PEFT took the outputs for the inputs, or None if shapes do not tell."""
        return None if self.shape[0] == self.shape[1] else product.a.cols == self.shape[0]

    def merged(self, product: Product, is_flipped: bool) -> Iterator[Tensor]:
        count, rank = len(self._matrices), product.rank
        rows, cols = self.shape[::-1] if is_flipped else self.shape
        product.require_shapes(rows, cols, count)
        all_b = ByExpert(product.b, count)
        made: dict[Tensor, list[Tensor]] = {piece: [] for piece in self._pieces}
        for place, expert in enumerate(sorted(self._matrices)):
            a, b = _rows(product.a, place * rank, rank), _rows(all_b, place * rows, rows)
            left, right = (transposed(a), transposed(b)) if is_flipped else (b, a)
            first = 0
            for piece, matrix in self._matrices[expert]:
                own = Merged(matrix, _rows(left, first, matrix.rows), right, product.scale)
                made[piece].append(transposed(own) if self._is_transposed else own)
                first += matrix.rows
        for piece, matrices in made.items():
            yield (
                matrices[0] if len(piece.shape) == 2 else stacked(piece.name, piece.shape, matrices)
            )
