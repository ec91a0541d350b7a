//! What subscribers receive.

use std::sync::Arc;

use super::{Cursor, Object, Version};
use crate::error::Error;

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Snapshot(SnapshotReason),
    Synced(Version),
    Added(Arc<Object>),
    Modified(Arc<Object>),
    Deleted(Arc<Object>, DeletionCause),
    Condition(Condition),
}

impl Event {
    pub fn object(&self) -> Option<&Arc<Object>> {
        match self {
            Self::Added(object) | Self::Modified(object) | Self::Deleted(object, _) => Some(object),
            Self::Snapshot(_) | Self::Synced(_) | Self::Condition(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// One entry of a stream is gone.
    Failed(Arc<Error>),
}

/// Remembers the trouble that a client was last told of, so that only transitions are sent.
#[derive(Clone, Debug, Default)]
pub(crate) struct Told(Option<Condition>);

impl Told {
    pub fn trouble(&self) -> Option<&Condition> {
        self.0.as_ref()
    }

    /// Returns the condition if it is news.
    pub fn update(&mut self, condition: Condition) -> Option<Condition> {
        use Condition::{Loaded, Pending, Relisted, Stale};
        let news = match (&self.0, &condition) {
            (Some(Pending(old)), Pending(new)) | (Some(Stale(old)), Stale(new)) => {
                old.reason != new.reason
            }
            (None, Loaded) => false,
            _ => true,
        };
        self.0 = (!matches!(condition, Loaded | Relisted)).then(|| condition.clone());
        news.then_some(condition)
    }
}

/// Events that go out in one message, and the cursor that follows them.
#[derive(Debug)]
pub(crate) struct Batch {
    /// An object larger than [`Batch::TARGET_BYTES`] is always alone.
    pub events: Vec<Event>,
    pub cursor_before: Cursor,
    pub cursor: Cursor,
    /// The most subscribers that any of its changes concerned.
    pub audience: u32,
    bytes: usize,
}

impl Batch {
    /// Large enough to spread the cost of a write, and small enough to hold per blocked stream.
    pub const TARGET_BYTES: usize = 64 * 1024;

    pub fn new(cursor: Cursor) -> Self {
        Self { events: Vec::new(), cursor_before: cursor.clone(), cursor, audience: 0, bytes: 0 }
    }

    /// Adds the event if it fits. A batch takes its first event whatever the size.
    #[must_use]
    pub fn offer(&mut self, event: Event) -> bool {
        let bytes = self.bytes + event.object().map_or(128, |object| object.size());
        let fits = self.events.is_empty() || bytes <= Self::TARGET_BYTES;
        if fits {
            self.bytes = bytes;
            self.events.push(event);
        }
        fits
    }

    /// Adds an event without an object. There are only ever a few, so they skip the size check.
    pub fn note(&mut self, event: Event) {
        self.events.push(event);
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= Self::TARGET_BYTES
    }
}
