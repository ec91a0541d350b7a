"""The controller loop: a watch and a tracker feed a queue, and workers drain it."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from . import _fork, _watch
from ._election import Elector, LeaderElection
from ._errors import REFUSALS, Error
from ._events import Condition, Event, Object, Observer
from ._health import Health
from ._query import Query, as_query
from ._queue import WorkQueue
from ._reads import AsyncReads
from ._retry import refusal_backoff
from ._store import Deletion, Store
from ._stream import AsyncStream
from ._tracker import AsyncTracker
from ._transport import Transport, log
from ._writes import MAX_CACHE_LAG

# A reference that failed may be accepted and fail again, which must not make a busy loop.
_FAILED_REFERENCE_DELAY = 10.0
# For the same reason, an object's backoff starts over only after this long without a refusal.
_REFUSALS_RESET_AFTER = 60.0

AsyncReconcile: TypeAlias = Callable[[Object, AsyncReads], Awaitable[float | None]]


class _OwnsError(Exception):
    """Ends the controller, where any other exception fails only one run."""

    def __init__(self, error: Error) -> None:
        self.error = error


class AsyncController:
    """Reconciles each object of a query. `AsyncClient.controller` makes one, and it runs once."""

    def __init__(
        self,
        transport: Transport,
        query: Query,
        reconcile: AsyncReconcile,
        *,
        owns: Iterable[Query | str],
        trigger_on: Iterable[str | Sequence[str]] | None,
        on_delete: Callable[[Object], Awaitable[object]] | None,
        leader_election: LeaderElection | None,
        grace_period: float,
        workers: int,
        confined: bool,
        wait_for_kind: bool,
    ) -> None:
        if workers < 1:
            raise Error("INVALID_CONFIG", f"workers must be at least 1: {workers}")
        if not grace_period >= 0:
            raise Error("INVALID_CONFIG", f"grace_period must be 0 or more seconds: {grace_period}")
        self._owns = [*map(as_query, [owns] if isinstance(owns, str | Query) else owns)]
        if any(owned.owner_uid for owned in self._owns):
            raise Error("INVALID_CONFIG", "owns: the controller sets owner_uid itself")
        self._transport, self._query, self._wait_for_kind = transport, query, wait_for_kind
        self._reconcile, self._on_delete, self._confined = reconcile, on_delete, confined
        self._workers, self._grace_period = workers, grace_period
        self._election = leader_election
        self._store = Store(trigger_on, keep_deletions=on_delete is not None)
        self._queue = WorkQueue[Observer]()
        self._synced, self._stopping = asyncio.Event(), asyncio.Event()
        self._stop_requested = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._runs: set[asyncio.Future[None]] = set()
        # By subject: the controller, one of its two streams, or an object with a refused reference.
        self._problems: dict[Hashable, Health] = {}
        self._report(self, "NOT_RUNNING", "the controller has not started")
        # How many refusals each object has had, and when the last one was.
        self._refusals: dict[Observer, tuple[int, float]] = {}
        # Until a run has tracked them, an error in `owns` is the caller's mistake.
        self._owns_worked = False

    async def run(self) -> None:
        """Runs until `stop`, cancellation or the client's `close`. Only `stop` lets runs finish.

        It raises an `Error` for a wrong query, and `LEADERSHIP_LOST` if it cannot renew its Lease.
        """
        if self._loop:
            raise Error("INVALID_CONFIG", "a controller runs only once")
        self._loop = asyncio.get_running_loop()
        if self._stop_requested:
            return
        # It ends with the client, even while the controller has no stream that would.
        client_closed = self._transport.spawn(_forever)
        try:
            await _race(asyncio.wait([client_closed]), self._lead())
        finally:
            client_closed.cancel()
            self._queue.close()
            self._problems = {self: Health(False, "NOT_RUNNING", "the controller has stopped")}

    def stop(self) -> None:
        """Makes `run` return once the runs in progress have, or after the grace period.

        It does not wait, and is safe in any thread or signal handler.
        """
        self._stop_requested = True
        if self._loop:
            with suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._stopping.set)

    def health(self) -> Health:
        """Unhealthy until the first sync, and while refused or disconnected. Safe in any thread.

        A replica that waits for another's Lease is healthy.
        """
        _fork.check()
        return next(iter(self._problems.copy().values()), Health(True))

    async def _lead(self) -> None:
        if not self._election:
            await self._control()
            return
        elector = Elector(self._election, self._report_election)
        await _race(elector.acquire(), self._stopping.wait())
        if not self._stop_requested:
            await _race(elector.renew(), self._control())

    async def _control(self) -> None:
        self._report("the first sync", "NOT_SYNCED", "the watch has not synced")
        self._problems.pop(self, None)
        transport, wait = self._transport, self._wait_for_kind
        async with (
            _watch.watch(transport, self._query, wait, retry_refusals=True) as watch,
            AsyncTracker(transport, lease=None, retry_refusals=True) as tracker,
        ):
            workers = [self._work(tracker) for _ in range(self._workers)]
            following = self._follow_objects(watch), self._follow_triggers(tracker)
            await _race(*following, *workers, self._drain())

    async def _drain(self) -> None:
        await self._stopping.wait()
        if runs := [*self._runs]:
            _, late = await asyncio.wait(runs, timeout=self._grace_period)
            if late:
                log.warning("abandoning %d runs after %g s", len(late), self._grace_period)

    async def _follow_objects(self, watch: AsyncStream[Event]) -> None:
        async for event in watch:
            if event.type == "SYNCED":
                self._synced.set()
                self._problems.pop("the first sync", None)
            elif event.condition:
                self._report_condition("the watch", event.condition)
            elif event.object:
                key = Observer.of(event.object)
                if self._store.apply(key, event, self._synced.is_set()):
                    self._queue.add(key)

    async def _follow_triggers(self, tracker: AsyncTracker) -> None:
        async for event in tracker:
            key = event.observer
            if event.condition and key:
                _log_condition(f"a reference of {key!r}", event.condition)
            elif event.condition:
                self._report_condition("the tracker", event.condition)
            elif key and event.error:
                self._store.note(key, "RETRY")
                if event.error.reason in REFUSALS:
                    self._retry_refused(key, event.error)
                else:
                    log.warning("%r lost %r: %r", key, event.references[0], event.error)
                    self._queue.add_after(key, _FAILED_REFERENCE_DELAY)
            elif key:
                self._store.note(key, "DEPENDENCY", event.object)
                self._queue.add(key)

    async def _work(self, tracker: AsyncTracker) -> None:
        await self._synced.wait()
        while True:
            key = await self._queue.take()
            if self._stop_requested:
                continue
            run = asyncio.Future[None]()
            self._runs.add(run)
            try:
                await self._attempt(key, tracker)
            except _OwnsError as wrong:
                raise wrong.error from None
            except Exception:
                delay = self._queue.failed(key)
                log.exception("reconciling %r failed; retrying in %.2f s", key, delay)
            else:
                self._queue.succeeded(key)
            self._runs.remove(run)
            run.set_result(None)

    async def _attempt(self, key: Observer, tracker: AsyncTracker) -> None:
        """A refusal has a backoff of its own, and shows in the health."""
        reads = AsyncReads(tracker, key, self._confined)
        try:
            await self._handle(key, tracker, reads)
        except Error as error:
            if reads._note(error) is not reads._refusal:
                raise
        finally:
            if reads._refusal:
                self._store.note(key, "RETRY")
                self._retry_refused(key, reads._refusal)
            else:
                self._problems.pop(key, None)

    async def _handle(self, key: Observer, tracker: AsyncTracker, reads: AsyncReads) -> None:
        # First, so that the cleanup of an object cannot undo the run of a new one with its name.
        while self._on_delete and (deletion := self._store.next_deletion(key)):
            if deletion.certain or await self._is_gone(key, deletion):
                await self._on_delete(json.loads(deletion.text))
            self._store.drop_deletion(key, deletion.uid)
        if self._queue.is_due(key):
            # It changed meanwhile, and one change must not cause two runs.
            return
        if key in self._store:
            await self._run_once(key, reads)
        else:
            # Done by a worker, so that no reconcile of this key can still be adding references.
            await tracker.forget(key)
            self._refusals.pop(key, None)

    async def _is_gone(self, key: Observer, deletion: Deletion) -> bool:
        query = self._query
        named = Query(
            query.resource,
            api_version=query.api_version,
            kind=query.kind,
            namespace=key.namespace,
            name=key.name,
            view="metadata",
        )
        # The snapshot may be from a replica that has not seen the object yet.
        version = json.loads(deletion.text)["metadata"].get("resourceVersion", "")
        recent = time.monotonic() - deletion.seen_at < MAX_CACHE_LAG
        fresh = _watch.Freshness(version if recent else "", allow_stale=False)
        found, _ = await _watch.get(self._transport, named, fresh)
        return not found or found["metadata"]["uid"] != deletion.uid

    async def _run_once(self, key: Observer, reads: AsyncReads) -> None:
        with self._store.running(key) as (object, reads._cause):
            await self._depend_on_owned(key, object["metadata"]["uid"], reads)
            again = await self._reconcile(object, reads)
            await reads._finish()
            if isinstance(again, int | float):
                self._queue.add_after(key, again)
            elif again is not None:
                kind = type(again).__name__
                raise TypeError(f"reconcile must return seconds or None, not {kind}")

    async def _depend_on_owned(self, key: Observer, uid: str, reads: AsyncReads) -> None:
        try:
            for owned in self._owns:
                if not (owned.namespace or owned.namespace_selector or key.namespace):
                    owned = replace(owned, namespace="*")
                await reads._depend_on(replace(owned, owner_uid=uid))
        except Error as error:
            is_unknown = error.reason == "UNKNOWN_KIND" and not self._wait_for_kind
            if not self._owns_worked and (is_unknown or error.reason == "INVALID_QUERY"):
                raise _OwnsError(Error(error.reason, f"owns: {error.message}")) from error
            raise
        self._owns_worked = True

    def _retry_refused(self, key: Observer, error: Error) -> None:
        refusals, last = self._refusals.get(key, (0, 0.0))
        if time.monotonic() - last > _REFUSALS_RESET_AFTER:
            refusals = 0
        self._refusals[key] = refusals + 1, time.monotonic()
        message = f"a dependency of {key!r} was refused: {error.message}"
        log.warning("%r; retrying", message)
        self._report(key, error.reason, message)
        self._queue.add_after(key, refusal_backoff(refusals))

    def _report(self, subject: Hashable, reason: str, message: str) -> None:
        self._problems[subject] = Health(False, reason, message)

    def _report_condition(self, subject: str, condition: Condition) -> None:
        _log_condition(subject, condition)
        if condition.state == "LIVE":
            self._problems.pop(subject, None)
        else:
            # Ahead of the other problems, which it may be the cause of.
            health = Health(False, condition.reason, f"{subject}: {condition.message}")
            self._problems = {subject: health} | self._problems | {subject: health}

    def _report_election(self, problem: str | None) -> None:
        if problem:
            self._report(self, "LEASE_UNAVAILABLE", problem)
        else:
            self._problems.pop(self, None)


async def _race(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs jobs until one of them ends, and cancels the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _forever() -> None:
    await asyncio.Event().wait()


def _log_condition(subject: str, condition: Condition) -> None:
    healthy = condition.state == "LIVE" and not condition.leaves_out_namespaces
    level = logging.INFO if healthy else logging.WARNING
    state = condition.state.lower()
    if condition.state != "LIVE" and condition.reason in REFUSALS:
        state = "refused, and will be retried"
    log.log(level, "%s is %s: %r", subject, state, condition.message)
