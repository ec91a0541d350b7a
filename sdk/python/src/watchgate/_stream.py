"""The handle on a running watch, tracker or registrar."""

import asyncio
import weakref
from contextlib import suppress
from typing import Generic, Self, TypeVar

from . import _fork
from ._buffer import EventBuffer

T = TypeVar("T")


class AsyncStream(Generic[T]):
    """An async iterator of events that reconnects by itself.

    It raises `Error` on a permanent failure, and ends when it or its client is closed.
    Cancelling a wait for an event, as `asyncio.timeout` does, loses nothing.
    """

    def __init__(self, inbox: EventBuffer[T], task: asyncio.Task[None]) -> None:
        self._buffer, self._task = inbox, task
        task.add_done_callback(lambda _: inbox.end(None if task.cancelled() else task.exception()))
        # Cancels the call when the stream is garbage collected, as after `break` in a `for` loop.
        finalizer = weakref.finalize(self, _cancel, task)
        # A failed task's traceback leads back to the stream, which the finalizer would then keep.
        task.add_done_callback(lambda _: finalizer.detach())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        _fork.check()
        while (event := self._buffer.pop()) is None:
            if not await self._buffer.wait():
                raise StopAsyncIteration
        return event

    async def close(self) -> None:
        """Ends the stream and drops its unread events. Safe at any time, and more than once."""
        if _fork.inherited:
            return
        self._task.cancel()
        await asyncio.wait([self._task])
        self._buffer.end(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _cancel(task: asyncio.Task[None]) -> None:
    with suppress(RuntimeError):  # The loop is closed, and the task with it.
        task.get_loop().call_soon_threadsafe(task.cancel)
