//! Errors.

use std::{fmt, time::Duration};

use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::transport::Target;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The query is malformed. The message lists every bad field.
    InvalidQuery,
    /// The cluster serves no such kind.
    UnknownKind,
    /// The changes after a resourceVersion are not all known.
    Expired,
    /// The gateway does not know who is calling.
    Unauthenticated,
    /// The caller lacks permission to read these objects.
    Forbidden,
    /// The gateway itself lacks permission to read these objects.
    GatewayForbidden,
    /// A limit of the gateway was reached.
    LimitExceeded,
    /// The gateway's cache did not reach the requested version in time.
    NotCaughtUp,
    /// The gateway cannot reach the apiserver.
    UpstreamUnavailable,
    /// The gateway wants its clients to reconnect.
    Draining,
    /// The gateway cannot be reached, or has gone silent.
    Disconnected,
    /// An object does not fit the type that it was asked for in. A watch goes on after this.
    Undecodable,
    /// The client's own settings are wrong.
    InvalidConfig,
    /// Something that this version of the SDK has no name for.
    Other,
}

const NAMES: [(Reason, &str); 13] = [
    (Reason::InvalidQuery, "INVALID_QUERY"),
    (Reason::UnknownKind, "UNKNOWN_KIND"),
    (Reason::Expired, "EXPIRED"),
    (Reason::Unauthenticated, "UNAUTHENTICATED"),
    (Reason::Forbidden, "FORBIDDEN"),
    (Reason::GatewayForbidden, "GATEWAY_FORBIDDEN"),
    (Reason::LimitExceeded, "LIMIT_EXCEEDED"),
    (Reason::NotCaughtUp, "NOT_CAUGHT_UP"),
    (Reason::UpstreamUnavailable, "UPSTREAM_UNAVAILABLE"),
    (Reason::Draining, "DRAINING"),
    (Reason::Disconnected, "DISCONNECTED"),
    (Reason::Undecodable, "UNDECODABLE"),
    (Reason::InvalidConfig, "INVALID_CONFIG"),
];

impl Reason {
    /// The name that the API and [`Condition::reason`](crate::Condition::reason) use.
    pub fn as_str(self) -> &'static str {
        NAMES.iter().find(|known| known.0 == self).map_or("OTHER", |known| known.1)
    }

    pub(crate) fn parse(name: &str) -> Self {
        NAMES.iter().find(|known| known.1 == name).map_or(Self::Other, |known| known.0)
    }
}

/// An error from the gateway or the SDK. Its message names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    reason: Reason,
    message: String,
    retry_after: Option<Duration>,
    /// A limit of the gateway, or of a proxy, was reached.
    is_over_limit: bool,
}

impl Error {
    /// Makes an error, as for a [fake](crate::fake).
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        let passing = matches!(
            reason,
            Reason::NotCaughtUp
                | Reason::UpstreamUnavailable
                | Reason::Draining
                | Reason::Disconnected
        );
        let is_over_limit = reason == Reason::LimitExceeded;
        Self {
            reason,
            message: message.into(),
            retry_after: passing.then_some(Duration::ZERO),
            is_over_limit,
        }
    }

    /// What went wrong.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The least time to wait before the same call may work. `None` if retrying is of no use.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// Whether a change to the cluster or the gateway, such as a new RoleBinding, could end it.
    pub(crate) fn is_refusal(&self) -> bool {
        self.reason != Reason::InvalidQuery
    }

    /// Puts what the error is about in front of its message.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// For a stream that had worked: its credentials have expired, so retry with reloaded ones.
    pub(crate) fn after_acceptance(self) -> Self {
        match self.reason {
            Reason::Unauthenticated => Self { retry_after: Some(Duration::ZERO), ..self },
            _ => self,
        }
    }

    /// Makes an error about a limit worth retrying, if `drop_held` makes the request smaller.
    pub(crate) fn retry_without_held(self, drop_held: impl FnOnce() -> bool) -> Self {
        match self.is_over_limit && drop_held() {
            true => Self { retry_after: self.retry_after.or(Some(Duration::ZERO)), ..self },
            false => self,
        }
    }

    /// The error for an item that an Ack rejected, or an entry or reference that failed.
    pub(crate) fn named(reason: &str, message: String) -> Self {
        Self::new(Reason::parse(reason), if message.is_empty() { reason.into() } else { message })
    }

    pub(crate) fn from_status(status: &Status, target: &Target) -> Self {
        let info = status.get_details_error_info();
        let Some(info) = info.filter(|info| info.domain == watchgate_proto::ERROR_DOMAIN) else {
            return Self::from_transport(status, target);
        };
        let advised =
            status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default());
        Self {
            retry_after: advised.or((status.code() == Code::Unavailable).then_some(Duration::ZERO)),
            ..Self::new(Reason::parse(&info.reason), status.message())
        }
    }

    /// A status without the gateway's `ErrorInfo`, which comes from a proxy or the transport.
    fn from_transport(status: &Status, target: &Target) -> Self {
        let source = std::error::Error::source(status);
        let root = std::iter::successors(source, |error| error.source()).last();
        let cause = root.map_or_else(|| status.message().to_owned(), ToString::to_string);
        let reason = match status.code() {
            _ if source.is_some() => Reason::Disconnected,
            Code::Unauthenticated => Reason::Unauthenticated,
            Code::PermissionDenied => Reason::Forbidden,
            Code::Unimplemented | Code::InvalidArgument | Code::OutOfRange => Reason::Other,
            _ => Reason::Disconnected,
        };
        Self {
            is_over_limit: status.code() == Code::ResourceExhausted,
            ..Self::new(reason, format!("cannot reach the gateway at {target}: {cause}"))
        }
    }
}
