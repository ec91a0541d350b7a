"""A changing set of watches with one stream of events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Unpack

from . import _fork
from ._bidi import BidiStream, Rejections
from ._buffer import EventBuffer
from ._errors import Error
from ._events import Event
from ._mirror import Mirror
from ._query import Query, QueryFields, as_query, from_wire, to_wire
from ._stream import AsyncStream
from ._transport import Transport
from .v1.ack_pb2 import MODE_ADD, MODE_REMOVE, MODE_REPLACE, Ack, Mode
from .v1.event_pb2 import STATE_FAILED
from .v1.replace_watches_pb2 import Batch, NamedWatch, ReplaceWatchesRequest, ReplaceWatchesResponse


class Entries:
    """A registrar's acknowledged entries."""

    method = "ReplaceWatches"

    def __init__(self, name: str) -> None:
        self.name = name
        self.mirrors: dict[str, Mirror] = {}
        self.buffer = EventBuffer[tuple[str, Event]]()

    def restore(self) -> list[ReplaceWatchesRequest]:
        watches = (
            NamedWatch(
                id=id, query=to_wire(mirror.query), cursor=mirror.cursor, held=mirror.fingerprints()
            )
            for id, mirror in self.mirrors.items()
        )
        return [
            ReplaceWatchesRequest(registrar=self.name, mode=MODE_ADD, watches=[watch])
            for watch in watches
        ]

    def receive(self, response: ReplaceWatchesResponse, acknowledge: Callable[[Ack], None]) -> None:
        if response.HasField("ack"):
            acknowledge(response.ack)
        elif response.batch.id in self.mirrors:
            self._take(response.batch)

    def apply(
        self, request: ReplaceWatchesRequest, rejections: Rejections, restoring: bool
    ) -> None:
        listed, removed = {watch.id for watch in request.watches}, set()
        for index, watch in enumerate(request.watches):
            if index in rejections and restoring:
                self._fail(watch.id, rejections[index])
            elif index in rejections or request.mode == MODE_REMOVE:
                removed.add(watch.id)
            else:
                query = from_wire(watch.query)
                mirror = self.mirrors.setdefault(watch.id, Mirror(query))
                if mirror.query != query:
                    mirror.switch_to(query)

        def stays(id: str) -> bool:
            return id not in removed and (request.mode != MODE_REPLACE or id in listed)

        if removed or request.mode == MODE_REPLACE:
            self.mirrors = {id: mirror for id, mirror in self.mirrors.items() if stays(id)}
            self.buffer.keep(lambda item: stays(item[0]))

    def drop_held(self) -> bool:
        dropped = [mirror.resync.drop_held() for mirror in self.mirrors.values()]
        return any(dropped)

    def disconnect(self, error: Error) -> None:
        for id, mirror in self.mirrors.items():
            self.buffer.put((id, event) for event in mirror.disconnect(error))

    def clear(self) -> None:
        self.mirrors = {}

    def _take(self, batch: Batch) -> None:
        events = self.mirrors[batch.id].apply(batch.events, batch.cursor)
        self.buffer.put((batch.id, event) for event in events)
        for wire in batch.events:
            if wire.condition.state == STATE_FAILED:
                self._fail(batch.id, Error(wire.condition.reason, wire.condition.message))

    def _fail(self, id: str, error: Error) -> None:
        self.mirrors.pop(id, None)
        self.buffer.put([(id, Event("ERROR", error=error))])


class AsyncRegistrar(AsyncStream[tuple[str, Event]]):
    """A set of watches, each under an id of your choice. It yields `(id, event)`.

    An entry waits for its kind, and after a reconnect resumes from its own cursor. Each change
    waits for the gateway's answer, also across an outage.
    """

    def __init__(self, transport: Transport, name: str) -> None:
        self._entries = Entries(name)
        self._bidi = BidiStream(transport, self._entries)
        # Changes and `if_watching` blocks start in turn. A change waits until no block is open.
        self._turn = asyncio.Lock()
        self._blocks: set[object] = set()
        self._block_ended = asyncio.Event()
        super().__init__(self._entries.buffer, self._bidi.task)

    async def add(self, id: str, query: Query | str = "", /, **fields: Unpack[QueryFields]) -> None:
        """Starts a watch. Another query under an id in use yields the differences and `SYNCED`."""
        if rejected := await self._change(MODE_ADD, {id: as_query(query, fields)}):
            raise rejected[id]

    async def remove(self, id: str, /) -> None:
        """Ends a watch, if there is one. None of its events is yielded once this returns."""
        await self._change(MODE_REMOVE, {id: Query()})

    async def replace(self, watches: Mapping[str, Query | str], /) -> dict[str, Error]:
        """Makes these the whole set, leaving unchanged ones undisturbed. Returns those rejected."""
        return await self._change(MODE_REPLACE, watches)

    def watched(self) -> dict[str, Query]:
        """The present entries, by id."""
        return {id: mirror.query for id, mirror in self._entries.mirrors.items()}

    @asynccontextmanager
    async def if_watching(self, id: str, /) -> AsyncIterator[bool]:
        """Gives whether the entry exists, and holds back every change until the block ends.

        The block must therefore not call this registrar.
        """
        block = object()
        try:
            yield await self._open_block(block, id)
        finally:
            self._end_block(block)

    async def _open_block(self, block: object, id: str) -> bool:
        _fork.check()
        async with self._turn:
            if self._bidi.has_unanswered():
                # Acks come in order, so every earlier change has applied once this one has.
                empty = ReplaceWatchesRequest(registrar=self._entries.name, mode=MODE_ADD)
                await self._bidi.request(empty)
            self._blocks.add(block)
        return id in self._entries.mirrors

    def _end_block(self, block: object) -> None:
        self._blocks.discard(block)
        self._block_ended.set()

    async def _change(
        self, mode: "Mode.ValueType", watches: Mapping[str, Query | str]
    ) -> dict[str, Error]:
        if "" in watches:
            raise Error("INVALID_QUERY", "id: is required")
        named = [NamedWatch(id=id, query=to_wire(as_query(query))) for id, query in watches.items()]
        request = ReplaceWatchesRequest(registrar=self._entries.name, mode=mode, watches=named)
        _fork.check()
        async with self._turn:
            while self._blocks:
                self._block_ended.clear()
                await self._block_ended.wait()
        rejections = await self._bidi.request(request)
        return {named[index].id: error for index, error in rejections.items()}
