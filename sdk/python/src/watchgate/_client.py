"""The asyncio client."""

from typing import Self, Unpack

from . import _watch
from ._controller import AsyncReconcile, Controller
from ._errors import Error
from ._events import Event, Object, ObjectList
from ._query import Query, QueryFields, as_query
from ._registrar import AsyncRegistrar
from ._settings import Options, Settings
from ._stream import AsyncStream
from ._tracker import AsyncTracker
from ._transport import Transport


class AsyncClient:
    """A gateway's client for one event loop. It connects on first use.

    A call takes its query as a `Query`, or as a resource and the keywords of `Query`.

    Args:
        server: Addresses to take in turn, separated by commas: `HOST[:PORT]`, `http://...`,
            `https://...` or `unix:PATH`. By default, the variable `WATCHGATE_SERVER`.
        ca_file: The PEM authorities to trust. This or `cert_file` turns on TLS.
        cert_file: A client certificate, with its key in `key_file`.
        token: A Kubernetes token.
        token_file: A file that holds one. It is read again for every call.
        allow_plaintext_token: Send the token without TLS even beyond this machine.
    """

    def __init__(self, server: str | None = None, **options: Unpack[Options]) -> None:
        self._transport = Transport(Settings(server, **options))

    def watch(
        self,
        query: Query | str = "",
        /,
        *,
        wait_for_kind: bool = False,
        **fields: Unpack[QueryFields],
    ) -> AsyncStream[Event]:
        """Yields an `ADDED` per object, `SYNCED`, and then every change.

        With `wait_for_kind`, a kind that is not served yet is `PENDING` rather than an error.
        """
        return _watch.watch(self._transport, as_query(query, fields), wait_for_kind)

    async def get(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> Object | None:
        """Reads one object from the gateway's cache, or None if it does not exist.

        The answer is no older than `min_resource_version`, such as that of your own write.
        Without `allow_stale`, it is an error if the gateway has lost the apiserver. A transient
        error is retried a few times, on each address, and then raised.
        """
        query = as_query(query, fields)
        return await _watch.get(self._transport, query, min_resource_version, allow_stale)

    async def list(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        **fields: Unpack[QueryFields],
    ) -> ObjectList:
        """Reads every matching object from the gateway's cache. It retries as `get` does."""
        query = as_query(query, fields)
        return await _watch.list_objects(self._transport, query, min_resource_version)

    def tracker(self, *, lease: float | None = None) -> AsyncTracker:
        """Starts a tracker. With a `lease`, a reference expires unless tracked again in time."""
        return AsyncTracker(self._transport, lease)

    def registrar(self, name: str) -> AsyncRegistrar:
        """Starts a registrar with no entries. The name labels it in the gateway's status."""
        return AsyncRegistrar(self._transport, name)

    async def run_controller(
        self,
        query: Query | str,
        reconcile: AsyncReconcile,
        /,
        *,
        workers: int = 4,
        confined: bool = False,
        wait_for_kind: bool = False,
        **fields: Unpack[QueryFields],
    ) -> None:
        """Calls `reconcile(object, reads)` when an object, or anything it last read, changes.

        Nothing is reconciled before the first sync, and no object twice at once. An exception is
        logged and retried with backoff. Returning a number asks for another run that many seconds
        later. `confined` keeps reads in the object's namespace.

        It runs until cancelled or the client is closed, and raises any permanent `Error`.
        """
        if workers < 1:
            raise Error("INVALID_CONFIG", f"workers must be at least 1: {workers}")
        async with (
            self.watch(query, wait_for_kind=wait_for_kind, **fields) as watch,
            self.tracker() as tracker,
        ):
            await Controller(watch, tracker, reconcile, confined).run(workers)

    async def close(self) -> None:
        """Ends this client's streams and controllers."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
