"""Brings rows of weights to a device as float32, on other threads and before they are needed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from weighbridge.checkpoint import Tensor
from weighbridge.torch.arrays import to_torch
from weighbridge_kernels.dtypes import F32
from weighbridge_kernels.gpu import support
from weighbridge_kernels.gpu.transfer import adopt, own_stream, upload

_READERS = 8


class Rows(NamedTuple):
    tensor: Tensor
    start: int
    stop: int

    @property
    def size(self) -> int:
        return F32.itemsize * (self.stop - self.start) * self.tensor.cols


class Prefetcher:
    """A prefetcher serves one thread, and holds at most `budget` bytes that are not yet in use."""

    def __init__(self, device: torch.device, budget: int) -> None:
        self._device, self._budget = device, budget
        # A `Pool` would make the thread that feeds the GPU read too.
        self._readers = ThreadPoolExecutor(_READERS)
        self._decodes_on_device = support.obstacle(device) is None
        self._expected: dict[Rows, None] = {}
        self._started: dict[Rows, Future[torch.Tensor]] = {}
        self.held = 0

    def expect(self, pieces: Sequence[Rows]) -> None:
        """Starts to fetch the pieces in this order, and drops those that are no longer expected."""
        wanted = dict.fromkeys(pieces)
        for piece in [piece for piece in self._started if piece not in wanted]:
            if not (dropped := self._release(piece)).cancel():
                dropped.exception()  # Its memory is free only once it has ended.
        self._expected = {piece: None for piece in wanted if piece not in self._started}
        self._start_expected()

    def fetch(self, pieces: Sequence[Rows]) -> Iterator[torch.Tensor]:
        """Yields the pieces of one weight, which go before all others that have not started."""
        following = 0
        for number, piece in enumerate(pieces):
            while following < len(pieces) and self._start(pieces[following], self._budget):
                following += 1
            if piece in self._started:
                made = self._release(piece).result()
            else:
                self._expected.pop(piece, None)
                made, following = self._read(piece), number + 1
            if following == len(pieces):
                self._start_expected()
            yield adopt(made)

    def _start_expected(self) -> None:
        # Half is left for weights that nobody expected, such as the experts that tokens reach.
        while self._expected and self._start(next(iter(self._expected)), self._budget // 2):
            pass

    def _start(self, piece: Rows, limit: int) -> bool:
        if piece not in self._started:
            if self.held + piece.size > limit:
                return False
            self._expected.pop(piece, None)
            self._started[piece] = self._readers.submit(self._read, piece)
            self.held += piece.size
        return True

    def _release(self, piece: Rows) -> Future[torch.Tensor]:
        self.held -= piece.size
        return self._started.pop(piece)

    def _read(self, piece: Rows) -> torch.Tensor:
        """Sends the rows to a GPU as they are stored, if they can be decoded there."""
        (tensor, start, stop), device = piece, self._device
        with own_stream(device):
            if self._decodes_on_device and (decoder := tensor.decoder(start, stop)):
                from weighbridge_kernels.gpu.host import run_on  # It needs Triton.

                decoded: torch.Tensor = run_on(device, decoder.func, *decoder.args)
                return decoded
            if device.type == "cpu" and not self._decodes_on_device:
                return to_torch(tensor.read(start, stop, F32))
            return upload(tensor.read(start, stop), device).float()
