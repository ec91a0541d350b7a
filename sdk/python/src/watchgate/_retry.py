"""When to try again."""

import random
import time

from ._errors import REFUSALS, Error

# An attempt that lasted this many seconds resets the backoff.
_STABLE_AFTER = 2.0


def backoff(failures: int, maximum: float) -> float:
    """Seconds to wait after that many earlier failures: doubling from 50 ms, with jitter."""
    return min(0.05 * (1 << min(failures, 30)), maximum) * random.uniform(0.5, 1.0)


def refusal_backoff(failures: int) -> float:
    """As `backoff`, from about half a second to 30."""
    return backoff(failures + 4, maximum=30.0)


class Retry:
    def __init__(self, retry_refusals: bool = False) -> None:
        self._retry_refusals = retry_refusals
        self._failures = 0
        self._attempt_began = time.monotonic()
        self._token_refused = False

    def worked(self) -> None:
        self._token_refused = False

    def delay_after(self, error: Error) -> float:
        """Seconds to wait. Raises the error if another attempt is of no use."""
        refused_before, self._token_refused = self._token_refused, error.reason == "UNAUTHENTICATED"
        permanent = error.retry_after is None and (refused_before or not self._token_refused)
        if permanent and not (self._retry_refusals and error.reason in REFUSALS):
            raise error
        if time.monotonic() - self._attempt_began >= _STABLE_AFTER:
            self._failures = 0
        delay = refusal_backoff(self._failures) if permanent else backoff(self._failures, 5.0)
        delay += error.retry_after or 0.0
        self._failures += 1
        self._attempt_began = time.monotonic() + delay
        return delay
