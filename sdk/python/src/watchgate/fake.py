"""Stand-ins for unit tests. They need no gateway."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from . import _blocking, _reads, _stream, _watch
from ._buffer import EventBuffer
from ._cause import Cause
from ._errors import Error
from ._events import Event, Object, ObjectList
from ._query import Query
from ._writes import kind_version

__all__ = ["AsyncReads", "AsyncWatch", "Reads", "Watch"]

_CAPACITY = 1 << 16


class _Feed:
    _buffer: EventBuffer[Event]
    closed = False
    """Whether the code under test has closed the watch."""

    def send(self, event: Event) -> None:
        """Sends any event."""
        if self.closed:
            raise Error("CLOSED", "the watch is closed")
        if len(self._buffer) >= _CAPACITY:
            raise Error("LIMIT_EXCEEDED", f"the watch has {_CAPACITY} unread events")
        self._buffer.put([copy.deepcopy(event)])

    def add(self, object: Object) -> None:
        self.send(Event("ADDED", object))

    def modify(self, object: Object) -> None:
        self.send(Event("MODIFIED", object))

    def delete(self, object: Object) -> None:
        self.send(Event("DELETED", object, cause="DELETED"))

    def synced(self) -> None:
        self.send(Event("SYNCED"))


class AsyncWatch(_Feed, _stream.AsyncStream[Event]):
    """A watch that a test feeds by hand."""

    def __init__(self) -> None:
        self._buffer = EventBuffer()

    def end(self, error: Error | None = None) -> None:
        """Ends the watch, or makes it raise, after its unread events."""
        self._buffer.end(error or StopAsyncIteration())

    async def close(self) -> None:
        self.closed = True
        self._buffer.end(None)


class Watch(_Feed, _blocking.Stream[Event]):
    """A watch that a test feeds by hand, from any thread."""

    def __init__(self) -> None:
        super().__init__(AsyncWatch())
        self._buffer = self._stream._buffer

    def end(self, error: Error | None = None) -> None:
        """Ends the watch, or makes it raise, after its unread events."""
        self._buffer.end(error or StopIteration())

    def close(self) -> None:
        self.closed = True
        self._buffer.end(None)


class AsyncReads(_reads.AsyncReads):
    """Reads for a test of `reconcile`, which answer from a table.

    Args:
        answers: The objects for each query as `reconcile` writes it, or the `Error` to raise.
            Any other query fails the test.
        cause: What `reads.cause` is.

    Attributes:
        written: What was passed to `wrote`.
    """

    def __init__(
        self, answers: Mapping[Query, Iterable[Object] | Error], *, cause: Cause | None = None
    ) -> None:
        self._answers = {q: a if isinstance(a, Error) else [*a] for q, a in answers.items()}
        self._cause = cause or Cause()
        self.written: list[object] = []

    def wrote(self, object: object, /) -> None:
        kind_version(object)
        self.written.append(object)

    async def _read(self, read: _reads.Read[Any], query: Query, fresh: _watch.Freshness) -> Any:
        if (answer := self._answers.get(query)) is None:
            raise AssertionError(f"the fake has no answer for {query!r}")
        if isinstance(answer, Error):
            raise answer
        objects = ObjectList(copy.deepcopy(answer))
        return next(iter(objects), None) if read is _watch.get else objects


class Reads(_blocking.Reads):
    """Reads for a test of `reconcile`, which answer from a table. See `AsyncReads`."""

    def __init__(
        self, answers: Mapping[Query, Iterable[Object] | Error], *, cause: Cause | None = None
    ) -> None:
        reads = AsyncReads(answers, cause=cause)
        super().__init__(reads)
        self.written = reads.written
