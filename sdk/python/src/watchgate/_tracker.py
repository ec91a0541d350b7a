"""Dependency tracking: tell an observer when something that it refers to changes."""

import math
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Unpack

from . import _watch
from ._bidi import BidiStream
from ._errors import Error
from ._events import Object, ObjectList, Observer, TrackEvent
from ._query import Query, QueryFields, as_query
from ._references import References, requests
from ._stream import AsyncStream
from ._transport import Transport
from .v1.ack_pb2 import MODE_ADD, MODE_REMOVE, MODE_REPLACE, Mode

# A reference needs a name, a selector, a filter or an owner. Every object passes this one.
_EVERYTHING = "metadata.name!="


class AsyncTracker(AsyncStream[TrackEvent]):
    """Registers what observers refer to, and yields a trigger when any of it changes.

    A reference is a query with a name, a selector, a filter or an owner. Neither the object nor
    its kind need exist. A new one fires once to catch up. After a reconnect the tracker registers
    again whatever has not expired. Each call waits for the gateway's answer, also across an outage.
    """

    def __init__(self, transport: Transport, lease: float | None) -> None:
        if lease is not None and not lease > 0:
            raise Error("INVALID_CONFIG", f"lease must be a positive number of seconds: {lease}")
        self._transport, self._lease = transport, lease or math.inf
        self._references = References()
        self._bidi = BidiStream(transport, self._references)
        super().__init__(self._references.buffer, self._bidi.task)

    async def track(
        self, observer: Observer, reference: Query | str = "", /, **fields: Unpack[QueryFields]
    ) -> None:
        """Adds a reference, or renews it without firing."""
        _raise_first(await self._change(observer, MODE_ADD, [as_query(reference, fields)]))

    async def untrack(
        self, observer: Observer, reference: Query | str = "", /, **fields: Unpack[QueryFields]
    ) -> None:
        """Removes a reference, if the observer has it as written."""
        await self._change(observer, MODE_REMOVE, [as_query(reference, fields)])

    async def replace(
        self, observer: Observer, references: Iterable[Query], /
    ) -> dict[Query, Error]:
        """Makes these the observer's only references. Returns those rejected; the others apply."""
        return await self._change(observer, MODE_REPLACE, list(references))

    async def forget(self, observer: Observer, /) -> None:
        """Removes all of an observer's references, and its unread events."""
        await self.replace(observer, [])

    def tracked(self, observer: Observer, /) -> set[Query]:
        """The observer's present references."""
        return self._references.of(observer)

    @asynccontextmanager
    async def reconciling(
        self, observer: Observer, /, *, confined: bool = False
    ) -> AsyncIterator["AsyncReads"]:
        """One reconcile, whose reads become the observer's only references unless it raises.

        `confined` puts every read of a namespaced kind in the observer's namespace, whatever the
        query says, for references that a tenant wrote. Run one at a time per observer.
        """
        reads = AsyncReads(self, observer, confined)
        yield reads
        await reads._finish()

    async def _change(
        self, observer: Observer, mode: "Mode.ValueType", references: list[Query]
    ) -> dict[Query, Error]:
        parts = requests(observer, mode, references, self._lease)
        if mode == MODE_REPLACE and len(parts) > 1:
            # A REPLACE cannot be split: its first request would remove the other references.
            await self._change(observer, MODE_REMOVE, [*self.tracked(observer) - set(references)])
            return await self._change(observer, MODE_ADD, references)
        rejected, offset = {}, 0
        for request in parts:
            for index, error in (await self._bidi.request(request)).items():
                rejected[references[offset + index]] = error
            offset += len(request.references)
        return rejected


class AsyncReads:
    """Reads that become dependencies. A query that chooses no namespaces takes the observer's.

    Each is tracked before it is made, so that no change slips between the two, and is at least
    as new as the observer's triggers of that kind.
    """

    def __init__(self, tracker: AsyncTracker, observer: Observer, confined: bool) -> None:
        self._tracker, self._observer, self._confined = tracker, observer, confined
        self._read: set[Query] = set()

    async def get(self, query: Query | str = "", /, **fields: Unpack[QueryFields]) -> Object | None:
        """Tracks one object and reads it. None if it does not exist, which is tracked too."""
        async with self._depending_on(as_query(query, fields)) as (query, version):
            return await _watch.get(self._tracker._transport, query, version, allow_stale=True)

    async def list(self, query: Query | str = "", /, **fields: Unpack[QueryFields]) -> ObjectList:
        """Tracks a selection and lists it."""
        query = as_query(query, fields)
        # A namespace selector does not count, as confinement removes it.
        selectors = query.label_selector or query.field_selector
        if not (query.name or selectors or query.filter or query.owner_uid):
            query = replace(query, field_selector=_EVERYTHING)
        async with self._depending_on(query) as (query, version):
            return await _watch.list_objects(self._tracker._transport, query, version)

    @asynccontextmanager
    async def _depending_on(self, query: Query) -> AsyncIterator[tuple[Query, str]]:
        """Tracks a query, and gives the query and the least version to read with."""
        if self._confined or not (query.namespace or query.namespace_selector):
            query = replace(query, namespace=self._observer.namespace, namespace_selector="")
        await self._tracker.track(self._observer, query)
        self._read.add(query)
        references = self._tracker._references
        try:
            yield query, references.version_for(self._observer, query)
        except Error as error:
            if error.reason == "NOT_CAUGHT_UP":
                references.fall_back_to_last_version(self._observer, query)
            raise

    async def _finish(self) -> None:
        _raise_first(await self._tracker.replace(self._observer, self._read))


def _raise_first(rejected: dict[Query, Error]) -> None:
    if rejected:
        raise next(iter(rejected.values()))
