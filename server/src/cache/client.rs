//! What a client has been sent, and what a subscriber tells its stream to do next.

use std::sync::Arc;

use super::{Batch, Condition, Cursor, Event, Held, LastCondition, SnapshotReason};
use crate::{
    error::{Error, Reason},
    model::ResourceVersion,
    query::Evaluation,
};

/// Where a stream wants to begin.
#[derive(Clone, Debug)]
pub(crate) enum Start {
    /// From the client's cursor if possible, and otherwise with a snapshot for this reason.
    Cursor(SnapshotReason),
    /// With the changes after a version. It expires wherever a cursor would get a snapshot.
    After(ResourceVersion),
    /// With a snapshot at least as new as a version.
    AtLeast(ResourceVersion),
}

/// How far a stream has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// It has not found its place in an informer yet.
    Waiting,
    /// Its first snapshot or replay is under way.
    Started,
    /// It has been sent `Synced`.
    Synced,
}

/// What a client has been sent. It outlives a subscriber, as a stream can change informers.
#[derive(Clone, Debug)]
pub(crate) struct ClientState {
    pub start: Start,
    pub cursor: Cursor,
    pub stage: Stage,
    /// What it had when the stream opened. `None` once it may have something else.
    pub held: Option<Arc<Held>>,
    pub condition: LastCondition,
}

impl ClientState {
    pub fn new(start: Start) -> Self {
        let (cursor, condition) = Default::default();
        Self { start, cursor, stage: Stage::Waiting, held: None, condition }
    }

    /// From the text of a cursor. One that is empty or unreadable leads to a snapshot.
    pub fn resuming(cursor: &str) -> Self {
        use SnapshotReason::{CursorUnusable, Initial};
        let start = Start::Cursor(if cursor.is_empty() { Initial } else { CursorUnusable });
        Self { cursor: Cursor::decode(cursor).unwrap_or_default(), ..Self::new(start) }
    }

    /// A batch that says that no data flows because of this error, unless the client knows already.
    pub fn interrupted(&mut self, error: Arc<Error>) -> Option<Batch> {
        let condition = match self.stage {
            Stage::Waiting => Condition::Pending(error),
            Stage::Started | Stage::Synced => Condition::Stale(error),
        };
        let mut batch = Batch::new(self.cursor.clone());
        self.announce(Some(condition), &mut batch);
        (!batch.events.is_empty()).then_some(batch)
    }

    /// Adds the condition to the batch, unless the client knows it already.
    pub(super) fn announce(&mut self, condition: Option<Condition>, batch: &mut Batch) {
        if let Some(changed) = condition.and_then(|condition| self.condition.update(condition)) {
            // On this reason the client drops its objects.
            if matches!(&changed, Condition::Pending(why) if why.reason == Reason::UnknownKind) {
                self.held = None;
            }
            batch.push(Event::Condition(changed));
        }
    }

    pub(super) fn synced(&mut self, batch: &mut Batch) {
        batch.push(Event::Synced(self.cursor.checkpoint.version.clone()));
        (self.stage, self.held) = (Stage::Synced, None);
    }
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "it is only ever returned, mostly as the large one")]
pub(crate) enum Step {
    /// Send this unless it is empty, and step again.
    Send(Batch),
    /// Run this, and step again with its results.
    Evaluate(Evaluation),
    /// Wait to be woken.
    Idle,
    /// The informer has not reached where the stream begins. Wait to be woken, and if that takes
    /// long, have the informer check itself against the apiserver.
    Behind,
    Detach(Detach),
}

/// Why a subscriber or a dependency cannot continue on its informer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Detach {
    /// The kind is no longer served. The client has been told, and holds nothing.
    Unserved,
    /// The gateway may not read, or cannot hold, all that this informer covers.
    Refused(Arc<Error>),
    /// The changes after the requested version are not all known.
    Expired,
    /// The version in this field of the request is not a number, though this kind's versions are.
    BadVersion(&'static str),
    /// The cluster itself has not reached the version that the snapshot must have.
    FutureVersion(ResourceVersion),
    /// The informer's task ended unexpectedly.
    Aborted,
}
