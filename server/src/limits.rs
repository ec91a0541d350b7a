//! How much callers may ask for.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use crate::error::{Error, Reason};

/// Bounds on what callers can make a gateway hold or do. Start from the default and change fields.
///
/// A refusal is `LIMIT_EXCEEDED`, and names the command line's flag for the field.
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
    /// Open connections.
    pub connections: usize,
    /// Open calls on one connection.
    pub streams_per_connection: usize,
    /// Open calls of one user, or without authentication from one IP address.
    pub streams_per_caller: usize,
    /// About the memory that one caller's queries and references take, on all their streams.
    pub bytes_per_caller: usize,
    /// Entries on one ReplaceWatches stream.
    pub entries_per_registrar: usize,
    /// References on one Track stream.
    pub references_per_stream: usize,
    /// Running informers.
    pub informers: usize,
    /// The objects and histories of all informers together.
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
            entries_per_registrar: 10_000,
            references_per_stream: 250_000,
            informers: 1000,
            cache_bytes: usize::try_from(4_u64 << 30).unwrap_or(usize::MAX),
            bad_tokens_per_second: 20,
        }
    }
}

/// What to say of a field or a count that passed its limit.
pub(crate) fn over(limit: usize, unit: &str, flag: &str) -> String {
    format!("is over the limit of {limit} {unit} ({flag})")
}

/// A refusal that the same request would meet again.
pub(crate) fn exceeded(subject: &str, limit: usize, unit: &str, flag: &str) -> Error {
    Error::new(Reason::LimitExceeded, format!("{subject} {}", over(limit, unit, flag)))
}

/// A refusal that passes when others let go of what they hold.
pub(crate) fn crowded(subject: &str, limit: usize, unit: &str, flag: &str) -> Error {
    Error { retry_after: Some(Duration::from_secs(1)), ..exceeded(subject, limit, unit, flag) }
}

/// The memory that one caller holds. The counts of streams, entries and references multiply, and a
/// compiled query can be many times its text, so they alone would bound too little.
#[derive(Debug)]
pub(crate) struct Allowance {
    pub limit: usize,
    used: AtomicUsize,
}

/// A part of an [`Allowance`]. Dropping it gives that back.
#[derive(Debug)]
pub(crate) struct Held {
    allowance: Arc<Allowance>,
    bytes: usize,
}

impl Allowance {
    pub const FLAG: &str = "--max-bytes-per-caller";

    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub fn nothing(self: &Arc<Self>) -> Held {
        Held { allowance: self.clone(), bytes: 0 }
    }
}

impl Held {
    /// Returns the caller's total with this change. Growth past the limit is not made.
    pub fn resize(&mut self, bytes: usize) -> usize {
        let Allowance { limit, used } = &*self.allowance;
        let resized = |total: usize| total - self.bytes + bytes;
        let fitting = |total| Some(resized(total)).filter(|new| *new <= total.max(*limit));
        let outcome = used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fitting);
        let total = resized(outcome.unwrap_or_else(|total| total));
        if outcome.is_ok() {
            self.bytes = bytes;
        }
        total
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.resize(0);
    }
}
