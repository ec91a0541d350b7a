"""The blocking interface. Each class drives its asyncio namesake, which documents it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Generic, Self, TypeVar, Unpack

from ._bridge import call, in_thread, run
from ._client import AsyncClient
from ._errors import Error
from ._events import Event, Object, ObjectList, Observer, TrackEvent
from ._query import Query, QueryFields
from ._registrar import AsyncRegistrar
from ._settings import Options
from ._stream import AsyncStream
from ._tracker import AsyncReads, AsyncTracker

T = TypeVar("T")


class Stream(Generic[T]):
    """An iterator of events that reconnects by itself.

    It raises `Error` on a permanent failure, and ends when it or its client is closed.
    """

    def __init__(self, stream: AsyncStream[T]) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return self.next()

    def next(self, timeout: float | None = None) -> T:
        """The next event, or `TimeoutError` after that many seconds, which loses nothing."""
        if (event := self._stream._buffer.take(timeout)) is None:
            raise StopIteration
        return event

    def close(self) -> None:
        """Ends the stream and drops its unread events. Safe from any thread, and more than once."""
        run(self._stream.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Registrar(Stream[tuple[str, Event]]):
    """A set of watches that yields `(id, event)`. See `AsyncRegistrar`."""

    def __init__(self, registrar: AsyncRegistrar, timeout: float | None) -> None:
        super().__init__(registrar)
        self._registrar, self._timeout = registrar, timeout

    def add(self, id: str, query: Query | str = "", /, **fields: Unpack[QueryFields]) -> None:
        """Starts a watch. Another query under an id in use yields the differences and `SYNCED`."""
        run(self._registrar.add(id, query, **fields), self._timeout)

    def remove(self, id: str, /) -> None:
        """Ends a watch, if there is one. None of its events is yielded once this returns."""
        run(self._registrar.remove(id), self._timeout)

    def replace(self, watches: Mapping[str, Query | str], /) -> dict[str, Error]:
        """Makes these the whole set, leaving unchanged ones undisturbed. Returns those rejected."""
        return run(self._registrar.replace(dict(watches)), self._timeout)

    def watched(self) -> dict[str, Query]:
        """The present entries, by id."""
        return call(self._registrar.watched)


class Reads:
    """Reads that become dependencies. See `AsyncReads`."""

    def __init__(self, reads: AsyncReads, timeout: float | None = None) -> None:
        self._reads, self._timeout = reads, timeout

    def get(self, query: Query | str = "", /, **fields: Unpack[QueryFields]) -> Object | None:
        """Tracks one object and reads it. None if it does not exist, which is tracked too."""
        return run(self._reads.get(query, **fields), self._timeout)

    def list(self, query: Query | str = "", /, **fields: Unpack[QueryFields]) -> ObjectList:
        """Tracks a selection and lists it."""
        return run(self._reads.list(query, **fields), self._timeout)


class Tracker(Stream[TrackEvent]):
    """Yields a trigger when something that an observer refers to changes. See `AsyncTracker`."""

    def __init__(self, tracker: AsyncTracker, timeout: float | None) -> None:
        super().__init__(tracker)
        self._tracker, self._timeout = tracker, timeout

    def track(
        self, observer: Observer, reference: Query | str = "", /, **fields: Unpack[QueryFields]
    ) -> None:
        """Adds a reference, or renews it without firing."""
        run(self._tracker.track(observer, reference, **fields), self._timeout)

    def untrack(
        self, observer: Observer, reference: Query | str = "", /, **fields: Unpack[QueryFields]
    ) -> None:
        """Removes a reference, if the observer has it as written."""
        run(self._tracker.untrack(observer, reference, **fields), self._timeout)

    def replace(self, observer: Observer, references: Iterable[Query], /) -> dict[Query, Error]:
        """Makes these the observer's only references. Returns those rejected; the others apply."""
        # A generator that itself calls the client would deadlock on the loop's thread.
        return run(self._tracker.replace(observer, list(references)), self._timeout)

    def forget(self, observer: Observer, /) -> None:
        """Removes all of an observer's references, and its unread events."""
        run(self._tracker.forget(observer), self._timeout)

    def tracked(self, observer: Observer, /) -> set[Query]:
        """The observer's present references."""
        return call(lambda: self._tracker.tracked(observer))

    @contextmanager
    def reconciling(self, observer: Observer, /, *, confined: bool = False) -> Iterator[Reads]:
        """One reconcile, whose reads become the observer's only references unless it raises."""
        reads = AsyncReads(self._tracker, observer, confined)
        yield Reads(reads, self._timeout)
        run(reads._finish(), self._timeout)


class Client:
    """A gateway's client, safe to share among threads. See `AsyncClient` for its arguments."""

    def __init__(self, server: str | None = None, **options: Unpack[Options]) -> None:
        self._client = AsyncClient(server, **options)

    def watch(
        self,
        query: Query | str = "",
        /,
        *,
        wait_for_kind: bool = False,
        **fields: Unpack[QueryFields],
    ) -> Stream[Event]:
        """Yields an `ADDED` per object, `SYNCED`, and then every change."""
        watch = self._client.watch
        return Stream(call(lambda: watch(query, wait_for_kind=wait_for_kind, **fields)))

    def get(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> Object | None:
        """Reads one object from the gateway's cache, or None if it does not exist."""
        return run(
            self._client.get(
                query, min_resource_version=min_resource_version, allow_stale=allow_stale, **fields
            )
        )

    def list(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        **fields: Unpack[QueryFields],
    ) -> ObjectList:
        """Reads every matching object from the gateway's cache."""
        return run(self._client.list(query, min_resource_version=min_resource_version, **fields))

    def tracker(self, *, lease: float | None = None, timeout: float | None = None) -> Tracker:
        """Starts a tracker. A call to it that outlasts `timeout` seconds raises `TimeoutError`."""
        return Tracker(call(lambda: self._client.tracker(lease=lease)), timeout)

    def registrar(self, name: str, *, timeout: float | None = None) -> Registrar:
        """Starts a registrar. A change that outlasts `timeout` seconds raises `TimeoutError`."""
        return Registrar(call(lambda: self._client.registrar(name)), timeout)

    def run_controller(
        self,
        query: Query | str,
        reconcile: Callable[[Object, Reads], float | None],
        /,
        *,
        workers: int = 4,
        confined: bool = False,
        wait_for_kind: bool = False,
        **fields: Unpack[QueryFields],
    ) -> None:
        """Calls `reconcile(object, reads)` when an object, or anything it last read, changes.

        Each call has a thread of its own. It runs until Ctrl-C or `close`, neither of which waits
        for the calls in progress.
        """
        if inspect.iscoroutinefunction(reconcile):
            raise TypeError("an async reconcile needs AsyncClient")

        async def threaded(object: Object, reads: AsyncReads) -> float | None:
            return await in_thread(lambda: reconcile(object, Reads(reads)))

        controller = self._client.run_controller(
            query,
            threaded,
            workers=workers,
            confined=confined,
            wait_for_kind=wait_for_kind,
            **fields,
        )
        run(controller)

    def close(self) -> None:
        """Ends this client's streams and controllers."""
        run(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
