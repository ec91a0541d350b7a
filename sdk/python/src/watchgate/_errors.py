"""The SDK's one exception, and how gRPC statuses become it."""

from typing import cast

from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode
from grpc.aio import AioRpcError

_RETRYABLE = {"NOT_CAUGHT_UP", "UPSTREAM_UNAVAILABLE", "DRAINING", "DISCONNECTED"}
REFUSALS = {"FORBIDDEN", "GATEWAY_FORBIDDEN", "UNAUTHENTICATED", "LIMIT_EXCEEDED"}
"""These end a plain stream. A controller retries them, as an administrator may fix the cause."""
# For a status from a proxy or the transport, not the gateway. The rest are DISCONNECTED.
_TRANSPORT_REASONS = {
    StatusCode.UNAUTHENTICATED: "UNAUTHENTICATED",
    StatusCode.PERMISSION_DENIED: "FORBIDDEN",
    StatusCode.UNIMPLEMENTED: "OTHER",
    StatusCode.INVALID_ARGUMENT: "OTHER",
    StatusCode.OUT_OF_RANGE: "OTHER",
}


class Error(Exception):
    """An error from the gateway or the SDK.

    Attributes:
        reason: One of the API's reasons, such as `INVALID_QUERY` or `FORBIDDEN`, or the SDK's
            `DISCONNECTED`, `INVALID_CONFIG`, `CLOSED`, `FORKED`, `LEADERSHIP_LOST` or `OTHER`.
            The set may grow.
        message: The cause, for people.
        retry_after: The least seconds until the same call may work, or None if it will not.
    """

    def __init__(self, reason: str, message: str = "", retry_after: float | None = None) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message or reason
        self.retry_after = 0.0 if retry_after is None and reason in _RETRYABLE else retry_after

    def __str__(self) -> str:
        return self.message


def from_status(status: AioRpcError, address: str) -> Error:
    info, advice = ErrorInfo(), RetryInfo()
    retry_after = 0.0 if status.code() == StatusCode.UNAVAILABLE else None
    trailer = dict(tuple(status.trailing_metadata() or ())).get("grpc-status-details-bin", b"")
    for detail in Status.FromString(cast(bytes, trailer)).details:
        detail.Unpack(info)
        if detail.Unpack(advice):
            retry_after = advice.retry_delay.ToTimedelta().total_seconds()
    if info.domain == "watchgate":
        return Error(info.reason, status.details() or "", retry_after)
    reason = _TRANSPORT_REASONS.get(status.code(), "DISCONNECTED")
    return Error(reason, f"cannot reach the gateway at {address}: {status.details()}")
