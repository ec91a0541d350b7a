"""Watch, Get and List."""

import asyncio
import json
from typing import NoReturn

from ._buffer import EventBuffer
from ._errors import Error
from ._events import Event, Object, ObjectList, condition_from_wire
from ._mirror import Fragments, Mirror
from ._query import Query, to_wire
from ._retry import Retry
from ._stream import AsyncStream
from ._transport import Transport, finish, keep_connected, receive
from .v1.watch_service_pb2 import GetRequest, GetResponse, ListRequest, WatchRequest

# A Get has no heartbeat, and may have to wait for a first list.
_GET_LIMIT = 40.0


def watch(transport: Transport, query: Query, wait_for_kind: bool) -> AsyncStream[Event]:
    mirror, buffer = Mirror(query), EventBuffer[Event]()

    async def follow(retry: Retry) -> NoReturn:
        # A kind that has been served is waited for if it goes away.
        wait = wait_for_kind or mirror.was_served
        request = WatchRequest(query=to_wire(query), cursor=mirror.cursor, wait_for_kind=wait)
        await buffer.wait_for_room()
        async with transport.call("Watch", request) as call:
            while True:
                response = await receive(call)
                retry.worked()
                buffer.put(mirror.apply(response.events, response.cursor))
                await buffer.wait_for_room()

    def lost(error: Error) -> None:
        buffer.put(mirror.disconnect(error))

    return AsyncStream(buffer, transport.spawn(lambda: keep_connected(follow, lost)))


async def get(transport: Transport, query: Query, version: str, allow_stale: bool) -> Object | None:
    async def attempt() -> GetResponse:
        request = GetRequest(query=to_wire(query), min_resource_version=version)
        async with transport.call("Get", request, limit=_GET_LIMIT) as call:
            response: GetResponse = await asyncio.wait_for(call, _GET_LIMIT)
            return response

    found: Object | None
    try:
        response = await transport.retrying(attempt)
        found = json.loads(response.object.json) if response.HasField("object") else None
        stale = response.stale
    except Error as error:
        if error.reason != "LIMIT_EXCEEDED" or error.retry_after is not None:
            raise
        # An object that is too big for one message can still be listed.
        objects = await list_objects(transport, query, version)
        found, stale = next(iter(objects), None), objects.stale
    if stale and not allow_stale:
        raise Error("UPSTREAM_UNAVAILABLE", "the gateway has lost the apiserver")
    return found


async def list_objects(transport: Transport, query: Query, version: str) -> ObjectList:
    async def attempt() -> ObjectList:
        objects, fragments = ObjectList(), Fragments()
        request = ListRequest(query=to_wire(query), min_resource_version=version)
        async with transport.call("List", request) as call:
            while True:
                for event in (await receive(call)).events:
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
                        case "synced":
                            objects.resource_version = event.synced.resource_version
                            await finish(call)
                            return objects

    return await transport.retrying(attempt)
