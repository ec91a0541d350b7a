//! A get, a list or a watch that the cache answers.

use std::sync::Arc;

use super::Format;
use crate::{
    cache::{Batch, Event, OBJECTS_PER_SCAN, Start},
    error::{Error, Reason},
    model::{Object, Resource, ResourceVersion},
    service::watcher::Watcher,
    upstream::ListHead,
};

pub(crate) struct Reader {
    pub resource: Arc<Resource>,
    pub format: Format,
    pub head: Arc<ListHead>,
    watcher: Box<Watcher>,
    first: Option<Batch>,
    is_in_snapshot: bool,
    ended: Option<Ended>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ended {
    /// The client has to list again.
    Expired,
    /// The client can go on from the last version that it got.
    Resumable,
}

impl Reader {
    /// Without a first batch, it has expired.
    pub(super) fn new(
        watcher: Box<Watcher>,
        first: Option<Batch>,
        resource: Arc<Resource>,
        format: Format,
        head: Arc<ListHead>,
    ) -> Self {
        let ended = first.is_none().then_some(Ended::Expired);
        Self { resource, format, head, watcher, first, is_in_snapshot: false, ended }
    }

    /// That of the snapshot, and after it the one up to which all changes have been read.
    pub fn version(&self) -> &ResourceVersion {
        &self.watcher.cursor().checkpoint.version
    }

    /// What it means for the client if the response ends now.
    pub fn interrupted(&self) -> Ended {
        if self.is_in_snapshot { Ended::Expired } else { Ended::Resumable }
    }

    /// Visits what the snapshot has, before any of it is read. `None` if it has been freed.
    pub async fn preview(&mut self, mut visit: impl FnMut(&Object) + Send) -> Option<()> {
        let events = &self.first.as_ref()?.events;
        if let Some(Event::Synced(_)) = events.last() {
            events.iter().filter_map(Event::object).for_each(|object| visit(object));
            return Some(());
        }
        let store = self.watcher.subscriber()?.snapshot_store()?;
        let selection = self.watcher.attachment()?.selection.clone();
        for (count, object) in (1..).zip(store.candidates(&selection, None)) {
            if selection.may_match(object) {
                visit(object);
            }
            if count % OBJECTS_PER_SCAN == 0 {
                tokio::task::yield_now().await;
            }
        }
        Some(())
    }

    /// At most one snapshot, and then changes without a gap. Cancel-safe.
    pub async fn next(&mut self) -> Result<Batch, Ended> {
        self.ended.map_or(Ok(()), Err)?;
        let (batch, is_first) = match self.first.take() {
            Some(first) => (first, true),
            None => (self.watcher.next().await.map_err(|error| self.after(&error))?, false),
        };
        let mut is_live = true;
        for event in &batch.events {
            match event {
                Event::Snapshot(_) if !is_first => return Err(Ended::Expired),
                Event::Snapshot(_) => self.is_in_snapshot = true,
                Event::Synced(version) => {
                    self.is_in_snapshot = false;
                    // The client has only a version, so it cannot take what a relist finds.
                    if let Some(subscriber) = self.watcher.subscriber() {
                        subscriber.client.start = Start::After(version.clone());
                    }
                }
                Event::Condition(condition) => is_live &= condition.is_live(),
                _ => {}
            }
        }
        self.ended = (!is_live).then(|| self.interrupted());
        Ok(batch)
    }

    fn after(&self, error: &Error) -> Ended {
        // The apiserver ends the watches of a deleted CRD cleanly.
        let is_open =
            self.watcher.attachment().is_some_and(|it| !it.informer.cache().lock().is_closed());
        if error.reason == Reason::Expired && is_open { Ended::Expired } else { self.interrupted() }
    }
}
