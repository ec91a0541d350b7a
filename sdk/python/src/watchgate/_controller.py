"""The controller loop: a watch and a tracker feed a queue, and workers drain it."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from ._events import Condition, Event, Object, Observer
from ._queue import WorkQueue
from ._stream import AsyncStream
from ._tracker import AsyncReads, AsyncTracker
from ._transport import log

# A reference that failed may be accepted and fail again, which must not make a busy loop.
_FAILED_REFERENCE_DELAY = 10.0

AsyncReconcile: TypeAlias = Callable[[Object, AsyncReads], Awaitable[float | None]]


class Controller:
    def __init__(
        self,
        watch: AsyncStream[Event],
        tracker: AsyncTracker,
        reconcile: AsyncReconcile,
        confined: bool,
    ) -> None:
        self._watch, self._tracker = watch, tracker
        self._reconcile, self._confined = reconcile, confined
        # As JSON, so that each reconcile gets a copy of its own.
        self._objects: dict[Observer, str] = {}
        self._queue = WorkQueue[Observer]()
        self._synced = asyncio.Event()

    async def run(self, workers: int) -> None:
        jobs = [self._follow_objects(), self._follow_triggers()]
        jobs += [self._work() for _ in range(workers)]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._queue.close()

    async def _follow_objects(self) -> None:
        async for event in self._watch:
            if event.type == "SYNCED":
                self._synced.set()
            elif event.condition:
                _log_condition("the watch", event.condition)
            elif event.object:
                key = Observer.of(event.object)
                if event.type == "DELETED":
                    del self._objects[key]
                else:
                    self._objects[key] = json.dumps(event.object)
                self._queue.add(key)

    async def _follow_triggers(self) -> None:
        async for event in self._tracker:
            if event.condition:
                subject = f"a reference of {event.observer!r}" if event.observer else "the tracker"
                _log_condition(subject, event.condition)
            elif event.observer and event.error:
                log.warning("%r lost %r: %r", event.observer, event.references[0], event.error)
                self._queue.add_after(event.observer, _FAILED_REFERENCE_DELAY)
            elif event.observer:
                self._queue.add(event.observer)

    async def _work(self) -> None:
        await self._synced.wait()
        while True:
            key = await self._queue.take()
            try:
                await self._handle(key)
            except Exception:
                delay = self._queue.failed(key)
                log.exception("reconciling %r failed; retrying in %.2f s", key, delay)
            else:
                self._queue.succeeded(key)

    async def _handle(self, key: Observer) -> None:
        # Done by a worker, so that no reconcile of this key can still be adding references.
        if key not in self._objects:
            await self._tracker.forget(key)
            return
        object = json.loads(self._objects[key])
        async with self._tracker.reconciling(key, confined=self._confined) as reads:
            again = await self._reconcile(object, reads)
        if isinstance(again, int | float):
            self._queue.add_after(key, again)
        elif again is not None:
            raise TypeError(f"reconcile must return seconds or None, not {type(again).__name__}")


def _log_condition(subject: str, condition: Condition) -> None:
    healthy = condition.state == "LIVE" and not condition.leaves_out_namespaces
    level = logging.INFO if healthy else logging.WARNING
    log.log(level, "%s is %s: %r", subject, condition.state.lower(), condition.message)
