//! One informer's objects and history, and the subscribers that read them.
//!
//! Everything here is synchronous and knows neither the apiserver nor gRPC. A reflector writes to a
//! [`Cache`]. A [`Subscriber`] has no queue, only a position in the cache's history, so a slow one
//! takes no more memory than a fast one.

mod client;
mod comparison;
mod cursor;
mod dependency;
mod dispatcher;
mod event;
mod feed;
mod held;
mod history;
mod index;
mod merge;
mod slots;
mod snapshots;
mod state;
mod store;
mod subscriber;
mod tally;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

pub(crate) use client::{ClientState, Detach, Stage, Start, Step};
pub(crate) use comparison::{Comparison, Verdict};
pub(crate) use cursor::{Checkpoint, Cursor, QueryHash};
pub(crate) use dependency::{Dependency, Signal, Update};
pub(crate) use dispatcher::Dispatcher;
pub(crate) use event::{Batch, Condition, DeletionCause, Event, LastCondition, SnapshotReason};
pub(crate) use feed::{CheckProgress, Feed, Floor, News};
pub(crate) use held::Held;
pub(crate) use history::{Change, Entry, Record, Seq};
pub(crate) use merge::Merge;
pub(crate) use slots::{CallerId, Owner, SlotId, Wake};
pub(crate) use state::{Cache, Check, Listed, SharedCache, StopReason, Summary};
pub(crate) use store::{OBJECTS_PER_SCAN, Store};
pub(crate) use subscriber::Subscriber;
