"""Dependency tracking: tell an observer when something that it refers to changes."""

import math
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Unpack

from ._bidi import BidiStream
from ._errors import Error
from ._events import Observer, TrackEvent
from ._query import Query, QueryFields, as_query, in_namespace
from ._reads import AsyncReads
from ._references import References, requests
from ._stream import AsyncStream
from ._transport import Transport
from ._writes import Writes
from .v1.ack_pb2 import MODE_ADD, MODE_REMOVE, MODE_REPLACE, Mode


class AsyncTracker(AsyncStream[TrackEvent]):
    """Registers what observers refer to, and yields a trigger when any of it changes.

    A reference is a query with a name, a selector, a filter or an owner. Neither the object nor
    its kind need exist. A new one fires once to catch up. After a reconnect the tracker registers
    again whatever has not expired. Each call waits for the gateway's answer, also across an outage.

    `confined` puts a reference to a namespaced kind in the observer's namespace, whatever it says,
    as for one that a tenant wrote. It counts as written that way from then on.
    """

    def __init__(
        self, transport: Transport, lease: float | None, retry_refusals: bool = False
    ) -> None:
        if lease is not None and not lease > 0:
            raise Error("INVALID_CONFIG", f"lease must be a positive number of seconds: {lease}")
        self._transport, self._lease = transport, lease or math.inf
        self._references, self._writes = References(), Writes()
        self._bidi = BidiStream(transport, self._references, retry_refusals)
        super().__init__(self._references.buffer, self._bidi.task)

    async def track(
        self,
        observer: Observer,
        reference: Query | str = "",
        /,
        *,
        confined: bool = False,
        **fields: Unpack[QueryFields],
    ) -> None:
        """Adds a reference, or renews it without firing."""
        references = _placed(observer, [as_query(reference, fields)], confined)
        for error in (await self._change(observer, MODE_ADD, references)).values():
            raise error

    async def untrack(
        self,
        observer: Observer,
        reference: Query | str = "",
        /,
        *,
        confined: bool = False,
        **fields: Unpack[QueryFields],
    ) -> None:
        """Removes a reference, if the observer has it as written."""
        references = _placed(observer, [as_query(reference, fields)], confined)
        await self._change(observer, MODE_REMOVE, references)

    async def replace(
        self, observer: Observer, references: Iterable[Query], /, *, confined: bool = False
    ) -> dict[Query, Error]:
        """Makes these the observer's only references. Returns those rejected; the others apply."""
        if not (placed := _placed(observer, references, confined)):
            self._writes.forget(observer)
        return await self._change(observer, MODE_REPLACE, placed)

    async def forget(self, observer: Observer, /) -> None:
        """Removes all of an observer's references, its unread events and what it wrote."""
        await self.replace(observer, [])

    def tracked(self, observer: Observer, /) -> set[Query]:
        """The observer's present references."""
        return self._references.of(observer)

    @asynccontextmanager
    async def reconciling(
        self, observer: Observer, /, *, confined: bool = False
    ) -> AsyncIterator[AsyncReads]:
        """One reconcile, whose reads become the observer's only references unless it raises.

        Run one at a time per observer.
        """
        reads = AsyncReads(self, observer, confined)
        yield reads
        await reads._finish()

    async def _change(
        self,
        observer: Observer,
        mode: "Mode.ValueType",
        references: list[Query],
        *,
        read: bool = False,
        etag: str = "",
    ) -> dict[Query, Error]:
        # Only a read may add a reference to a whole kind. Any call may keep or remove it.
        allow = read or all(
            self._references.has(observer, r) for r in filter(_whole_kind, references)
        )
        parts = requests(observer, mode, references, self._lease, allow_whole_kind=allow, etag=etag)
        if mode == MODE_REPLACE and len(parts) > 1:
            # A REPLACE cannot be split: its first request would remove the other references.
            await self._change(observer, MODE_REMOVE, [*self.tracked(observer) - set(references)])
            return await self._change(observer, MODE_ADD, references, read=read)
        rejected, offset = {}, 0
        for request in parts:
            for index, error in (await self._bidi.request(request)).items():
                rejected[references[offset + index]] = error
            offset += len(request.references)
        return rejected


def _placed(observer: Observer, references: Iterable[Query], confined: bool) -> list[Query]:
    return [in_namespace(query, observer.namespace) if confined else query for query in references]


def _whole_kind(query: Query) -> bool:
    selectors = query.label_selector or query.field_selector
    return not (query.name or selectors or query.filter or query.owner_uid)
