"""Watch Kubernetes and write controllers through a Watchgate gateway.

Start with `Client`, or with `AsyncClient` under asyncio. Objects are plain dicts.
"""

from ._blocking import Client, Controller, Reads, Registrar, Stream, Tracker
from ._cause import Cause, Change
from ._client import AsyncClient
from ._controller import AsyncController
from ._election import LeaderElection
from ._errors import Error
from ._events import Condition, Event, Object, ObjectList, Observer, TrackEvent
from ._health import Health
from ._query import Query
from ._reads import AsyncReads
from ._registrar import AsyncRegistrar
from ._settings import SERVICE_ACCOUNT_TOKEN
from ._stream import AsyncStream
from ._tracker import AsyncTracker

__all__ = [
    "SERVICE_ACCOUNT_TOKEN",
    "AsyncClient",
    "AsyncController",
    "AsyncReads",
    "AsyncRegistrar",
    "AsyncStream",
    "AsyncTracker",
    "Cause",
    "Change",
    "Client",
    "Condition",
    "Controller",
    "Error",
    "Event",
    "Health",
    "LeaderElection",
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
