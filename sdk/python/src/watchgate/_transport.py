"""The connection to a gateway, and its replacement when it fails."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn, TypeVar

import grpc

from . import _fork
from ._address import Address
from ._errors import Error, from_status
from ._retry import Retry
from ._settings import Settings
from .v1.watch_service_pb2_grpc import WatchServiceStub

# The gateway sends something every 15 seconds.
HEARTBEAT_TIMEOUT = 25.0
# The gateway sends its response headers before it loads any data, so they come quickly.
OPEN_TIMEOUT = 10.0

_CHANNEL_OPTIONS = (
    # With the shared pool, a new channel would be handed the dead connection that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
    # Spreads clients over the addresses of a DNS name.
    ("grpc.service_config", '{"loadBalancingConfig":[{"pick_first":{"shuffleAddressList":true}}]}'),
    ("grpc.service_config_disable_resolution", 1),
    # Despite its name, the time allowed for connecting.
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    # An error that lists every bad field can be long.
    ("grpc.max_metadata_size", 1 << 20),
    # For a Get of any size. grpcio has no such limit per call.
    ("grpc.max_receive_message_length", 65 << 20),
)

log = logging.getLogger("watchgate")
T = TypeVar("T")


class _Connection:
    def __init__(self, address: Address, settings: Settings) -> None:
        options: list[tuple[str, object]] = list(_CHANNEL_OPTIONS)
        if address.target.startswith("unix:"):
            options.append(("grpc.default_authority", "localhost"))
        self.channel = (
            grpc.aio.secure_channel(address.target, settings.tls_credentials(), options)
            if address.tls
            else grpc.aio.insecure_channel(address.target, options)
        )
        self.stub = WatchServiceStub(self.channel)
        self.address = address.text
        self.calls = 0


class _EndedError(Exception):
    """A stream ended unexpectedly."""


async def receive(call: grpc.aio.UnaryStreamCall[Any, T] | grpc.aio.StreamStreamCall[Any, T]) -> T:
    """The next response. The timeout runs only here, so a slow reader does not trip it."""
    async with asyncio.timeout(HEARTBEAT_TIMEOUT):
        response: Any = await call.read()
    if response is grpc.aio.EOF:
        raise _EndedError
    return response  # type: ignore[no-any-return]


async def finish(call: grpc.aio.UnaryStreamCall[Any, Any]) -> None:
    """Reads a finished stream to EOF, so that it closes without an RST_STREAM."""
    with suppress(TimeoutError, grpc.aio.AioRpcError):
        async with asyncio.timeout(OPEN_TIMEOUT):
            await call.read()


class Transport:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._current: _Connection | None = None
        self._failovers = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    @asynccontextmanager
    async def call(
        self,
        method: str,
        *request: object,
        limit: float = 0,
        drop_held: Callable[[], bool] = lambda: False,
    ) -> AsyncIterator[Any]:
        """Makes one call. Whatever goes wrong with it inside the block is raised as an `Error`.

        An error about a limit is worth retrying if `drop_held` makes the next request smaller.
        """
        self._check_open()
        await self._settings.refresh()
        connection = self._connect()
        call = getattr(connection.stub, method)(*request, metadata=self._settings.metadata())
        connection.calls += 1
        try:
            async with asyncio.timeout(limit or OPEN_TIMEOUT):
                await call.initial_metadata()
            yield call
        except (grpc.aio.AioRpcError, TimeoutError, _EndedError) as cause:
            error = _explain(cause, connection.address)
            if _is_over_limit(cause) and drop_held():
                error.retry_after = error.retry_after or 0.0
            # Another replica may do better, and only a new connection presents a renewed
            # certificate. Streams that still work stay where they are.
            move_on = error.retry_after is not None or error.reason == "UNAUTHENTICATED"
            if error.reason == "UNAUTHENTICATED":
                self._settings.expire()
            if move_on and connection is self._current:
                self._current = None
                self._failovers += 1
            raise error from None
        finally:
            call.cancel()
            connection.calls -= 1
            await self._close_if_unused(connection)

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Tries each address, and twice more."""
        retry = Retry()
        for _ in range(len(self._settings.addresses) + 1):
            try:
                return await attempt()
            except Error as error:
                await asyncio.sleep(retry.delay_after(error))
        return await attempt()

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Starts a task that ends with the client."""
        self._check_open()
        task = asyncio.get_running_loop().create_task(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        self._closed = True
        if _fork.inherited:
            return
        connection, self._current = self._current, None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if connection:
            await self._close_if_unused(connection)

    def _check_open(self) -> None:
        _fork.mark_used()
        if self._closed:
            raise Error("CLOSED", "the client is closed")

    def _connect(self) -> _Connection:
        self._check_open()
        if not self._current:
            addresses = self._settings.addresses
            self._current = _Connection(addresses[self._failovers % len(addresses)], self._settings)
        return self._current

    async def _close_if_unused(self, connection: _Connection) -> None:
        if connection is not self._current and not connection.calls:
            await connection.channel.close(None)


async def keep_connected(
    attempt: Callable[[Retry], Awaitable[NoReturn]],
    lost: Callable[[Error], None],
    retry_refusals: bool,
) -> NoReturn:
    """Runs one stream after another, until a permanent error."""
    retry = Retry(retry_refusals)
    while True:
        try:
            await attempt(retry)
        except Error as error:
            delay = retry.delay_after(error)
            log.debug("reconnecting in %.2f s after %r", delay, error)
            lost(error)
        await asyncio.sleep(delay)


def _is_over_limit(cause: Exception) -> bool:
    exhausted = grpc.StatusCode.RESOURCE_EXHAUSTED
    return isinstance(cause, grpc.aio.AioRpcError) and cause.code() == exhausted


def _explain(cause: Exception, address: str) -> Error:
    if isinstance(cause, grpc.aio.AioRpcError):
        return from_status(cause, address)
    how = "went silent" if isinstance(cause, TimeoutError) else "ended the stream"
    return Error("DISCONNECTED", f"lost the gateway at {address}: it {how}")
