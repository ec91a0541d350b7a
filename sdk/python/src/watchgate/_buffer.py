"""Unread events, between the task that receives them and their reader."""

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Generic, TypeVar

from ._bridge import wait_interruptibly
from ._events import Observer, TrackEvent

# With this many unread events, a watch stops receiving, so that the gateway holds the rest.
CAPACITY = 64
_MAX_UNMERGED = 1024

T = TypeVar("T")


class EventBuffer(Generic[T]):
    """Only `pop` and `take` may be called from outside the event loop's thread."""

    def __init__(self) -> None:
        self._events: deque[T] = deque()
        self._lock = threading.Condition()
        self._arrived = asyncio.Event()
        self._wanted = asyncio.Event()
        # The loop of a receiver that waits for room.
        self._paused_on: asyncio.AbstractEventLoop | None = None
        self._ended = False
        self._error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._events)

    def put(self, events: Iterable[T]) -> None:
        with self._lock:
            self._store(events)
            self._lock.notify_all()
        self._arrived.set()

    def pop(self) -> T | None:
        with self._lock:
            return self._events.popleft() if self._events else None

    def take(self, timeout: float | None) -> T | None:
        """Blocks for an event, or None at the end. It wakes the event loop only when empty."""
        with self._lock:
            if not self._ready_for_thread():
                wait_interruptibly(partial(self._lock.wait_for, self._ready_for_thread), timeout)
            if (event := self.pop()) is None and self._error:
                raise self._error
            return event

    def keep(self, wanted: Callable[[T], bool]) -> None:
        with self._lock:
            self._events = deque(filter(wanted, self._events))

    def end(self, error: BaseException | None) -> None:
        """An error comes after the unread events. Without one, they are dropped."""
        with self._lock:
            while error is None and self.pop() is not None:
                pass
            self._ended, self._error = True, error
            self._lock.notify_all()
        self._arrived.set()

    async def wait(self) -> bool:
        """Waits for an event, and is false at the end. Cancelling it loses nothing."""
        while not len(self):
            if self._error:
                raise self._error
            if self._ended:
                return False
            self._arrived.clear()
            self._wanted.set()
            await self._arrived.wait()
        return True

    async def wait_for_room(self, urgent: Callable[[], bool] = lambda: False) -> None:
        while True:
            with self._lock:
                if len(self) < CAPACITY or urgent():
                    return
                self._wanted.clear()
                self._paused_on = asyncio.get_running_loop()
            await self._wanted.wait()

    def recheck_room(self) -> None:
        self._wanted.set()

    def _store(self, events: Iterable[T]) -> None:
        self._events.extend(events)

    def _ready_for_thread(self) -> bool:
        if len(self) or self._ended:
            return True
        if loop := self._paused_on:
            loop.call_soon_threadsafe(self._wanted.set)
            self._paused_on = None
        return False


class MergingBuffer(EventBuffer[TrackEvent]):
    """A long queue keeps only the newest event per observer and reference.

    A tracker cannot apply backpressure: the reader of its events may be waiting for an Ack on the
    same stream. Merging bounds the events by the number of references.
    """

    def __init__(self) -> None:
        super().__init__()
        self._merged: OrderedDict[Observer | None, dict[Hashable, TrackEvent]] = OrderedDict()

    def __len__(self) -> int:
        with self._lock:
            return len(self._events) + len(self._merged)

    def pop(self) -> TrackEvent | None:
        with self._lock:
            if self._merged and not self._events:
                self._events.extend(self._merged.popitem(last=False)[1].values())
            return super().pop()

    def forget(self, observer: Observer) -> None:
        with self._lock:
            self._merged.pop(observer, None)
            self.keep(lambda event: event.observer != observer)

    async def wait_for_room(self, urgent: Callable[[], bool] = lambda: False) -> None:
        """There is always room."""

    def _store(self, events: Iterable[TrackEvent]) -> None:
        for event in events:
            if self._merged or len(self._events) >= _MAX_UNMERGED:
                newest = self._merged.setdefault(event.observer, {})
                newest.pop((event.type, event.references[:1]), None)
                newest[event.type, event.references[:1]] = event
            else:
                self._events.append(event)
