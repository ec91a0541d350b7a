"""Tells a new stream what the client holds, so that its snapshot brings only the other objects."""

from collections.abc import Iterable
from itertools import islice
from typing import Literal

# At 8 bytes each, these leave room for a query in a request of 4 MiB.
MAX_HELD = 500_000


class Resync:
    """What has become of the last request's `held`, until its stream has an event."""

    def __init__(self) -> None:
        self._state: Literal["idle", "sent", "refused"] = "idle"

    def held(self, fingerprints: Iterable[int]) -> list[int]:
        """The `held` of the next request. Objects that it leaves out are sent again."""
        if self._state == "refused":
            return []
        # An older gateway sends none.
        held = list(islice(filter(None, fingerprints), MAX_HELD))
        self._state = "sent" if held else "idle"
        return held

    def drop_held(self) -> bool:
        """A call was over a limit. True if `held` may be why; the next request then has none."""
        if was_sent := self._state == "sent":
            self._state = "refused"
        return was_sent

    def accepted(self) -> None:
        self._state = "idle"
