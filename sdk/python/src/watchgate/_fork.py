"""gRPC's threads do not survive a fork, so a child of a process that has used it cannot."""

import os

from ._errors import Error

# gRPC's own fork handlers do not support grpc.aio, and often abort a child that never calls gRPC.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_used = False
inherited = False
"""This process was forked from one that had used a client."""


def check() -> None:
    if inherited:
        raise Error(
            "FORKED",
            "gRPC cannot run in the fork of a process that has used it: fork before any client's "
            "first call, or use multiprocessing's start method 'spawn'",
        )


def mark_used() -> None:
    global _used
    check()
    _used = True


def _after_fork() -> None:
    global inherited
    inherited = _used


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
