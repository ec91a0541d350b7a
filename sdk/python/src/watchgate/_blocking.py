"""The blocking interface. Each class drives its asyncio namesake, which documents it."""

import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, Self, TypeVar, Unpack

from . import _fork
from ._bridge import call, in_thread, run
from ._cause import Cause
from ._client import AsyncClient
from ._controller import AsyncController, AsyncReconcile
from ._election import LeaderElection
from ._errors import Error
from ._events import Event, Object, ObjectList, Observer, TrackEvent
from ._health import Health
from ._query import Query, QueryFields, as_query
from ._reads import AsyncReads
from ._registrar import AsyncRegistrar
from ._settings import Options
from ._stream import AsyncStream
from ._tracker import AsyncTracker
from ._wait import OneObject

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
        _fork.check()
        if (event := self._stream._buffer.take(timeout)) is None:
            raise StopIteration
        return event

    def close(self) -> None:
        """Ends the stream and drops its unread events. Safe from any thread, and more than once."""
        if not _fork.inherited:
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

    @contextmanager
    def if_watching(self, id: str, /) -> Iterator[bool]:
        """Gives whether the entry exists, and holds back every change until the block ends."""
        block = object()
        try:
            yield run(self._registrar._open_block(block, id), self._timeout)
        finally:
            call(lambda: self._registrar._end_block(block))


