//! How much callers may ask for.

use crate::error::{Error, Reason, Violations};

/// Bounds on what callers can make a gateway hold or do. Start from the default and change fields.
///
/// Exceeding one is `LIMIT_EXCEEDED`, with a message that names the field's command-line flag.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The size of one request message.
    pub request_bytes: usize,
    /// The size of one query.
    pub query_bytes: usize,
    /// The length of a label or field selector.
    pub selector_bytes: usize,
    /// The terms of a label or field selector.
    pub selector_terms: usize,
    /// The length of a CEL filter.
    pub filter_bytes: usize,
    /// The work of one filter on one object. A unit is one operation, or 64 bytes that it handles.
    pub filter_cost: usize,
    /// Open connections. A server lowers it to fit the process's limit on open files.
    pub connections: usize,
    /// Open calls on one connection.
    pub streams_per_connection: usize,
    /// Open calls of one user, or without authentication from one IP address.
    pub streams_per_caller: usize,
    /// About the memory that one caller's calls, queries, references and messages take.
    pub bytes_per_caller: usize,
    /// The same for all callers together. Each gets at most three quarters of what the others leave.
    pub total_caller_bytes: usize,
    /// Entries on one ReplaceWatches stream.
    pub entries_per_registrar: usize,
    /// References on one Track stream.
    pub references_per_stream: usize,
    /// Running informers.
    pub informers: usize,
    /// What all informers hold: objects, histories, the snapshots being sent, and projections.
    pub cache_bytes: usize,
    /// How many bad tokens per second are sent to the apiserver for review.
    pub bad_tokens_per_second: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_bytes: 4 << 20,
            query_bytes: 64 << 10,
            selector_bytes: 32 << 10,
            selector_terms: 100,
            filter_bytes: 4 << 10,
            filter_cost: 200_000,
            connections: 20_000,
            streams_per_connection: 10_000,
            streams_per_caller: 20_000,
            bytes_per_caller: 512 << 20,
            total_caller_bytes: 2 << 30,
            entries_per_registrar: 10_000,
            references_per_stream: 250_000,
            informers: 1000,
            cache_bytes: usize::try_from(4_u64 << 30).unwrap_or(usize::MAX),
            bad_tokens_per_second: 20,
        }
    }
}

/// One of the [`Limits`], with what it takes to explain it. Make it with [`limit!`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub max: usize,
    pub unit: &'static str,
    pub field: &'static str,
}

/// `limit!(limits.cache_bytes, "bytes")` is the limit whose flag is `--max-cache-bytes`.
macro_rules! limit {
    ($limits:ident.$field:ident, $unit:literal) => {
        $crate::quota::Limit { max: $limits.$field, unit: $unit, field: stringify!($field) }
    };
}
pub(crate) use limit;

impl Limit {
    /// The error for a request that would fail again.
    pub fn exceeded(self, subject: &str) -> Error {
        Error::new(Reason::LimitExceeded, format!("{subject} {}", self.problem()))
    }

    /// The error for a request that can succeed once others release what they hold.
    pub fn exhausted(self, subject: &str) -> Error {
        self.exceeded(subject).retryable()
    }

    /// Returns whether a field of a request is within the limit, and records it if not.
    pub fn check(self, field: &'static str, amount: usize, violations: &mut Violations) -> bool {
        if amount > self.max {
            violations.add_over_limit(field, self.problem());
        }
        amount <= self.max
    }

    fn problem(self) -> String {
        let flag = self.field.replace('_', "-");
        format!("is over the limit of {} {} (--max-{flag})", self.max, self.unit)
    }
}
