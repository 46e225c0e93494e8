"""Makes plans, reports and comparisons in subprocesses, to spare the API its GIL and its memory.

Up to four run at once. One that turns out to be heavy is stopped, and then waits to run again
as the only heavy one, in three of the four places.
"""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import psutil
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import FieldFault, TransientError, WeighbridgeError
from weighbridge.contract.job import Job
from weighbridge.stages.protocol import JobContext
from weighbridge_kernels import cgroups
from weighbridge_service.api.interruptions import unless_hung_up
from weighbridge_workers.scratch import scratch_folder
from weighbridge_workers.unit_messages import Failed, Finished, Order, Reply
from weighbridge_workers.unit_process import ProcessDiedError, UnitProcess

MEDIA_TYPES = {".json": "application/json", ".md": "text/markdown", ".html": "text/html"}
LIGHT_BYTES = 72 << 20
"""A process that needs more private memory than this is heavy. Its libraries take about half."""

_FUNCTION = "weighbridge_service.offloaded:write_document"
_PLACES = 4
_RESERVED_BYTES = 192 << 20
"""The API and one light process keep this much of the container's memory."""

_POLL_SECONDS = 0.01
_IDLE_SECONDS = 30
_PIECE_BYTES = 1 << 17


class Wanted(NamedTuple):
    kind: Literal["plan", "report", "comparison"]
    context: JobContext
    ended: Sequence[tuple[Job, JobContext]] = ()
    """A report or a comparison is of these jobs."""
    suffix: str = ".json"


async def respond_from_subprocess(call: Request, wanted: Wanted) -> Response:
    subprocesses: Subprocesses = call.app.state.subprocesses
    return await unless_hung_up(call, subprocesses.respond_with(wanted))


class _OverLimitError(Exception):
    pass


class Subprocesses:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_PLACES)
        self._heavy_lock = asyncio.Lock()
        self._idle: tuple[UnitProcess, asyncio.TimerHandle] | None = None

    async def respond_with(self, wanted: Wanted) -> Response:
        with suppress(_OverLimitError):
            async with self._places:
                return await self._run(wanted, LIGHT_BYTES)
        async with self._heavy_lock, self._places, self._places, self._places:
            limit = min(cgroups.memory_limit(), psutil.virtual_memory().total) - _RESERVED_BYTES
            try:
                return await self._run(wanted, limit)
            except _OverLimitError:
                raise WeighbridgeError(
                    ErrorCode.OUT_OF_MEMORY,
                    f"the {wanted.kind} needs more than the {max(limit, 0) / 2**20:.0f} MiB that "
                    "the API can spare; give the API more memory, or use the command line",
                ) from None

    async def _run(self, wanted: Wanted, limit: float) -> Response:
        process, is_reusable = self._take_process(), False
        with scratch_folder() as scratch:
            try:
                process.send(_order_of(wanted, scratch))
                reply = await _reply_of(process, limit)
                has_crashed = isinstance(reply, Failed) and reply.retry == "now"
                is_reusable = limit == LIGHT_BYTES and not has_crashed
            except ProcessDiedError as error:
                raise TransientError(
                    ErrorCode.UNIT_CRASHED, f"the {wanted.kind} failed: {error}"
                ) from None
            finally:
                self._keep_or_stop(process, is_reusable)
            if isinstance(reply, Failed):
                raise _error_in(reply)
            if refusal := reply.result.get("refusal"):
                raise _refusal_of(**refusal)
            file = Path(reply.result["path"]).open("rb")  # noqa: SIM115 - `_pieces` closes it
        headers = {"Content-Length": str(os.fstat(file.fileno()).st_size)}
        media_type = MEDIA_TYPES[wanted.suffix]
        return StreamingResponse(_pieces(file), headers=headers, media_type=media_type)

    def _take_process(self) -> UnitProcess:
        if self._idle is None:
            return UnitProcess(_FUNCTION)
        (process, timer), self._idle = self._idle, None
        timer.cancel()
        return process

    def _keep_or_stop(self, process: UnitProcess, is_reusable: bool) -> None:
        """Keeps one process for a while, as it takes longer to start than a small plan does."""
        if is_reusable and self._idle is None:
            loop = asyncio.get_running_loop()
            self._idle = process, loop.call_later(_IDLE_SECONDS, self._stop_idle)
        else:
            process.stop()

    def _stop_idle(self) -> None:
        self._take_process().stop()


def _order_of(wanted: Wanted, scratch: str) -> Order:
    ended = [
        {"job": job.model_dump(mode="json"), "workspace": context.workspace}
        for job, context in wanted.ended
    ]
    context = wanted.context.model_dump(mode="json")
    return Order(context, wanted.kind + wanted.suffix, 0, {"ended": ended}, scratch)


def _refusal_of(code: str, message: str, faults: list[list[str]]) -> WeighbridgeError:
    error = WeighbridgeError.relayed(code, message)
    error.faults = [FieldFault(*fault) for fault in faults]
    return error


async def _reply_of(process: UnitProcess, limit: float) -> Reply:
    watched = psutil.Process(process.pid)
    while not isinstance(reply := process.receive(0), Finished | Failed):
        with suppress(psutil.Error):
            memory = watched.memory_info()
            if memory.rss - getattr(memory, "shared", 0) > limit:
                raise _OverLimitError
        await asyncio.sleep(_POLL_SECONDS)
    return reply


def _error_in(reply: Failed) -> Exception:
    if reply.traceback:
        return RuntimeError(reply.traceback)
    if reply.retry == "later":
        return TransientError.relayed(reply.code, reply.message, reply.retry_after)
    return WeighbridgeError.relayed(reply.code, reply.message)


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while piece := file.read(_PIECE_BYTES):
            yield piece
