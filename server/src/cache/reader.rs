//! Where a client stands, and what a subscriber tells its stream to do next.

use std::sync::Arc;

use super::{Batch, Condition, Cursor, Event, SnapshotReason, Told, Version};
use crate::error::Error;

/// Where a stream wants to begin.
#[derive(Clone, Debug)]
pub(crate) enum Start {
    /// From the reader's cursor if possible, and otherwise with a snapshot for this reason.
    Cursor(SnapshotReason),
    /// With the changes after a version. It expires wherever a cursor would get a snapshot.
    After(Version),
    /// With a snapshot at least as new as a version.
    AtLeast(Version),
}

/// What a client has been sent. It outlives a subscriber, as a stream can change informers.
#[derive(Clone, Debug)]
pub(crate) struct Reader {
    pub start: Start,
    pub cursor: Cursor,
    pub told: Told,
}

impl Reader {
    /// A batch with this condition, if it is news to the client.
    pub fn announce(&mut self, condition: Condition) -> Option<Batch> {
        let mut batch = Batch::new(self.cursor.clone());
        batch.note(Event::Condition(self.told.update(condition)?));
        Some(batch)
    }
}

#[derive(Debug)]
pub(crate) enum Step {
    /// Send this unless it is empty, and step again.
    Send(Batch),
    /// Wait to be woken.
    Idle,
    /// The informer has not reached where the stream begins. Wait to be woken, and if that takes
    /// long, have the informer check itself against the apiserver.
    Behind,
    Detach(Detach),
}

/// Why a subscriber can go no further on its informer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Detach {
    /// The kind went away. The client has been told, and holds nothing.
    Unserved,
    /// The gateway may not read, or cannot hold, all that this informer covers.
    Refused(Arc<Error>),
    Expired,
    /// The requested version is not of the sort that this kind uses.
    BadVersion,
    Aborted,
}
