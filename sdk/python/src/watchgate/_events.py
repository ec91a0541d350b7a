"""What reads return and streams yield."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Self, TypeAlias

from ._errors import Error
from ._query import Query
from .v1 import event_pb2

Object: TypeAlias = dict[str, Any]
"""A Kubernetes object as its JSON has it. Each one is the caller's own to change."""

State: TypeAlias = Literal["PENDING", "LIVE", "STALE"]
DeletionCause: TypeAlias = Literal["DELETED", "UNSELECTED", "INFERRED", "UNSERVED", "MISSING"]
TriggerCause: TypeAlias = Literal["CATCH_UP", "ADDED", "MODIFIED", "DELETED"]

_STATES: dict[int, State] = {
    event_pb2.STATE_PENDING: "PENDING",
    event_pb2.STATE_LIVE: "LIVE",
    event_pb2.STATE_STALE: "STALE",
}


class ObjectList(list[Object]):
    """A list of objects, sorted as the apiserver sorts them."""

    resource_version: str = ""
    """The version of the cluster that the objects are from."""
    stale: bool = False
    """The gateway has lost the apiserver, so the objects may be old."""
    left_out: str = ""
    """A message that names the namespaces of a `namespace_selector` that could not be read."""
    filter_failure: str = ""
    """A message that names the first object on which the `filter` failed, and the cause."""


@dataclass(frozen=True, slots=True)
class Condition:
    """How far a stream can be trusted, until its next condition."""

    state: State
    """`PENDING`: nothing is loaded. `STALE`: the data may be old. Both heal by themselves."""
    reason: str
    """An `Error.reason`. When live: `LOADED`, or `RELISTED` or `RESYNCED` after net differences."""
    message: str = ""

    @property
    def leaves_out_namespaces(self) -> bool:
        """Live, but without the namespaces of a `namespace_selector` that the message names."""
        return self.state == "LIVE" and self.reason in ("FORBIDDEN", "GATEWAY_FORBIDDEN")


def condition_from_wire(wire: event_pb2.Condition) -> Condition | None:
    state = _STATES.get(wire.state)
    return Condition(state, wire.reason, wire.message) if state else None


@dataclass(frozen=True, slots=True)
class Event:
    """One step of a watch.

    An object is `ADDED` only when absent, and `MODIFIED` or `DELETED` only when present, across
    reconnects too. `SYNCED` follows the objects that existed at the start. Only a registrar
    yields `ERROR`, for an entry that is gone; a watch raises instead.
    """

    type: Literal["ADDED", "MODIFIED", "DELETED", "SYNCED", "CONDITION", "ERROR"]
    # A Secret's data must not reach a log by way of repr().
    object: Object = field(default_factory=dict, repr=False)
    """The object's new or last state. Empty in an event that is not about an object."""
    _: KW_ONLY
    cause: DeletionCause | None = None
    """Why it is `DELETED`. Only `DELETED` and `INFERRED` prove that it no longer exists."""
    condition: Condition | None = None
    error: Error | None = None


@dataclass(frozen=True, slots=True)
class Observer:
    """A key that comes back when something it refers to changes: usually what to reconcile."""

    namespace: str
    """The default namespace of its references. May be empty."""
    name: str
    kind: str = ""
    """Free text that keeps apart observers of the same name."""

    @classmethod
    def of(cls, object: Object) -> Self:
        """The observer that stands for an object."""
        metadata = object["metadata"]
        return cls(metadata.get("namespace", ""), metadata["name"], object.get("kind", ""))


@dataclass(frozen=True, slots=True)
class TrackEvent:
    """One step of a tracker.

    `TRIGGER`: reconcile the observer. `EXPIRED` and `ERROR`: the reference is gone, because its
    lease ran out or it was rejected. `CONDITION`: the reference's health has changed or, with no
    observer, that of the connection.
    """

    type: Literal["TRIGGER", "EXPIRED", "ERROR", "CONDITION"]
    observer: Observer | None = None
    references: tuple[Query, ...] = ()
    """The references that this is about, as they were tracked."""
    _: KW_ONLY
    cause: TriggerCause | None = None
    """`CATCH_UP` means that anything may have changed unseen, as when a reference is new."""
    object: Object = field(default_factory=dict)
    """What triggered: only its apiVersion, kind, namespace and name."""
    resource_version: str = ""
    """As a read's `min_resource_version`, it makes the read at least as new as the trigger."""
    condition: Condition | None = None
    error: Error | None = None
