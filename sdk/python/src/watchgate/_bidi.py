"""A bidirectional stream that reconnects, for Track and ReplaceWatches.

The gateway answers each request with an Ack, and a handler holds the acknowledged state. After a
reconnect the stream sends that state again, then the requests that had no Ack.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, Protocol, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from . import _fork
from ._buffer import EventBuffer
from ._errors import Error
from ._retry import Retry
from ._transport import Transport, keep_connected, receive
from .v1.ack_pb2 import Ack

# The gateway ends a stream whose request is over 4 MiB.
_MAX_REQUEST_BYTES = 3 << 20
# Callers wait once this many requests are unanswered.
_MAX_IN_FLIGHT = 1024
# While a caller waits for an Ack, the stream is read even if events go unread, as that caller may
# be their reader. At this many unread events, waiting callers get an error instead.
_MAX_UNREAD = 1 << 16

Request = TypeVar("Request", bound=Message)
Rejections: TypeAlias = dict[int, Error]
"""The items of a request that the gateway rejected, by their position in it."""


class Handler(Protocol[Request]):
    """The client-side state of a Track or ReplaceWatches stream. It does no I/O."""

    method: str

    @property
    def buffer(self) -> EventBuffer[Any]: ...

    def restore(self) -> list[Request]:
        """The requests that register the acknowledged state again after a reconnect."""

    def receive(self, response: Any, acknowledge: Callable[[Ack], None]) -> None: ...

    def apply(self, request: Request, rejections: Rejections, restoring: bool) -> None:
        """Records an Ack. A request from `restore` has no caller: its rejections become events."""

    def drop_held(self) -> bool:
        """Leaves the fingerprints out of the next `restore`. Returns whether the last had any."""

    def disconnect(self, error: Error) -> None: ...

    def clear(self) -> None: ...


@dataclass
class _Command(Generic[Request]):
    request: Request
    # None for a request from `Handler.restore`, which has no caller.
    answer: asyncio.Future[Rejections] | None = None


class BidiStream(Generic[Request]):
    def __init__(
        self, transport: Transport, handler: Handler[Request], retry_refusals: bool = False
    ) -> None:
        self._transport, self._handler = transport, handler
        self._sent: deque[_Command[Request]] = deque()
        self._unsent: deque[_Command[Request]] = deque()
        self._queued = asyncio.Event()
        self._slots = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._ended: BaseException | None = None
        self.task = transport.spawn(
            lambda: keep_connected(self._run_connection, handler.disconnect, retry_refusals)
        )
        self.task.add_done_callback(self._end)

    async def request(self, request: Request) -> Rejections:
        """Waits for the Ack, across reconnects. Once queued, it applies even if cancelled."""
        _fork.check()
        if request.ByteSize() > _MAX_REQUEST_BYTES:
            raise Error("LIMIT_EXCEEDED", "the request is over 3 MiB; make it in parts")
        await self._slots.acquire()
        if self._ended:
            self._slots.release()
            raise self._ended
        answer: asyncio.Future[Rejections] = asyncio.Future()
        self._unsent.append(_Command(request, answer))
        self._queued.set()
        self._handler.buffer.recheck_room()
        return await answer

    def has_unanswered(self) -> bool:
        return any(command.answer for command in self._sent + self._unsent)

    async def _run_connection(self, retry: Retry) -> NoReturn:
        await self._handler.buffer.wait_for_room(self._awaits_ack)
        drop_held = self._handler.drop_held
        async with self._transport.call(self._handler.method, drop_held=drop_held) as call:
            unanswered = [command for command in self._sent + self._unsent if command.answer]
            self._sent.clear()
            self._unsent = deque([*map(_Command, self._handler.restore()), *unanswered])
            sender = asyncio.create_task(self._send(call))
            try:
                while True:
                    self._handler.receive(await receive(call), self._acknowledge)
                    retry.worked()
                    await self._handler.buffer.wait_for_room(self._awaits_ack)
            finally:
                sender.cancel()

    async def _send(self, call: grpc.aio.StreamStreamCall[Request, Any]) -> None:
        # The reading side reports why a call ended.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                while self._unsent:
                    self._sent.append(self._unsent.popleft())
                    await call.write(self._sent[-1].request)
                self._queued.clear()
                await self._queued.wait()

    def _acknowledge(self, ack: Ack) -> None:
        command = self._sent.popleft()
        rejections = {item.index: Error(item.reason, item.message) for item in ack.rejections}
        self._handler.apply(command.request, rejections, restoring=not command.answer)
        if command.answer:
            self._slots.release()
            if not command.answer.done():
                command.answer.set_result(rejections)

    def _awaits_ack(self) -> bool:
        if len(self._handler.buffer) >= _MAX_UNREAD:
            message = "the request will apply, but only after its stream's unread events are read"
            self._fail_callers(Error("LIMIT_EXCEEDED", message))
        commands = self._sent + self._unsent
        return any(command.answer and not command.answer.done() for command in commands)

    def _fail_callers(self, error: BaseException) -> None:
        for command in self._sent + self._unsent:
            if command.answer and not command.answer.done():
                command.answer.set_exception(error)

    def _end(self, task: asyncio.Task[None]) -> None:
        cause = None if task.cancelled() else task.exception()
        self._ended = cause or Error("CLOSED", "the stream is closed")
        self._handler.clear()
        self._fail_callers(self._ended)
        # Wakes one caller that waits for a slot, which releases it again and so wakes the next.
        self._slots.release()
