//! The errors that callers see, free of any transport.

use std::{fmt, time::Duration};

use strum::{IntoStaticStr, VariantArray};

/// Why a request failed. The names are part of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum Reason {
    InvalidQuery,
    UnknownKind,
    Expired,
    Unauthenticated,
    Forbidden,
    GatewayForbidden,
    LimitExceeded,
    NotCaughtUp,
    UpstreamUnavailable,
    Draining,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Why a request of Kubernetes' own API goes to the apiserver. `docs/kubernetes-api.md` explains
/// each. The names are part of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum PassReason {
    Method,
    Upgrade,
    Impersonation,
    Path,
    Parameter,
    MediaType,
    ConsistentGet,
    Paging,
    Selector,
    Kind,
    NotFound,
    Unauthenticated,
    Forbidden,
    GatewayForbidden,
    LimitExceeded,
    History,
    NotCurrent,
    Draining,
}

impl From<Error> for PassReason {
    fn from(error: Error) -> Self {
        match error.reason {
            Reason::InvalidQuery => Self::Selector,
            Reason::UnknownKind => Self::Kind,
            Reason::Expired => Self::History,
            Reason::Unauthenticated => Self::Unauthenticated,
            Reason::Forbidden => Self::Forbidden,
            Reason::GatewayForbidden => Self::GatewayForbidden,
            Reason::LimitExceeded => Self::LimitExceeded,
            Reason::NotCaughtUp | Reason::UpstreamUnavailable => Self::NotCurrent,
            Reason::Draining => Self::Draining,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Error {
    pub reason: Reason,
    pub message: String,
    pub violations: Vec<Violation>,
    /// Set on a limit that may pass, and on a review that the apiserver failed.
    pub retry_after: Option<Duration>,
}

impl Error {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        // Errors travel in HTTP/2 trailers, which many clients cap at 8 KiB.
        const MAX_MESSAGE_BYTES: usize = 900;
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            message.replace_range(message.floor_char_boundary(MAX_MESSAGE_BYTES).., "...");
        }
        Self { reason, message, violations: Vec::new(), retry_after: None }
    }

    /// Marks a limit that the same request can pass once something else is released.
    pub fn retryable(self) -> Self {
        Self { retry_after: Some(Duration::from_secs(1)), ..self }
    }

    /// Whether a stream should report it as a condition and keep trying, rather than fail.
    pub fn is_transient(&self) -> bool {
        matches!(self.reason, Reason::UnknownKind | Reason::UpstreamUnavailable)
    }

    /// Whether it ends a whole stream, even if only one entry or reference ran into it.
    pub fn ends_stream(&self) -> bool {
        self.reason == Reason::Unauthenticated
    }

    pub fn invalid(field: &'static str, problem: impl Into<String>) -> Self {
        let mut violations = Violations::default();
        violations.add(field, problem);
        violations.into_error()
    }
}

/// What is wrong with one field of a request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Violation {
    pub field: &'static str,
    pub problem: String,
}

/// Collects a request's bad fields, so that one error reports them all.
#[derive(Clone, Debug, Default)]
pub(crate) struct Violations {
    found: Vec<Violation>,
    over_limit: usize,
    /// How many of those are over a limit only for now, and when to try again.
    retryable: (usize, Option<Duration>),
}

impl Violations {
    pub fn add(&mut self, field: &'static str, problem: impl Into<String>) {
        self.found.push(Violation { field, problem: problem.into() });
    }

    /// Adds a field that is valid but too large.
    pub fn add_over_limit(&mut self, field: &'static str, problem: String) {
        self.add(field, problem);
        self.over_limit += 1;
    }

    /// Adds a field that a quota has no room for.
    pub fn add_over_quota(&mut self, field: &'static str, error: Error) {
        self.add_over_limit(field, error.message);
        self.retryable = (self.retryable.0 + 1, error.retry_after);
    }

    /// Records a failure and returns a default in place of the value, so that checking can go on.
    pub fn check<T: Default>(&mut self, field: &'static str, result: Result<T, String>) -> T {
        result.unwrap_or_else(|problem| {
            self.add(field, problem);
            T::default()
        })
    }

    pub fn finish<T>(self, value: T) -> Result<T, Error> {
        if self.found.is_empty() { Ok(value) } else { Err(self.into_error()) }
    }

    fn into_error(mut self) -> Error {
        self.found.sort();
        let over_limit = self.over_limit == self.found.len();
        let retry_after = self.retryable.1.filter(|_| self.retryable.0 == self.found.len());
        self.found.dedup();
        let lines: Vec<String> =
            self.found.iter().map(|v| format!("{}: {}", v.field, v.problem)).collect();
        let reason = if over_limit { Reason::LimitExceeded } else { Reason::InvalidQuery };
        Error { violations: self.found, retry_after, ..Error::new(reason, lines.join("; ")) }
    }
}

/// Shows a caller's text in a message: quoted, escaped and cut short.
pub(crate) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.floor_char_boundary(80));
        write!(f, "{shown:?}{}", if rest.is_empty() { "" } else { "..." })
    }
}

/// The message of an error's innermost cause.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// An error and its causes on one line, without those that a wrapper already repeats.
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}
