"""A controller's objects, and what has happened to each since its last run. It does no I/O."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ._cause import Cause, Reason, diff, parse_paths, value_at
from ._events import Event, Object, Observer
from ._transport import log

_MAX_DEPENDENCIES = 64
_MAX_DELETIONS_PER_NAME = 64


@dataclass(slots=True)
class _Entry:
    # As JSON, so that each run gets a copy of its own.
    text: str
    reasons: set[Reason]
    reconciled_text: str | None = None
    dependencies: list[Object] = field(default_factory=list)

    def note(self, reasons: Iterable[Reason], dependencies: Iterable[Object]) -> None:
        self.reasons.update(reasons)
        for dependency in dependencies:
            if len(self.dependencies) < _MAX_DEPENDENCIES and dependency not in self.dependencies:
                self.dependencies.append(dependency)


class Deletion(NamedTuple):
    text: str
    uid: str
    certain: bool
    """False if the object was only missing from a snapshot, and so may have left the query."""
    seen_at: float


class Store:
    def __init__(
        self, trigger_on: Iterable[str | Sequence[str]] | None, keep_deletions: bool
    ) -> None:
        self._paths = None
        if trigger_on is not None:
            # A finalizer's owner must always hear that the deletion has begun.
            self._paths = [*parse_paths(trigger_on), ("metadata", "deletionTimestamp")]
        self._keep_deletions = keep_deletions
        self._entries: dict[Observer, _Entry] = {}
        self._deletions: dict[Observer, list[Deletion]] = {}

    def __contains__(self, key: Observer) -> bool:
        return key in self._entries

    def apply(self, key: Observer, event: Event, synced: bool) -> bool:
        """True if the event calls for a run."""
        text, uid = json.dumps(event.object), event.object["metadata"].get("uid", "")
        if event.type == "ADDED":
            self._entries[key] = _Entry(text, {"ADDED" if synced else "STARTUP"})
            self.drop_deletion(key, uid)
        elif event.type == "MODIFIED":
            entry = self._entries[key]
            before, entry.text = entry.text, text
            if self._paths:
                old = json.loads(before)
                if all(value_at(old, path) == value_at(event.object, path) for path in self._paths):
                    return False
            entry.reasons.add("MODIFIED")
        else:
            del self._entries[key]
            if self._keep_deletions and event.cause in ("DELETED", "INFERRED", "MISSING"):
                deletions = self._deletions.setdefault(key, [])
                deletions.append(Deletion(text, uid, event.cause != "MISSING", time.monotonic()))
                if len(deletions) > _MAX_DELETIONS_PER_NAME:
                    log.warning("on_delete is too far behind, and skips a deletion of %r", key)
                    del deletions[0]
        return True

    def note(self, key: Observer, reason: Reason, *dependencies: Object) -> None:
        if entry := self._entries.get(key):
            entry.note([reason], dependencies)

    def next_deletion(self, key: Observer) -> Deletion | None:
        return next(iter(self._deletions.get(key, ())), None)

    def drop_deletion(self, key: Observer, uid: str) -> None:
        if others := [other for other in self._deletions.pop(key, ()) if other.uid != uid]:
            self._deletions[key] = others

    @contextmanager
    def running(self, key: Observer) -> Iterator[tuple[Object, Cause]]:
        """One run. If it raises, its cause carries over to the next."""
        entry = self._entries[key]
        text, reasons, dependencies = entry.text, entry.reasons, entry.dependencies
        entry.reasons, entry.dependencies = set(), []
        old = json.loads(entry.reconciled_text) if entry.reconciled_text else None
        changed = old and entry.reconciled_text != text
        cause = Cause(
            reasons=frozenset(reasons or ["REQUEUE"]),
            old=old,
            diff=tuple(diff(old, json.loads(text))) if changed else (),
            dependencies=tuple(dependencies),
        )
        try:
            yield json.loads(text), cause
        except Exception:
            entry.note([*cause.reasons, "RETRY"], dependencies)
            raise
        entry.reconciled_text = text
