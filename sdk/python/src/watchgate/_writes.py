"""The versions of what observers wrote, which their reads must reach."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from ._errors import Error
from ._events import Observer
from .v1.watch_service_pb2 import KindVersion

_MAX_KINDS = 64
MAX_CACHE_LAG = 60.0
"""A version that a gateway has not reached after this many seconds may be from before a restore."""


class Writes:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By observer, then by group and kind, both oldest first. Each has the time of recording.
        self._observers: dict[Observer, dict[tuple[str, str], tuple[KindVersion, float]]] = {}

    def of(self, observer: Observer) -> list[KindVersion]:
        return [written for written, _ in self._observers.get(observer, {}).values()]

    def record(self, observer: Observer, written: KindVersion) -> None:
        kinds = self._observers[observer] = self._observers.pop(observer, {})
        kind = written.api_version.rpartition("/")[0], written.kind
        if kind in kinds and int(kinds[kind][0].resource_version) >= int(written.resource_version):
            return
        kinds.pop(kind, None)
        kinds[kind] = written, self._clock()
        if len(kinds) > _MAX_KINDS:
            del kinds[next(iter(kinds))]

    def drop_old(self, observer: Observer) -> None:
        kinds = self._observers.get(observer, {})
        for kind, (_, recorded) in list(kinds.items()):
            if self._clock() - recorded > MAX_CACHE_LAG:
                del kinds[kind]

    def expire(self, lease: float) -> None:
        """With a lease, nothing else says that an observer is gone."""
        oldest_kept = self._clock() - lease - MAX_CACHE_LAG
        while first := next(iter(self._observers.items()), None):
            if any(recorded >= oldest_kept for _, recorded in first[1].values()):
                return
            del self._observers[first[0]]

    def forget(self, observer: Observer) -> None:
        self._observers.pop(observer, None)


def kind_version(object: Any) -> KindVersion:
    """Takes a dict, or a model of a Kubernetes client, whose attributes may be in snake case."""
    api_version = _member(object, "apiVersion") or _member(object, "api_version")
    kind, metadata = _member(object, "kind"), _member(object, "metadata")
    version = _member(metadata, "resourceVersion") or _member(metadata, "resource_version")
    if not (isinstance(version, str) and version.isdecimal()):
        message = "wrote: the object has no metadata.resourceVersion; pass the apiserver's answer"
        raise Error("INVALID_QUERY", message)
    if not (api_version and kind):
        raise Error("INVALID_QUERY", "wrote: the object needs an apiVersion and a kind")
    return KindVersion(api_version=api_version, kind=kind, resource_version=version)


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
