"""Reads that become dependencies."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar, Unpack

from . import _fork, _watch
from ._cause import Cause
from ._errors import REFUSALS, Error
from ._events import Object, ObjectList, Observer
from ._query import Query, QueryFields, as_query, in_namespace
from ._references import newest
from ._transport import Transport
from ._watch import Freshness
from ._writes import kind_version
from .v1.ack_pb2 import MODE_ADD, MODE_REPLACE

if TYPE_CHECKING:
    from ._tracker import AsyncTracker

T = TypeVar("T")
Read: TypeAlias = Callable[[Transport, Query, Freshness], Awaitable[tuple[T, str]]]


class AsyncReads:
    """Reads that become dependencies. A query that chooses no namespaces takes the observer's.

    Each triggers the observer once its answer would be another, and is at least as new as the
    observer's triggers and writes of that kind. The keywords are those of `AsyncClient.get`.
    """

    def __init__(self, tracker: "AsyncTracker", observer: Observer, confined: bool) -> None:
        self._tracker, self._observer, self._confined = tracker, observer, confined
        self._dependencies: set[Query] = set()
        # Only the first etag of a reference counts, so it must be that of the oldest answer.
        self._one_at_a_time = defaultdict[Query, asyncio.Lock](asyncio.Lock)
        # For a controller, which retries it even if `reconcile` catches it.
        self._refusal: Error | None = None
        self._cause = Cause()

    @property
    def cause(self) -> Cause:
        """Why a controller started this run, and what changed. Empty outside a controller."""
        return self._cause

    async def get(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> Object | None:
        """Reads one object and tracks it. None if it does not exist, which is tracked too."""
        if not (query := as_query(query, fields)).name:
            raise Error("INVALID_QUERY", "query.name: is required for one object")
        return await self._read(_watch.get, query, Freshness(min_resource_version, allow_stale))

    async def list(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> ObjectList:
        """Lists a selection and tracks it."""
        fresh = Freshness(min_resource_version, allow_stale)
        return await self._read(_watch.list_objects, as_query(query, fields), fresh)

    def wrote(self, object: object, /) -> None:
        """Takes the apiserver's answer to a write, as a dict or a Kubernetes client's model.

        The observer's reads of that kind then include the write, also in later reconciles.
        """
        self._tracker._writes.record(self._observer, kind_version(object))
        self._tracker._writes.expire(self._tracker._lease)

    async def _depend_on(self, query: Query) -> None:
        """As `list`, but reads only if the reference is new."""
        if self._tracker._references.has(self._observer, self._scoped(query)):
            self._dependencies.add(self._scoped(query))
        else:
            await self.list(query)

    def _scoped(self, query: Query) -> Query:
        if self._confined or not (query.namespace or query.namespace_selector):
            return in_namespace(query, self._observer.namespace)
        return query

    async def _read(self, read: Read[T], query: Query, fresh: Freshness) -> T:
        _fork.check()
        query = self._scoped(query)
        async with self._one_at_a_time[query]:
            try:
                answer, etag = await self._read_across_outage(read, query, fresh)
            except Error as error:
                self._note(error)
                if error.reason == "NOT_CAUGHT_UP":
                    self._tracker._references.fall_back_to_last_version(self._observer, query)
                    self._tracker._writes.drop_old(self._observer)
                await self._track(query, etag="")
                raise
            if rejection := await self._track(query, etag):
                raise rejection
            return answer

    async def _read_across_outage(
        self, read: Read[T], query: Query, fresh: Freshness
    ) -> tuple[T, str]:
        tracker, observer = self._tracker, self._observer

        def attempt() -> Awaitable[tuple[T, str]]:
            triggered = tracker._references.version_for(observer, query)
            version = newest(fresh.min_resource_version, triggered)
            written = tracker._writes.of(observer)
            return read(tracker._transport, query, Freshness(version, fresh.allow_stale, written))

        try:
            return await attempt()
        except Error as error:
            if error.reason != "DISCONNECTED":
                raise
        # A request that changes nothing is answered once the gateway is back.
        await tracker._change(observer, MODE_ADD, [])
        return await attempt()

    async def _track(self, query: Query, etag: str) -> Error | None:
        # Without a namespace, a read covers all of them, and only Track can reject that.
        scoped = query.namespace or query.namespace_selector
        if not (scoped and self._lasts() and self._tracker._references.has(self._observer, query)):
            change = self._tracker._change(self._observer, MODE_ADD, [query], read=True, etag=etag)
            if rejected := await change:
                return self._note(rejected[query])
        self._dependencies.add(query)
        return None

    async def _finish(self) -> None:
        if not (self._lasts() and self._tracker.tracked(self._observer) == self._dependencies):
            kept = [*self._dependencies]
            rejected = await self._tracker._change(self._observer, MODE_REPLACE, kept, read=True)
            for error in rejected.values():
                raise self._note(error)

    def _lasts(self) -> bool:
        return self._tracker._lease == math.inf

    def _note(self, error: Error) -> Error:
        if error.reason in REFUSALS:
            self._refusal = error
        return error
