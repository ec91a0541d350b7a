"""Why a controller runs `reconcile`, and what changed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ._errors import Error
from ._events import Object

Reason: TypeAlias = Literal["STARTUP", "ADDED", "MODIFIED", "DEPENDENCY", "RETRY", "REQUEUE"]
Path: TypeAlias = tuple[str, ...]

_BOOKKEEPING = {("metadata", "resourceVersion"), ("metadata", "managedFields")}


@dataclass(frozen=True, slots=True)
class Change:
    """One value that differs between two versions of an object. A list counts as one value."""

    path: tuple[str, ...]
    # A Secret's data must not reach a log by way of repr().
    old: Any = field(repr=False)
    """None if it was absent."""
    new: Any = field(repr=False)
    """None if it is absent."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    """What has happened since the object's last successful run in this process."""

    reasons: frozenset[Reason] = frozenset()
    """`STARTUP`: the object existed when the controller started. `ADDED`: it was created or began
    to match. `MODIFIED`: it changed. `DEPENDENCY`: something that it read or owns changed. `RETRY`:
    a run failed or lost a dependency. `REQUEUE`: the delay that `reconcile` returned is over."""
    old: Object | None = field(default=None, repr=False)
    """The object as that run got it, or None if there was none."""
    diff: tuple[Change, ...] = ()
    """From `old` to the object, apart from its resourceVersion and managedFields."""
    dependencies: tuple[Object, ...] = ()
    """The apiVersion, kind, namespace and name of the first 64 dependencies that changed."""


def diff(old: Any, new: Any, path: Path = ()) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from diff(old.get(key), new.get(key), (*path, key))
    elif old != new and path not in _BOOKKEEPING:
        yield Change(path, old, new)


def parse_paths(paths: Iterable[str | Sequence[str]]) -> list[Path]:
    parsed = []
    for path in [paths] if isinstance(paths, str) else paths:
        keys = tuple(path.split(".") if isinstance(path, str) else path)
        is_plain = not isinstance(path, str) or not set(path) & set("[]\\/*, ")
        if not (keys and is_plain and all(key and isinstance(key, str) for key in keys)):
            forms = "'spec.size' or ('metadata', 'labels', 'example.com/tier')"
            raise Error("INVALID_CONFIG", f"trigger_on: {path!r} is not a path like {forms}")
        parsed.append(keys)
    return parsed


def value_at(value: Any, path: Path) -> Any:
    """A path that leads into a list stands for the whole list."""
    for key in path:
        if isinstance(value, dict):
            value = value.get(key)
    return value
