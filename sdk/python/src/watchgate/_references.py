"""A tracker's acknowledged references, and the versions that its triggers carried."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ._bidi import Rejections
from ._buffer import MergingBuffer
from ._errors import Error
from ._events import Condition, Observer, TrackEvent, TriggerCause, condition_from_wire
from ._query import Query, from_wire, to_wire
from .v1 import track_pb2
from .v1.ack_pb2 import MODE_ADD, MODE_REMOVE, MODE_REPLACE, Ack, Mode
from .v1.event_pb2 import STATE_FAILED
from .v1.track_pb2 import TrackRequest

_SPLIT_AT_BYTES = 2 << 20
# Counting each as at least this big keeps a request under the limit of 120,000 items.
_MIN_REFERENCE_BYTES = 18
_CAUSES: dict[int, TriggerCause] = {
    track_pb2.TRIGGER_CAUSE_ADDED: "ADDED",
    track_pb2.TRIGGER_CAUSE_MODIFIED: "MODIFIED",
    track_pb2.TRIGGER_CAUSE_DELETED: "DELETED",
}


def requests(
    observer: Observer,
    mode: "Mode.ValueType",
    references: Iterable[Query],
    lease: float,
    *,
    allow_whole_kind: bool = False,
    etag: str = "",
) -> list[TrackRequest]:
    """As many requests as it takes to stay under the size limit."""
    key = track_pb2.Observer(namespace=observer.namespace, name=observer.name, kind=observer.kind)
    parts, size = [TrackRequest(observer=key, mode=mode)], 0
    for wire in map(to_wire, references):
        if size >= _SPLIT_AT_BYTES:
            parts.append(TrackRequest(observer=key, mode=mode))
            size = 0
        parts[-1].references.append(wire)
        size += max(wire.ByteSize(), _MIN_REFERENCE_BYTES)
    for part in parts:
        part.allow_whole_kind, part.etag = allow_whole_kind, etag
        if lease < math.inf:
            part.lease.FromNanoseconds(math.ceil(lease * 1e9))
    return parts


def newest(*versions: str) -> str:
    # Decimal numbers compare by length first. Anything else wins, for the gateway to reject.
    return max(versions, key=lambda v: (bool(v.strip("0123456789")), len(v), v))


class _Versions(NamedTuple):
    """The highest and the latest resourceVersion that triggers of one kind have carried.

    They differ after a failover to a lagging replica, or after etcd was restored.
    """

    highest: str = ""
    last: str = ""


@dataclass
class _Held:
    expiries: dict[Query, float] = field(default_factory=dict)
    # Keyed by the kind as the caller wrote it: `cm` and `configmaps` differ.
    versions: dict[tuple[str, str, str], _Versions] = field(default_factory=dict)


class References:
    method = "Track"

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.buffer = MergingBuffer()
        self._clock = clock
        self._observers: dict[Observer, _Held] = {}
        self._disconnected = False

    def of(self, observer: Observer) -> set[Query]:
        return set(self._observers.get(observer, _Held()).expiries)

    def has(self, observer: Observer, reference: Query) -> bool:
        return observer in self._observers and reference in self._observers[observer].expiries

    def version_for(self, observer: Observer, query: Query) -> str:
        """The version that a read must reach to be as new as the observer's triggers."""
        held = self._observers.get(observer, _Held())
        return held.versions.get(_kind(query), _Versions()).highest

    def fall_back_to_last_version(self, observer: Observer, query: Query) -> None:
        """Forgets the highest version, which a restored cluster may never reach."""
        held = self._observers.get(observer, _Held())
        if versions := held.versions.get(_kind(query)):
            held.versions[_kind(query)] = _Versions(versions.last, versions.last)

    def restore(self) -> list[TrackRequest]:
        """Each reference gets what is left of its lease, so that a reconnect renews nothing."""
        now, restoring = self._clock(), []
        for observer, held in list(self._observers.items()):
            by_lease = defaultdict(list)
            for reference, expiry in list(held.expiries.items()):
                if expiry > now:
                    by_lease[expiry - now].append(reference)
                else:
                    self._lose(observer, reference)
            for lease, references in by_lease.items():
                restoring += requests(observer, MODE_ADD, references, lease, allow_whole_kind=True)
        if self._disconnected and not restoring:
            # It changes nothing, but its Ack shows the connection live before a heartbeat would.
            return requests(Observer("", "ping"), MODE_ADD, [], math.inf)
        return restoring

    def receive(
        self, response: track_pb2.TrackResponse, acknowledge: Callable[[Ack], None]
    ) -> None:
        if self._disconnected:
            self._report_connection(Condition("LIVE", "LOADED", "reconnected"))
        for event in response.events:
            match event.WhichOneof("event"):
                case "ack":
                    acknowledge(event.ack)
                case "trigger":
                    self._take_trigger(event.trigger)
                case "expired":
                    expiry = event.expired
                    self._lose(_observer(expiry.observer), from_wire(expiry.reference))
                case "condition":
                    self._take_condition(event.condition)

    def apply(self, request: TrackRequest, rejections: Rejections, restoring: bool) -> None:
        observer, references = _observer(request.observer), list(map(from_wire, request.references))
        if restoring:
            for index, error in rejections.items():
                self._lose(observer, references[index], error)
            return
        lease = request.lease.ToNanoseconds() / 1e9 if request.HasField("lease") else math.inf
        expiry = self._clock() + lease
        held = self._observers.setdefault(observer, _Held())
        if request.mode == MODE_REPLACE:
            held.expiries = {}
            if not references:
                self.buffer.forget(observer)
        for index, reference in enumerate(references):
            if index in rejections or request.mode == MODE_REMOVE:
                held.expiries.pop(reference, None)
            else:
                held.expiries[reference] = expiry
        if not held.expiries:
            del self._observers[observer]

    def drop_held(self) -> bool:
        return False

    def disconnect(self, error: Error) -> None:
        if not self._disconnected:
            self._report_connection(Condition("STALE", error.reason, error.message))

    def clear(self) -> None:
        self._observers = {}

    def _report_connection(self, condition: Condition) -> None:
        self._disconnected = condition.state != "LIVE"
        self.buffer.put([TrackEvent("CONDITION", condition=condition)])

    def _take_trigger(self, trigger: track_pb2.Trigger) -> None:
        observer, references = (
            _observer(trigger.observer),
            tuple(map(from_wire, trigger.references)),
        )
        for reference in references:
            self._note_version(observer, reference, trigger.resource_version)
        changed = trigger.object
        metadata = {"namespace": changed.namespace, "name": changed.name}
        event = TrackEvent(
            "TRIGGER",
            observer,
            references,
            cause=_CAUSES.get(trigger.cause, "CATCH_UP"),
            object={"apiVersion": changed.api_version, "kind": changed.kind, "metadata": metadata},
            resource_version=trigger.resource_version,
        )
        self.buffer.put([event])

    def _take_condition(self, news: track_pb2.ReferenceCondition) -> None:
        observer, reference = _observer(news.observer), from_wire(news.reference)
        if news.condition.state == STATE_FAILED:
            self._lose(observer, reference, Error(news.condition.reason, news.condition.message))
            return
        if news.resource_version:
            self._note_version(observer, reference, news.resource_version)
        if news.condition.reason == "RELISTED":
            self.fall_back_to_last_version(observer, reference)
        if news.condition.reason == "UNCHANGED":
            return
        if condition := condition_from_wire(news.condition):
            self.buffer.put([TrackEvent("CONDITION", observer, (reference,), condition=condition)])

    def _note_version(self, observer: Observer, reference: Query, version: str) -> None:
        if held := self._observers.get(observer):
            highest = newest(self.version_for(observer, reference), version)
            held.versions[_kind(reference)] = _Versions(highest, version)

    def _lose(self, observer: Observer, reference: Query, error: Error | None = None) -> None:
        if held := self._observers.get(observer):
            held.expiries.pop(reference, None)
            if not held.expiries:
                del self._observers[observer]
        event = TrackEvent("ERROR" if error else "EXPIRED", observer, (reference,), error=error)
        self.buffer.put([event])


def _observer(wire: track_pb2.Observer) -> Observer:
    return Observer(wire.namespace, wire.name, wire.kind)


def _kind(query: Query) -> tuple[str, str, str]:
    return query.api_version, query.kind, query.resource
