"""Watch, Get and List."""

import asyncio
import json
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ._buffer import EventBuffer
from ._errors import Error
from ._events import Event, Object, ObjectList, condition_from_wire
from ._mirror import Fragments, Mirror
from ._query import Query, to_wire
from ._retry import Retry
from ._stream import AsyncStream
from ._transport import Transport, finish, keep_connected, log, receive
from .v1.watch_service_pb2 import GetRequest, GetResponse, KindVersion, ListRequest, WatchRequest

# A Get has no heartbeat, and may have to wait for a first list.
_GET_LIMIT = 40.0


class Freshness(NamedTuple):
    """How new the answer to a read must be."""

    min_resource_version: str = ""
    allow_stale: bool = True
    written: Sequence[KindVersion] = ()

    def check(self, stale: bool) -> None:
        if stale and not self.allow_stale:
            raise Error("UPSTREAM_UNAVAILABLE", "the gateway has lost the apiserver")


def watch(
    transport: Transport, query: Query, wait_for_kind: bool, retry_refusals: bool = False
) -> AsyncStream[Event]:
    mirror, buffer = Mirror(query), EventBuffer[Event]()

    async def follow(retry: Retry) -> NoReturn:
        # A kind that has been served is waited for if it goes away.
        wait = wait_for_kind or mirror.was_served
        request = WatchRequest(
            query=to_wire(query),
            cursor=mirror.cursor,
            wait_for_kind=wait,
            held=mirror.fingerprints(),
        )
        await buffer.wait_for_room()
        async with transport.call("Watch", request, drop_held=mirror.resync.drop_held) as call:
            while True:
                response = await receive(call)
                retry.worked()
                buffer.put(mirror.apply(response.events, response.cursor))
                await buffer.wait_for_room()

    def lost(error: Error) -> None:
        buffer.put(mirror.disconnect(error))

    return AsyncStream(
        buffer, transport.spawn(lambda: keep_connected(follow, lost, retry_refusals))
    )


async def get(transport: Transport, query: Query, fresh: Freshness) -> tuple[Object | None, str]:
    """The object, and the answer's etag."""
    request = GetRequest(
        query=to_wire(query),
        min_resource_version=fresh.min_resource_version,
        written=fresh.written,
        any_size=True,
    )

    async def attempt() -> GetResponse:
        async with (
            transport.call("Get", request, limit=_GET_LIMIT) as call,
            asyncio.timeout(_GET_LIMIT),
        ):
            response: GetResponse = await call
            return response

    response = await transport.retrying(attempt)
    fresh.check(response.stale)
    if response.filter_failure:
        log.warning("%s", response.filter_failure)
    return json.loads(response.object.json) if response.HasField("object") else None, response.etag


async def list_objects(
    transport: Transport, query: Query, fresh: Freshness
) -> tuple[ObjectList, str]:
    """The objects, and the answer's etag."""
    request = ListRequest(
        query=to_wire(query), min_resource_version=fresh.min_resource_version, written=fresh.written
    )

    async def attempt() -> tuple[ObjectList, str]:
        objects, fragments = ObjectList(), Fragments()
        async with transport.call("List", request) as call:
            while True:
                response = await receive(call)
                for event in response.events:
                    match event.WhichOneof("event"):
                        case "snapshot":
                            objects.clear()
                            fragments.clear()
                        case "fragment":
                            fragments.append(event.fragment.json)
                        case "added":
                            objects.append(json.loads(fragments.complete(event.added)))
                        case "condition" if condition := condition_from_wire(event.condition):
                            objects.stale = condition.state == "STALE"
                            if condition.leaves_out_namespaces:
                                objects.left_out = condition.message
                            elif condition.reason == "FILTER_FAILED":
                                objects.filter_failure = condition.message
                        case "synced":
                            objects.resource_version = event.synced.resource_version
                            await finish(call)
                            return objects, response.etag

    objects, etag = await transport.retrying(attempt)
    fresh.check(objects.stale)
    return objects, etag
