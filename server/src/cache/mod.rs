//! One informer's objects and history, and the subscribers that read them.
//!
//! Everything here is synchronous and knows neither the apiserver nor gRPC. An informer writes to a
//! [`Cache`]; a [`Subscriber`] is a position in it, never a queue, so a slow one costs nothing.

mod cursor;
mod dependency;
mod event;
mod history;
mod index;
mod object;
mod reader;
mod selection;
mod slots;
mod state;
mod store;
mod subscriber;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod version;

pub(crate) use cursor::{Cursor, Mark, QueryHash};
pub(crate) use dependency::{Dependency, News, Signal};
pub(crate) use event::{Batch, Condition, DeletionCause, Event, SnapshotReason, Told};
pub(crate) use history::{Change, Entry, Record, Seq};
pub(crate) use object::{Key, Object};
pub(crate) use reader::{Detach, Reader, Start, Step};
pub(crate) use selection::Selection;
pub(crate) use slots::{SlotId, Wake};
pub(crate) use state::{Cache, Closure, SharedCache, Summary, Verdict};
pub(crate) use store::{Digest, Store};
pub(crate) use subscriber::Subscriber;
pub(crate) use version::Version;
