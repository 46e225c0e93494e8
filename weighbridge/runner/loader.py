"""Reads a model's weights when they are needed, and multiplies by them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.encoding import InputQuantization
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.checkpoint.views import RowRange
from weighbridge.runner.faults import CannotRun
from weighbridge.runner.fetching import Prefetcher, Rows
from weighbridge.runner.observations import Observations
from weighbridge.runner.products import load_packed, multiply, pack
from weighbridge.storage.parallel import Pool
from weighbridge.torch.arrays import is_native, load_tensor, to_torch
from weighbridge.torch.qdq import round_inputs_natively
from weighbridge_kernels.dtypes import F32
from weighbridge_kernels.products import STRIP_ROWS, Packed

CHUNK_ELEMENTS = 1 << 22

Form = TypeVar("Form", Packed, torch.Tensor)
Linear = Callable[[torch.Tensor, Tensor], torch.Tensor]


def _pieces(tensor: Tensor) -> list[Rows]:
    step = max(1, CHUNK_ELEMENTS // tensor.cols)
    step = step // STRIP_ROWS * STRIP_ROWS or step
    return [Rows(tensor, top, min(top + step, tensor.rows)) for top in range(0, tensor.rows, step)]


def _as_tensor(piece: Rows) -> Tensor:
    whole, start, stop = piece
    return RowRange(whole.name, (stop - start, whole.cols), whole, start)


@dataclass
class Loader:
    pool: Pool
    device: torch.device
    resident: bool
    """A resident loader keeps each weight once it has been read."""

    prefetcher: Prefetcher | None = None
    """Without a prefetcher, all threads read rows when they are needed."""

    notes_peaks: bool = False
    """The largest input of each linear layer is observed."""

    may_be_rough: bool = False
    """Products may round their operands to bfloat16, as runtimes do. A verdict's never do."""

    observations: Observations = field(default_factory=Observations)
    kept: dict[tuple[Tensor, type], Any] = field(default_factory=dict)
    """A weight is kept as a torch tensor, packed for the CPU's products, or as both."""

    bytes_left_whole: float = math.inf
    """So much more may be read for operations that take a whole weight."""

    _interceptor: Linear | None = None
    _room: int = 0
    _static_scales: dict[InputQuantization, float] = field(default_factory=dict)

    @contextmanager
    def keeping(self, budget: int) -> Iterator[None]:
        """Has a streaming loader keep the weights that it reads, up to so many bytes."""
        self._room = budget
        try:
            yield
        finally:
            self._room = 0
            if not self.resident:
                self.kept.clear()

    def _keep(
        self, tensor: Tensor, form: type[Form], load: Callable[[Tensor], Form]
    ) -> Form | None:
        """Returns the whole weight, unless there is no room to keep it."""
        if (values := self.kept.get((tensor, form))) is None:
            size = F32.itemsize * math.prod(tensor.shape)
            if not self.resident and size > self._room:
                return None
            self._room -= size
            values = self.kept[tensor, form] = load(tensor)
        return cast(Form, values)

    def whole(self, tensor: Tensor) -> torch.Tensor:
        self.bytes_left_whole -= F32.itemsize * math.prod(tensor.shape)
        if self.bytes_left_whole < 0:
            raise CannotRun(
                "its class rewrites its weights as it loads them, so they cannot be streamed, and "
                "they do not fit in memory"
            )
        kept = self._keep(tensor, torch.Tensor, self._load_floats)
        return self._load_floats(tensor) if kept is None else kept

    def _load_floats(self, tensor: Tensor) -> torch.Tensor:
        if self.prefetcher and tensor.is_float and tensor.stored_bytes:
            parts = list(self.prefetcher.fetch(_pieces(tensor)))
            return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(tensor.shape)
        return load_tensor(tensor, F32, self.pool).to(self.device)

    def _load_packed(self, tensor: Tensor) -> Packed:
        return (
            pack(self._load_floats(tensor)) if self.prefetcher else load_packed(tensor, self.pool)
        )

    def expect(self, weights: Iterable[Tensor]) -> None:
        """Starts to fetch these weights."""
        if self.prefetcher:
            unread = (
                w for w in weights if all((w, f) not in self.kept for f in (Packed, torch.Tensor))
            )
            self.prefetcher.expect([piece for weight in unread for piece in _pieces(weight)])

    def _fetch(self, pieces: Sequence[Rows]) -> Iterator[torch.Tensor]:
        if self.prefetcher:
            return self.prefetcher.fetch(pieces)
        return map(self._load_floats, map(_as_tensor, pieces))

    def _fetch_packed(self, pieces: Sequence[Rows]) -> Iterator[Packed]:
        if self.prefetcher:
            return map(pack, self.prefetcher.fetch(pieces))
        return map(self._load_packed, map(_as_tensor, pieces))

    @contextmanager
    def intercepting(self, linear: Linear) -> Iterator[None]:
        """Has `linear` answer for every linear layer. It may call `multiply`."""
        earlier, self._interceptor = self._interceptor, linear
        try:
            yield
        finally:
            self._interceptor = earlier

    def linear(self, inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
        return (self._interceptor or self.multiply)(inputs, weight)

    def multiply(self, inputs: torch.Tensor, weight: Tensor) -> torch.Tensor:
        if self.notes_peaks:
            self.observations.note_peak(weight.name, inputs)
        if scheme := weight.encoding.inputs:
            if scheme.static_scale and scheme not in self._static_scales:
                self._static_scales[scheme] = scheme.static_scale()
            static_scale = self._static_scales[scheme] if scheme.static_scale else None
            inputs = round_inputs_natively(inputs, scheme, static_scale)
        # Where the sizes do not fit, torch's own error says so.
        packs = is_native(inputs) and inputs.shape[-1:] == (weight.cols,) and weight.is_float
        kept = (
            self._keep(weight, Packed, self._load_packed)
            if packs
            else self._keep(weight, torch.Tensor, self._load_floats)
        )
        if kept is not None:
            return multiply(inputs, kept, self.may_be_rough)
        pieces = _pieces(weight)
        fetch = self._fetch_packed if packs else self._fetch
        fetched = cast(Iterator[Packed | torch.Tensor], fetch(pieces))
        if len(pieces) == 1:
            return multiply(inputs, next(fetched), self.may_be_rough)
        outputs = inputs.new_empty((*inputs.shape[:-1], weight.rows))
        for piece, rows in zip(pieces, fetched, strict=True):
            outputs[..., piece.start : piece.stop] = multiply(inputs, rows, self.may_be_rough)
        return outputs

    def look_up(self, ids: torch.Tensor, table: Tensor) -> torch.Tensor:
        # On a GPU, torch's own check of this would leave the device unusable.
        if not 0 <= int(ids.min()) <= int(ids.max()) < table.rows:
            raise CannotRun(f"{table.name} has no row {int(ids.max())}")
        # A local row costs next to nothing.
        if isinstance(table, PlainTensor) and not table.remote:
            used, places = ids.unique(return_inverse=True)
            rows = [to_torch(table.read(row, row + 1, F32)) for row in used.tolist()]
            return torch.cat(rows).to(ids.device)[places]
        if (kept := self._keep(table, torch.Tensor, self._load_floats)) is not None:
            return kept[ids]
        pieces = _pieces(table)
        step = pieces[0].stop
        outputs = torch.empty((*ids.shape, table.cols), device=ids.device)
        chunks = ids // step
        numbers = chunks.unique().tolist()
        for chunk, part in zip(numbers, self._fetch([pieces[n] for n in numbers]), strict=True):
            inside = chunks == chunk
            outputs[inside] = part[ids[inside] % step]
        return outputs
