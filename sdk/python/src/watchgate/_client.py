"""The asyncio client."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Self, Unpack
from weakref import WeakValueDictionary

from . import _fork, _watch
from ._controller import AsyncController, AsyncReconcile
from ._election import LeaderElection
from ._errors import Error
from ._events import Event, Object, ObjectList
from ._query import Query, QueryFields, as_query
from ._registrar import AsyncRegistrar
from ._settings import Options, Settings
from ._stream import AsyncStream
from ._tracker import AsyncTracker
from ._transport import Transport
from ._wait import OneObject
from ._watch import Freshness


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
        kubeconfig: Use the token, credential plugin or client certificate of this kubeconfig, or
            with True of the one that kubectl would use. It needs the extra `kubernetes`.
        context: One of its contexts, instead of the current one.
    """

    def __init__(self, server: str | None = None, **options: Unpack[Options]) -> None:
        self._transport = Transport(Settings(server, **options))
        self._registrars = WeakValueDictionary[str, AsyncRegistrar]()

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
        fresh = Freshness(min_resource_version, allow_stale)
        return (await _watch.get(self._transport, as_query(query, fields), fresh))[0]

    async def list(
        self,
        query: Query | str = "",
        /,
        *,
        min_resource_version: str = "",
        allow_stale: bool = True,
        **fields: Unpack[QueryFields],
    ) -> ObjectList:
        """Reads every matching object from the gateway's cache. It is otherwise as `get`."""
        fresh = Freshness(min_resource_version, allow_stale)
        return (await _watch.list_objects(self._transport, as_query(query, fields), fresh))[0]

    async def wait_until(
        self,
        query: Query | str,
        condition: Callable[[Object | None], object],
        /,
        **fields: Unpack[QueryFields],
    ) -> Object | None:
        """Waits until one object meets a condition, and returns it. None stands for its absence.

        The query needs a name, and a namespace if the kind has them. The object may meet the
        condition already, but a stale cache is not taken as proof.
        """
        one = OneObject(as_query(query, fields))
        async with self.watch(one.query) as watch:
            async for event in watch:
                if one.apply(event) and condition(one.state):
                    return one.state
        raise Error("CLOSED", "the client is closed")

    def tracker(self, *, lease: float | None = None) -> AsyncTracker:
        """Starts a tracker. With a `lease`, a reference expires unless tracked again in time."""
        return AsyncTracker(self._transport, lease)

    def registrar(self, name: str) -> AsyncRegistrar:
        """Starts a registrar with no entries. The name labels it in the gateway's status.

        No other running registrar of this client may have that name.
        """
        _fork.check()
        if (other := self._registrars.get(name)) and not other._task.done():
            raise Error("INVALID_CONFIG", f"a registrar named {name!r} is already running")
        registrar = self._registrars[name] = AsyncRegistrar(self._transport, name)
        return registrar

    def controller(
        self,
        query: Query | str,
        reconcile: AsyncReconcile,
        /,
        *,
        owns: Iterable[Query | str] = (),
        trigger_on: Iterable[str | Sequence[str]] | None = None,
        on_delete: Callable[[Object], Awaitable[object]] | None = None,
        leader_election: LeaderElection | None = None,
        grace_period: float = 25.0,
        workers: int = 4,
        confined: bool = False,
        wait_for_kind: bool = False,
        **fields: Unpack[QueryFields],
    ) -> AsyncController:
        """Makes a controller, which starts on `run`. See `run_controller` for what one does.

        Args:
            owns: Kinds or queries. A change to such an object runs the owners that it names.
            trigger_on: Paths, such as `spec` or `("metadata", "labels", "example.com/tier")`. A
                change elsewhere in an object starts no run, unless it begins the object's deletion.
            on_delete: Gets the last state of an object that was deleted, and not of one that only
                left the query. An exception is retried as one from `reconcile` is.
            leader_election: Run only while this replica holds that Lease.
            grace_period: How many seconds the runs in progress get to finish after `stop`.
            workers: The most runs in progress at once.
            confined: Keeps reads in the object's namespace.
            wait_for_kind: Waits for a kind that is not served yet.
        """
        return AsyncController(
            self._transport,
            as_query(query, fields),
            reconcile,
            owns=owns,
            trigger_on=trigger_on,
            on_delete=on_delete,
            leader_election=leader_election,
            grace_period=grace_period,
            workers=workers,
            confined=confined,
            wait_for_kind=wait_for_kind,
        )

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

        It runs until cancelled or the client is closed. It retries what the gateway refuses, and
        raises an `Error` for a wrong query. `controller` has more options.
        """
        await self.controller(
            query,
            reconcile,
            workers=workers,
            confined=confined,
            wait_for_kind=wait_for_kind,
            **fields,
        ).run()

    async def close(self) -> None:
        """Ends this client's streams and controllers."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
