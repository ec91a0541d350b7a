"""The state of one object, for `wait_until`."""

from ._errors import Error
from ._events import Event, Object, Observer
from ._query import Query


class OneObject:
    def __init__(self, query: Query) -> None:
        if not query.name:
            raise Error("INVALID_QUERY", "query.name: is required for one object")
        self.query = query
        self.state: Object | None = None
        self._namespace: str | None = None
        self._synced, self._live = False, True

    def apply(self, event: Event) -> bool:
        """True if the object really has had `state` since the watch began."""
        if event.condition:
            self._live = event.condition.state == "LIVE"
        elif event.type == "SYNCED":
            self._synced = True
        elif event.type == "DELETED":
            self.state = self._namespace = None
        else:
            self._check(Observer.of(event.object).namespace)
            self.state = event.object
        return self._synced and self._live and event.cause != "UNSERVED"

    def _check(self, namespace: str) -> None:
        if namespace and self.query.namespace in ("", "*") and not self.query.namespace_selector:
            raise Error("INVALID_QUERY", "query.namespace: is required, as the kind is namespaced")
        if self._namespace not in (None, namespace):
            message = (
                f"{self.query.name!r} is in both {self._namespace} and {namespace}; choose one"
            )
            raise Error("INVALID_QUERY", message)
        self._namespace = namespace
