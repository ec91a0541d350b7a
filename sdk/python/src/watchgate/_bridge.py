"""Passes work between blocking callers and one event loop in the background."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from . import _fork

T = TypeVar("T")

_starting = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def _background_loop() -> asyncio.AbstractEventLoop:
    global _loop
    _fork.mark_used()
    with _starting:
        if not _loop:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="watchgate", daemon=True).start()
        return _loop


def wait_interruptibly(wait_for: Callable[[float], object], timeout: float | None) -> None:
    """Calls `wait_for(seconds)` until it is true, or raises `TimeoutError`.

    A signal that the kernel gives to another thread does not wake the main one, which alone runs
    Python's handlers. So no single wait is long.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not wait_for(max(0, min(deadline - time.monotonic(), 0.5))):
        if time.monotonic() >= deadline:
            raise TimeoutError


def run(work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
    """The caller waits on a plain lock, which Ctrl-C interrupts. That cancels the work."""
    if _fork.inherited:
        work.close()
    future = asyncio.run_coroutine_threadsafe(work, _background_loop())
    try:
        wait_interruptibly(lambda seconds: wait([future], seconds).done, timeout)
        return future.result()
    except _Exit as carrier:
        raise carrier.args[0] from None
    finally:
        future.cancel()


def call(function: Callable[[], T]) -> T:
    """Calls a function that needs a running loop."""

    async def work() -> T:
        return function()

    return run(work())


async def in_thread(function: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, but the program's exit does not wait for the function."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except StopIteration as error:
                # An asyncio future cannot carry this one, and would never complete.
                wrapped = RuntimeError("the function raised StopIteration")
                wrapped.__cause__ = error
                future.set_exception(wrapped)
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:
                future.set_exception(_Exit(error))

    threading.Thread(target=work, name="watchgate-reconcile", daemon=True).start()
    return await asyncio.wrap_future(future)


class _Exit(BaseException):
    """Carries a `SystemExit` to the caller of `run`. Bare, it would stop the shared loop."""
