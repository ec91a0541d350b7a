"""A bidirectional stream of acknowledged requests that outlives its connections.

A party holds what the gateway has acknowledged, and changes only on an Ack. A new connection
first restores that, then repeats the requests that were still unanswered.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, Protocol, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from ._errors import Error
from ._inbox import Inbox
from ._retry import Retry
from ._transport import Transport, keep_connected, receive
from .v1.ack_pb2 import Ack

# The gateway ends a stream whose request is over 4 MiB.
_MAX_REQUEST_BYTES = 3 << 20
# Callers wait once this many requests are unanswered.
_MOST_IN_FLIGHT = 1024
# How far to read ahead of the events' reader, for the sake of an Ack that it may be waiting for.
_MOST_UNREAD = 1 << 16

Request = TypeVar("Request", bound=Message)
Rejections: TypeAlias = dict[int, Error]
"""The items of a request that the gateway refused, by their position in it."""


class Party(Protocol[Request]):
    """The client's side of Track or ReplaceWatches. It does no I/O."""

    method: str

    @property
    def inbox(self) -> Inbox[Any]: ...

    def restore(self) -> list[Request]:
        """The requests that give a new stream what the last one had."""

    def receive(self, response: Any, acknowledge: Callable[[Ack], None]) -> None: ...

    def apply(self, request: Request, rejections: Rejections, restoring: bool) -> None:
        """No caller hears of the rejections when restoring, so they have to become events."""

    def disconnect(self, error: Error) -> None: ...

    def clear(self) -> None: ...


@dataclass
class _Command(Generic[Request]):
    request: Request
    # None for a request that restores.
    answer: asyncio.Future[Rejections] | None = None


class Conversation(Generic[Request]):
    def __init__(self, transport: Transport, party: Party[Request]) -> None:
        self._transport, self._party = transport, party
        self._sent: deque[_Command[Request]] = deque()
        self._unsent: deque[_Command[Request]] = deque()
        self._queued = asyncio.Event()
        self._slots = asyncio.Semaphore(_MOST_IN_FLIGHT)
        self._ended: BaseException | None = None
        self.task = transport.spawn(lambda: keep_connected(self._converse, party.disconnect))
        self.task.add_done_callback(self._end)

    async def request(self, request: Request) -> Rejections:
        """Waits for the Ack, across reconnects. Once queued, it applies even if cancelled."""
        if request.ByteSize() > _MAX_REQUEST_BYTES:
            raise Error("LIMIT_EXCEEDED", "the request is over 3 MiB; make it in parts")
        await self._slots.acquire()
        if self._ended:
            self._slots.release()
            raise self._ended
        answer: asyncio.Future[Rejections] = asyncio.Future()
        self._unsent.append(_Command(request, answer))
        self._queued.set()
        self._party.inbox.recheck_room()
        return await answer

    async def _converse(self, retry: Retry) -> NoReturn:
        await self._party.inbox.wait_for_room(self._must_read_on)
        async with self._transport.call(self._party.method) as call:
            unanswered = [command for command in self._sent + self._unsent if command.answer]
            self._sent.clear()
            self._unsent = deque([*map(_Command, self._party.restore()), *unanswered])
            sender = asyncio.create_task(self._send(call))
            try:
                while True:
                    self._party.receive(await receive(call), self._acknowledge)
                    retry.worked()
                    await self._party.inbox.wait_for_room(self._must_read_on)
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
        self._party.apply(command.request, rejections, restoring=not command.answer)
        if command.answer:
            self._slots.release()
            if not command.answer.done():
                command.answer.set_result(rejections)

    def _must_read_on(self) -> bool:
        if len(self._party.inbox) >= _MOST_UNREAD:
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
        self._party.clear()
        self._fail_callers(self._ended)
        # Each caller that waits for a slot passes this one on.
        self._slots.release()
