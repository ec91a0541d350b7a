"""Watch Kubernetes and write controllers through a Watchgate gateway.

Start with `Client`, or with `AsyncClient` under asyncio. Objects are plain dicts.
"""

from ._blocking import Client, Reads, Registrar, Stream, Tracker
from ._client import AsyncClient
from ._errors import Error
from ._events import Condition, Event, Object, ObjectList, Observer, TrackEvent
from ._query import Query
from ._registrar import AsyncRegistrar
from ._settings import SERVICE_ACCOUNT_TOKEN
from ._stream import AsyncStream
from ._tracker import AsyncReads, AsyncTracker

__all__ = [
    "SERVICE_ACCOUNT_TOKEN",
    "AsyncClient",
    "AsyncReads",
    "AsyncRegistrar",
    "AsyncStream",
    "AsyncTracker",
    "Client",
    "Condition",
    "Error",
    "Event",
    "Object",
    "ObjectList",
    "Observer",
    "Query",
    "Reads",
    "Registrar",
    "Stream",
    "TrackEvent",
    "Tracker",
]
