//! What subscribers receive.

use std::sync::Arc;

use super::Cursor;
use crate::{
    error::Error,
    model::{Object, ResourceVersion},
    query::{Etag, Selection},
};

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Snapshot(SnapshotReason),
    Synced(ResourceVersion),
    Added(Arc<Object>),
    /// The fingerprints of objects of a snapshot that the client holds.
    Kept(Vec<u64>),
    Modified(Arc<Object>),
    Deleted(Arc<Object>, DeletionCause),
    Condition(Condition),
}

impl Event {
    pub fn object(&self) -> Option<&Arc<Object>> {
        match self {
            Self::Added(object) | Self::Modified(object) | Self::Deleted(object, _) => Some(object),
            Self::Snapshot(_) | Self::Synced(_) | Self::Kept(_) | Self::Condition(_) => None,
        }
    }
}

/// The names are part of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum SnapshotReason {
    Initial,
    CursorUnusable,
    FellBehind,
    KindReturned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeletionCause {
    Deleted,
    Unselected,
    Inferred,
    Unserved,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Pending(Arc<Error>),
    Stale(Arc<Error>),
    /// Live again after `Pending` or `Stale`.
    Loaded,
    /// Live again, after the differences that a relist found.
    Relisted,
    /// Live, but without the namespaces that the error names.
    Partial(Arc<Error>),
    /// Live, but without the objects on which the filter fails. The message names the first.
    /// A `String` keeps the pointer thin, and each tracked reference has room for a condition.
    FilterFailed(Arc<String>),
    /// One entry or reference of a stream has ended with this error.
    Failed(Arc<Error>),
}

impl Condition {
    pub fn is_live(&self) -> bool {
        matches!(self, Self::Loaded | Self::Relisted | Self::Partial(_) | Self::FilterFailed(_))
    }
}

/// The last condition that a client was sent, unless that was live and complete. Only changes of it are sent.
#[derive(Clone, Debug, Default)]
pub(crate) struct LastCondition(Option<Condition>);

impl LastCondition {
    pub fn get(&self) -> Option<&Condition> {
        self.0.as_ref()
    }

    /// The conditions that report the filter's failure, if there is one to report. A condition holds
    /// until the next, so the one that the client had is repeated after it.
    pub fn filter_failure(&self, selection: &Selection) -> Vec<Condition> {
        let Some(message) = selection.take_filter_failure() else { return Vec::new() };
        [Condition::FilterFailed(message)].into_iter().chain(self.0.clone()).collect()
    }

    /// The same for a stream, which must not be taken for live even briefly. Its report can wait.
    pub fn filter_failure_if_live(&self, selection: &Selection) -> Vec<Condition> {
        let is_live = self.0.as_ref().is_none_or(Condition::is_live);
        if is_live { self.filter_failure(selection) } else { Vec::new() }
    }

    /// Returns the condition if the client should be sent it.
    pub fn update(&mut self, condition: Condition) -> Option<Condition> {
        use Condition::{Loaded, Partial, Pending, Relisted, Stale};
        let changed = match (&self.0, &condition) {
            (Some(Pending(old)), Pending(new)) | (Some(Stale(old)), Stale(new)) => {
                old.reason != new.reason
            }
            (Some(Partial(old)), Partial(new)) => old != new,
            (None, Loaded) => false,
            _ => true,
        };
        self.0 = (!matches!(condition, Loaded | Relisted)).then(|| condition.clone());
        changed.then_some(condition)
    }
}

/// Events that go out in one message, and the cursor that follows them.
#[derive(Debug)]
pub(crate) struct Batch {
    /// An object larger than [`Batch::TARGET_BYTES`] is always alone.
    pub events: Vec<Event>,
    pub cursor_before: Cursor,
    pub cursor: Cursor,
    /// The largest number of subscribers that one of its changes matched.
    pub fan_out: u32,
    /// Set on the last batch of a read.
    pub etag: Option<Etag>,
    bytes: usize,
}

impl Batch {
    /// Large enough to spread the cost of a write, and small enough to hold per blocked stream.
    pub const TARGET_BYTES: usize = 64 * 1024;

    pub fn new(cursor: Cursor) -> Self {
        let cursor_before = cursor.clone();
        Self { events: Vec::new(), cursor_before, cursor, fan_out: 0, etag: None, bytes: 0 }
    }

    /// Adds the event if it fits. A batch takes its first event whatever the size.
    #[must_use]
    pub fn try_push(&mut self, event: Event) -> bool {
        let bytes = self.bytes + event.object().map_or(128, |object| object.size());
        let fits = self.events.is_empty() || bytes <= Self::TARGET_BYTES;
        if fits {
            self.bytes = bytes;
            self.events.push(event);
        }
        fits
    }

    /// Adds a fingerprint if it fits.
    #[must_use]
    pub fn try_keep(&mut self, fingerprint: u64) -> bool {
        match (self.is_full(), self.events.last_mut()) {
            (false, Some(Event::Kept(kept))) => kept.push(fingerprint),
            _ => return self.try_push(Event::Kept(vec![fingerprint])),
        }
        self.bytes += size_of_val(&fingerprint);
        true
    }

    /// Adds an event without an object. There are only ever a few, so they skip the size check.
    pub fn push(&mut self, event: Event) {
        self.events.push(event);
    }

    /// A little more than its objects take in a message.
    pub fn size(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= Self::TARGET_BYTES
    }
}