class Reads:
    """Reads that become dependencies. See `AsyncReads`."""

    def __init__(self, reads: AsyncReads, timeout: float | None = None) -> None:
        self._reads, self._timeout = reads, timeout

    @property
    def cause(self) -> Cause:
        """Why a controller started this run, and what changed."""
        return self._reads.cause

    def get(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> Object | None:
        """Reads one object and tracks it. None if it does not exist, which is tracked too."""
        read = self._reads.get(
            query, min_resource_version=min_resource_version, allow_stale=allow_stale, **fields
        )
        return run(read, self._timeout)

    def list(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> ObjectList:
        """Lists a selection and tracks it."""
        read = self._reads.list(
            query, min_resource_version=min_resource_version, allow_stale=allow_stale, **fields
        )
        return run(read, self._timeout)

    def wrote(self, object: object, /) -> None:
        """Takes the apiserver's answer to a write. The observer's later reads include the write."""
        call(lambda: self._reads.wrote(object))


class Tracker(Stream[TrackEvent]):
    """Yields a trigger when something that an observer refers to changes. See `AsyncTracker`."""

    def __init__(self, tracker: AsyncTracker, timeout: float | None) -> None:
        super().__init__(tracker)
        self._tracker, self._timeout = tracker, timeout

    def track(
        self,
        observer: Observer,
        reference: Query | str = "",
        /,
        *,
        confined: bool = False,
        **fields: Unpack[QueryFields],
    ) -> None:
        """Adds a reference, or renews it without firing."""
        run(self._tracker.track(observer, reference, confined=confined, **fields), self._timeout)

    def untrack(
        self,
        observer: Observer,
        reference: Query | str = "",
        /,
        *,
        confined: bool = False,
        **fields: Unpack[QueryFields],
    ) -> None:
        """Removes a reference, if the observer has it as written."""
        run(self._tracker.untrack(observer, reference, confined=confined, **fields), self._timeout)

    def replace(
        self, observer: Observer, references: Iterable[Query], /, *, confined: bool = False
    ) -> dict[Query, Error]:
        """Makes these the observer's only references. Returns those rejected; the others apply."""
        # A generator that itself calls the client would deadlock on the loop's thread.
        return run(
            self._tracker.replace(observer, list(references), confined=confined), self._timeout
        )

    def forget(self, observer: Observer, /) -> None:
        """Removes all of an observer's references, its unread events and what it wrote."""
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


class Controller:
    """Reconciles each object of a query, with a thread for each run. See `AsyncController`."""

    def __init__(self, controller: AsyncController) -> None:
        self._controller = controller

    def run(self) -> None:
        """Runs until `stop`, Ctrl-C or the client's `close`. Only `stop` lets runs finish.

        In the main thread SIGTERM calls `stop`, unless the program has a handler of its own.
        """
        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            run(self._controller.run())
            return
        with _stopping_on_sigterm(self.stop):
            run(self._controller.run())

    def stop(self) -> None:
        """Makes `run` return once the runs in progress have. Safe in a signal handler too."""
        self._controller.stop()

    def health(self) -> Health:
        """The answer for a probe. It never blocks."""
        return self._controller.health()


@contextmanager
def _stopping_on_sigterm(stop: Callable[[], None]) -> Iterator[None]:
    def handle(*_: object) -> None:
        # A worker process that was forked meanwhile has this handler too, and must still end.
        if _fork.inherited:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        stop()

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _threaded(function: Callable[..., T]) -> Callable[..., Awaitable[T]]:
    if inspect.iscoroutinefunction(function):
        raise TypeError("an async reconcile or on_delete needs AsyncClient")
    return lambda *arguments: in_thread(lambda: function(*arguments))


def _threaded_reconcile(reconcile: Callable[[Object, Reads], float | None]) -> AsyncReconcile:
    threaded = _threaded(reconcile)
    return lambda object, reads: threaded(object, Reads(reads))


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
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> ObjectList:
        """Reads every matching object from the gateway's cache."""
        return run(
            self._client.list(
                query, min_resource_version=min_resource_version, allow_stale=allow_stale, **fields
            )
        )

    def wait_until(
        self,
        query: Query | str,
        condition: Callable[[Object | None], object],
        /,
        *,
        timeout: float | None = None,
        **fields: Unpack[QueryFields],
    ) -> Object | None:
        """Waits until one object, or None for its absence, meets a condition, and returns it.

        It raises `TimeoutError` after `timeout` seconds.
        """
        one, began = OneObject(as_query(query, fields)), time.monotonic()
        with self.watch(one.query) as watch:
            while True:
                left = None if timeout is None else began + timeout - time.monotonic()
                if left is not None and left <= 0:
                    raise TimeoutError
                if (event := watch._stream._buffer.take(left)) is None:
                    raise Error("CLOSED", "the client is closed")
                if one.apply(event) and condition(one.state):
                    return one.state

    def tracker(self, *, lease: float | None = None, timeout: float | None = None) -> Tracker:
        """Starts a tracker. A call to it that outlasts `timeout` seconds raises `TimeoutError`."""
        return Tracker(call(lambda: self._client.tracker(lease=lease)), timeout)

    def registrar(self, name: str, *, timeout: float | None = None) -> Registrar:
        """Starts a registrar. A change that outlasts `timeout` seconds raises `TimeoutError`."""
        return Registrar(call(lambda: self._client.registrar(name)), timeout)

    def controller(
        self,
        query: Query | str,
        reconcile: Callable[[Object, Reads], float | None],
        /,
        *,
        owns: Iterable[Query | str] = (),
        trigger_on: Iterable[str | Sequence[str]] | None = None,
        on_delete: Callable[[Object], object] | None = None,
        leader_election: LeaderElection | None = None,
        grace_period: float = 25.0,
        workers: int = 4,
        confined: bool = False,
        wait_for_kind: bool = False,
        **fields: Unpack[QueryFields],
    ) -> Controller:
        """Makes a controller, which starts on `run`. See `AsyncClient.controller`."""
        controller = self._client.controller(
            query,
            _threaded_reconcile(reconcile),
            owns=owns,
            trigger_on=trigger_on,
            on_delete=_threaded(on_delete) if on_delete else None,
            leader_election=leader_election,
            grace_period=grace_period,
            workers=workers,
            confined=confined,
            wait_for_kind=wait_for_kind,
            **fields,
        )
        return Controller(controller)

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
        for the calls in progress. `controller` has more options.
        """
        controller = self._client.run_controller(
            query,
            _threaded_reconcile(reconcile),
            workers=workers,
            confined=confined,
            wait_for_kind=wait_for_kind,
            **fields,
        )
        run(controller)

    def close(self) -> None:
        """Ends this client's streams and controllers."""
        if not _fork.inherited:
            run(self._client.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
