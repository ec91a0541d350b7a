"""A controller's work queue."""

import asyncio
from collections.abc import Hashable
from typing import Generic, TypeVar

from ._retry import backoff

_MAX_BACKOFF = 300.0

Key = TypeVar("Key", bound=Hashable)


class WorkQueue(Generic[Key]):
    """Holds a key at most once, which bounds it, and gives it to one worker at a time."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._due: set[Key] = set()
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def add(self, key: Key) -> None:
        if key not in self._due and key not in self._running:
            self._ready.put_nowait(key)
        self._due.add(key)

    def add_after(self, key: Key, seconds: float) -> None:
        """The sooner of two delays counts, and any run of the key ends the wait."""
        loop = asyncio.get_running_loop()
        timer = self._timers.get(key)
        if not timer or loop.time() + seconds < timer.when():
            self._cancel_timer(key)
            self._timers[key] = loop.call_later(seconds, self.add, key)

    def is_due(self, key: Key) -> bool:
        return key in self._due

    async def take(self) -> Key:
        key = await self._ready.get()
        self._due.remove(key)
        self._running.add(key)
        self._cancel_timer(key)
        return key

    def succeeded(self, key: Key) -> None:
        self._failures.pop(key, None)
        self._release(key)

    def failed(self, key: Key) -> float:
        """Returns the seconds until the next attempt."""
        failures = self._failures.get(key, 0)
        self._failures[key] = failures + 1
        delay = backoff(failures, _MAX_BACKOFF)
        self.add_after(key, delay)
        self._release(key)
        return delay

    def close(self) -> None:
        for key in list(self._timers):
            self._cancel_timer(key)

    def _release(self, key: Key) -> None:
        self._running.remove(key)
        if key in self._due:
            self._ready.put_nowait(key)

    def _cancel_timer(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
