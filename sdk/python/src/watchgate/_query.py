"""Queries, and their form on the wire."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from typing import Literal, TypeAlias, TypedDict

from ._errors import Error
from .v1 import query_pb2

View: TypeAlias = Literal["full", "no-managed-fields", "metadata"]

_VIEWS: dict[View, "query_pb2.View.ValueType"] = {
    "full": query_pb2.VIEW_UNSPECIFIED,
    "no-managed-fields": query_pb2.VIEW_NO_MANAGED_FIELDS,
    "metadata": query_pb2.VIEW_METADATA,
}
_VIEW_NAMES = {number: name for name, number in _VIEWS.items()}
_TEXTS = (
    "resource",
    "api_version",
    "kind",
    "namespace",
    "namespace_selector",
    "name",
    "owner_uid",
    "label_selector",
    "field_selector",
    "filter",
)


@dataclass(frozen=True, slots=True)
class Query:
    """Selects objects of one kind. The gateway checks it, and lists every invalid field."""

    resource: str = ""
    """The kind as kubectl takes it: `deploy`, `deployments.v1.apps`."""
    _: KW_ONLY
    api_version: str = ""
    """With `kind`, and instead of `resource`: the kind as a manifest has it."""
    kind: str = ""
    namespace: str = ""
    """`*` is all of them. So is none, except in a reference, where that is the observer's."""
    namespaces: InitVar[Collection[str] | None] = None
    """Several, instead of `namespace`, which then holds them. An empty list is an error."""
    namespace_selector: str = ""
    """Instead of either: a label selector on namespaces, followed as they come and go."""
    name: str = ""
    owner_uid: str = ""
    """Only objects that have an ownerReference to this UID."""
    label_selector: str = ""
    field_selector: str = ""
    filter: str = ""
    """A CEL expression, such as `object.spec.replicas > 3`."""
    view: View = "full"
    fields: Sequence[str] = ()
    """Keep only these paths, such as `status.phase`, and get events only for changes to them."""
    shard: tuple[int, int] | None = None
    """`(index, count)`: one of `count` disjoint parts of the objects."""

    # The default is for subclasses that call this without arguments.
    def __post_init__(self, namespaces: Collection[str] | None = None) -> None:  # noqa: RUF033
        if namespaces is not None:
            if self.namespace:
                raise Error("INVALID_QUERY", "namespaces: cannot go together with namespace")
            object.__setattr__(self, "namespace", _joined(namespaces))
        paths = (self.fields,) if isinstance(self.fields, str) else tuple(self.fields)
        object.__setattr__(self, "fields", paths)
        texts = [(name, getattr(self, name)) for name in _TEXTS] + [("fields", p) for p in paths]
        for name, text in texts:
            if not isinstance(text, str):
                raise TypeError(f"{name} takes a str, not {type(text).__name__}")
        if self.view not in _VIEWS:
            raise Error("INVALID_QUERY", f"view: {self.view!r} is none of {', '.join(_VIEWS)}")
        if self.shard is not None:
            object.__setattr__(self, "shard", tuple(self.shard))
            if len(self.shard) != 2 or not 0 <= self.shard[0] < self.shard[1] < 2**32:
                raise Error("INVALID_QUERY", "shard: needs (index, count) with 0 <= index < count")

    def __repr__(self) -> str:
        plain = Query()
        given = (name for name in self.__slots__ if getattr(self, name) != getattr(plain, name))
        return f"Query({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


class QueryFields(TypedDict, total=False):
    """The keywords of `Query`, which calls that take one query take too."""

    api_version: str
    kind: str
    namespace: str
    namespaces: Collection[str] | None
    namespace_selector: str
    name: str
    owner_uid: str
    label_selector: str
    field_selector: str
    filter: str
    view: View
    fields: Sequence[str]
    shard: tuple[int, int] | None


def _joined(namespaces: Collection[str]) -> str:
    """The list as the wire has it. It never selects more than it names."""
    names = [namespaces] if isinstance(namespaces, str) else list(namespaces)
    if not names:
        raise Error("INVALID_QUERY", "namespaces: the list is empty")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"namespaces takes items of str, not {type(name).__name__}")
        if name.strip() in ("", "*") or "," in name:
            raise Error("INVALID_QUERY", f"namespaces: {name!r} is not the name of one namespace")
    return ",".join(sorted(set(names)))


def as_query(query: Query | str, fields: QueryFields | None = None) -> Query:
    if isinstance(query, Query):
        return replace(query, **fields) if fields else query
    return Query(query, **(fields or {}))


def in_namespace(query: Query, namespace: str) -> Query:
    return replace(query, namespace=namespace, namespace_selector="")


def to_wire(query: Query) -> query_pb2.Query:
    shard = query.shard and query_pb2.Shard(index=query.shard[0], count=query.shard[1])
    texts = {name: getattr(query, name) for name in _TEXTS}
    return query_pb2.Query(view=_VIEWS[query.view], fields=query.fields, shard=shard, **texts)


def from_wire(wire: query_pb2.Query) -> Query:
    shard = (wire.shard.index, wire.shard.count) if wire.HasField("shard") else None
    texts = {name: getattr(wire, name) for name in _TEXTS}
    return Query(view=_VIEW_NAMES[wire.view], fields=wire.fields, shard=shard, **texts)
