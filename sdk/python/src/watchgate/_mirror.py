"""Diffs each new snapshot against what was delivered, so that callers see only real changes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ._errors import Error
from ._events import Condition, DeletionCause, Event, Object, condition_from_wire
from ._query import Query
from ._resync import Resync
from .v1 import event_pb2

_CAUSES: dict[int, DeletionCause] = {
    event_pb2.DELETION_CAUSE_DELETED: "DELETED",
    event_pb2.DELETION_CAUSE_UNSELECTED: "UNSELECTED",
    event_pb2.DELETION_CAUSE_INFERRED: "INFERRED",
    event_pb2.DELETION_CAUSE_UNSERVED: "UNSERVED",
}
_RESYNCED = Condition("LIVE", "RESYNCED", "took a new snapshot and sent the differences")


class Fragments(list[str]):
    def complete(self, wire: event_pb2.KubeObject) -> str:
        """The object's JSON, which uses up the pieces that came ahead of it."""
        text = "".join(self) or wire.json
        self.clear()
        return text


class _Held(NamedTuple):
    uid: str
    # As text, it is smaller than a dict and safe from the caller's changes.
    text: str
    fingerprint: int


class Mirror:
    """A local copy of the objects delivered for one query, and the cursor to resume from."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self.cursor = ""
        self.was_served = False
        self.resync = Resync()
        self._held: dict[tuple[str, str], _Held] = {}
        # During a snapshot: the cached keys that it has not included yet.
        self._unseen: set[tuple[str, str]] | None = None
        # The fingerprints that the current snapshot has kept so far.
        self._kept: set[int] = set()
        self._fragments = Fragments()
        self._loaded = False
        # The last condition delivered to the caller, or None if that was LIVE and complete.
        self._unhealthy: Condition | None = None
        self._gateway_unhealthy = False
        # The gateway's last condition on this connection, if it left out namespaces.
        self._left_out: Condition | None = None
        # A snapshot was diffed, and the caller has not had the reason RESYNCED yet.
        self._resync_unreported = False

    def fingerprints(self) -> list[int]:
        """The `held` of the next request."""
        return self.resync.held(held.fingerprint for held in self._held.values())

    def apply(self, events: Iterable[event_pb2.Event], cursor: str) -> list[Event]:
        self.resync.accepted()
        changes = [change for event in events for change in self._apply(event)]
        self.cursor = cursor
        return changes

    def disconnect(self, error: Error) -> list[Event]:
        self._forget_stream()
        return list(self._report(Condition("PENDING", error.reason, error.message)))

    def switch_to(self, query: Query) -> None:
        """Changes the query. Its snapshot is diffed against the old query's objects."""
        self._forget_stream()
        self.query, self.cursor, self._loaded = query, "", False

    def _forget_stream(self) -> None:
        self._unseen, self._gateway_unhealthy, self._left_out = None, False, None
        self._fragments.clear()

    def _apply(self, event: event_pb2.Event) -> Iterator[Event]:
        match event.WhichOneof("event"):
            case "added":
                yield from self._put(event.added)
            case "modified":
                yield from self._put(event.modified)
            case "deleted":
                last = event.deleted.object
                text = self._fragments.complete(last)
                if self._held.pop((last.namespace, last.name), None):
                    yield _deletion(text, _CAUSES.get(event.deleted.cause, "MISSING"))
            case "fragment":
                self._fragments.append(event.fragment.json)
            case "snapshot":
                self._unseen, self._kept, self.was_served = set(self._held), set(), True
                self._fragments.clear()
            case "kept":
                self._kept.update(event.kept.fingerprints)
            case "synced":
                yield from self._sync()
            case "condition" if condition := condition_from_wire(event.condition):
                self._gateway_unhealthy = condition.state != "LIVE"
                self._left_out = condition if condition.leaves_out_namespaces else None
                # LIVE is held back during a snapshot, whose deletions are only known at `synced`.
                if self._gateway_unhealthy or self._unseen is None:
                    yield from self._report(condition)

    def _put(self, wire: event_pb2.KubeObject) -> Iterator[Event]:
        key = (wire.namespace, wire.name)
        new = _Held(wire.uid, self._fragments.complete(wire), wire.fingerprint)
        old, self._held[key] = self._held.get(key), new
        if self._unseen:
            self._unseen.discard(key)
        if old and old.uid != new.uid:
            # Before the first sync it may be left from a query of another kind, and still exist.
            yield _deletion(old.text, "INFERRED" if self._loaded else "MISSING")
            old = None
        if not old:
            yield Event("ADDED", json.loads(new.text))
        elif self._differ(old.text, new.text):
            yield Event("MODIFIED", json.loads(new.text))

    def _differ(self, old: str, new: str) -> bool:
        if old == new:
            return False
        # With a view or fields, the gateway sends no event when only the resourceVersion changes,
        # so a snapshot must not yield one either.
        if self._unseen is not None and (self.query.fields or self.query.view != "full"):
            return _unversioned(old) != _unversioned(new)
        return True

    def _sync(self) -> Iterator[Event]:
        unseen, kept, self._unseen, self._kept = self._unseen, self._kept, None, set()
        held = self._held
        missing = [key for key in unseen or () if key in held and held[key].fingerprint not in kept]
        yield from self._remove(missing, "MISSING")
        self._resync_unreported |= unseen is not None and self._loaded
        if self._left_out:
            yield from self._report(self._left_out)
        elif not self._gateway_unhealthy and (self._unhealthy or self._resync_unreported):
            yield from self._report(Condition("LIVE", "LOADED", "following the cluster"))
        if not self._loaded:
            self._loaded = True
            yield Event("SYNCED")

    def _report(self, condition: Condition) -> Iterator[Event]:
        left_out = condition.leaves_out_namespaces
        if left_out and self._resync_unreported:
            yield from self._report(_RESYNCED)
        unserved = condition.reason == "UNKNOWN_KIND"
        # A replica that has not loaded the kind says PENDING, but the caller has data: it is STALE.
        if condition.state == "PENDING" and self._loaded and not unserved:
            condition = replace(condition, state="STALE")
        if condition.state == "LIVE" and self._resync_unreported:
            self._resync_unreported = False
            if condition.reason == "LOADED":
                condition = _RESYNCED
        last = self._unhealthy
        repeats = last and (last.state, last.reason) == (condition.state, condition.reason)
        if not repeats or (left_out and last != condition):
            self._unhealthy = condition if condition.state != "LIVE" or left_out else None
            yield Event("CONDITION", condition=condition)
        if unserved:
            self._loaded = False
            yield from self._remove(self._held, "UNSERVED")

    def _remove(self, keys: Iterable[tuple[str, str]], cause: DeletionCause) -> Iterator[Event]:
        for key in sorted(keys):
            if held := self._held.pop(key, None):
                yield _deletion(held.text, cause)


def _deletion(text: str, cause: DeletionCause) -> Event:
    return Event("DELETED", json.loads(text), cause=cause)


def _unversioned(text: str) -> str:
    parsed: Object = json.loads(text)
    parsed["metadata"].pop("resourceVersion", None)
    # Compared as dicts, true and 1 would be equal.
    return json.dumps(parsed, sort_keys=True)
