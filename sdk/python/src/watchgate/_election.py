"""Leader election on a Lease, by the official Kubernetes client.

That library decides who leads. Its own loop cannot be stopped, and goes on leading while a request
hangs, so the loop is here.
"""

import asyncio
import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

from ._bridge import in_thread
from ._errors import Error
from ._kubeconfig import require_kubernetes
from ._transport import log


@dataclass(frozen=True, slots=True)
class LeaderElection:
    """The Lease that one replica of a controller holds. It needs the extra `kubernetes`.

    It is written with that package's default configuration, so load one first.
    """

    namespace: str
    name: str
    _: KW_ONLY
    lease_duration: int = 15
    """Others take over this many seconds after the last renewal. The leader gives up at 2/3."""

    def __post_init__(self) -> None:
        if not (self.namespace and self.name):
            raise Error("INVALID_CONFIG", "a Lease needs a namespace and a name")
        if not isinstance(self.lease_duration, int) or self.lease_duration < 3:
            message = f"lease_duration must be a whole number from 3: {self.lease_duration}"
            raise Error("INVALID_CONFIG", message)


class Elector:
    def __init__(self, lease: LeaderElection, report: Callable[[str | None], None]) -> None:
        require_kubernetes("leader_election")
        from kubernetes.leaderelection import electionconfig, leaderelection
        from kubernetes.leaderelection.resourcelock.leaselock import LeaseLock

        self._name, self._report = f"{lease.namespace}/{lease.name}", report
        # client-go's proportions: 15, 10 and 2 seconds.
        self._duration = duration = lease.lease_duration
        self._renew_deadline, self._retry_period = duration * 2 / 3, duration * 2 / 15
        self._renewed_at = 0.0
        lock = LeaseLock(lease.name, lease.namespace, f"{socket.gethostname()}_{uuid.uuid4()}")
        api = lock.api_instance
        if api.api_client.configuration.host == "http://localhost":
            raise Error("INVALID_CONFIG", "leader_election needs kubernetes.config.load_config()")
        for verb in "read", "create", "replace":
            method = f"{verb}_namespaced_lease"
            setattr(api, method, partial(getattr(api, method), _request_timeout=duration / 3))
        # Only the library's own loop uses the arguments after the duration.
        config = electionconfig.Config(lock, duration, self._renew_deadline, 1, object, None)
        self._election = leaderelection.LeaderElection(config)

    async def acquire(self) -> None:
        log.info("waiting for the Lease %s", self._name)
        began, warned = time.time(), False
        problem = f"cannot get, create or update the Lease {self._name}"
        while not await self._attempt():
            # The library hides the apiserver's errors. Without one, the Lease would have been
            # renewed by its holder or taken by now.
            changed_at = self._election.observed_time_milliseconds / 1000
            allowed = self._duration if changed_at else 0
            stuck = time.time() - max(changed_at, began) > allowed + 2 * self._retry_period
            if stuck and not warned:
                log.warning("%s; retrying", problem)
            warned = stuck
            self._report(problem if stuck or not changed_at else None)
            await asyncio.sleep(self._retry_period)
        log.info("holding the Lease %s", self._name)

    async def renew(self) -> None:
        """Raises before another replica can take over."""
        try:
            async with asyncio.timeout(None) as deadline:
                while True:
                    deadline.reschedule(self._renewed_at + self._renew_deadline)
                    await asyncio.sleep(self._retry_period)
                    await self._attempt()
        except TimeoutError:
            raise Error("LEADERSHIP_LOST", f"could not renew the Lease {self._name}") from None

    async def _attempt(self) -> bool:
        began = asyncio.get_running_loop().time()
        try:
            held: bool = await in_thread(self._election.try_acquire_or_renew)
        except Exception as error:
            log.warning("cannot reach the Lease %s: %s", self._name, error)
            return False
        if held:
            self._renewed_at = began
        return held
