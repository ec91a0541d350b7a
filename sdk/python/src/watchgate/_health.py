"""A controller's health."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Health:
    """The answer for a probe. It is true if healthy."""

    healthy: bool
    reason: str = ""
    """If unhealthy: `NOT_RUNNING`, `NOT_SYNCED`, `LEASE_UNAVAILABLE` or an `Error.reason`."""
    message: str = ""

    def __bool__(self) -> bool:
        return self.healthy
