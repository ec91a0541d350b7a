//! A merged cache's position in one of its sources.

use std::sync::Arc;

use super::{Cache, Detach, Entry, Owner, Record, SharedCache, SlotId, Store};
use crate::{error::Error, model::ResourceVersion, query::Selection};

pub(crate) struct Feed {
    cache: SharedCache,
    slot: SlotId,
    /// While it waits for a check: the first that will do, and the version that it insists on.
    awaited: Option<(u64, Option<ResourceVersion>)>,
    /// Someone waits for it to reach a floor.
    is_behind: bool,
}

/// What a source has to reach to have caught up.
pub(crate) struct Floor {
    version: ResourceVersion,
    /// Passing this check or a later one will do too, as a restore may have undone the version.
    first_check: u64,
}

/// A loaded source's state, and what led there since the last poll.
pub(crate) struct News {
    /// `None` if they skip some changes, as after a relist.
    pub entries: Option<Vec<Arc<Entry>>>,
    pub store: Store,
    pub position: ResourceVersion,
    pub complete_to: ResourceVersion,
}

pub(crate) enum CheckProgress {
    Passed,
    Waiting,
    /// The cluster is only at this version, and so has not reached the one that is sought.
    InFuture(ResourceVersion),
}

impl Feed {
    pub fn new(cache: SharedCache, selection: Arc<Selection>, owner: Owner) -> Self {
        let mut locked = cache.lock();
        let slot = locked.add_slot(selection, owner);
        locked.slots.slot(slot).is_subscriber = true;
        drop(locked);
        Self { cache, slot, awaited: None, is_behind: false }
    }

    /// `None` until the source is loaded. The error says why it is pending or stale.
    pub fn poll(&mut self) -> Result<(Option<News>, Option<Arc<Error>>), Detach> {
        let mut cache = self.cache.lock();
        cache.check_running()?;
        let unread = cache.poll_slot(self.slot);
        cache.slots.slot(self.slot).unread.start = unread.end;
        match (unread.is_empty(), cache.is_closed()) {
            // A kind's last deletions come before the news that it is gone.
            (false, true) => cache.slots.slot(self.slot).wake(),
            _ => cache.check_joinable()?,
        }
        let entries = if unread.is_empty() { Some(Vec::new()) } else { cache.history.read(unread) };
        let is_watched = |entry: &Arc<Entry>| matches!(entry.record, Record::Watched(_));
        let news = cache.complete_to().cloned().map(|complete_to| News {
            entries: entries.filter(|entries| entries.iter().all(is_watched)),
            store: cache.store.clone(),
            position: cache.position(),
            complete_to,
        });
        Ok((news, cache.error.clone()))
    }

    /// `None` if the source has this version already.
    pub fn floor(&self, version: &ResourceVersion) -> Option<Floor> {
        let cache = self.cache.lock();
        let first_check = cache.checks_begun + 1;
        (cache.complete_to() < Some(version))
            .then(|| Floor { version: version.clone(), first_check })
    }

    /// If it has not, any progress wakes its owner, until [`Feed::stop_catching_up`].
    pub fn has_reached(&mut self, floor: &Floor) -> bool {
        let mut cache = self.cache.lock();
        let has_reached = cache.last_check_passed >= floor.first_check
            || cache.complete_to() >= Some(&floor.version);
        self.is_behind |= !has_reached;
        self.update_seeking(&mut cache);
        has_reached
    }

    pub fn stop_catching_up(&mut self) {
        if std::mem::take(&mut self.is_behind) {
            self.update_seeking(&mut self.cache.lock());
        }
    }

    /// Waits for a check that begins after now, like a subscriber that is ahead of the source.
    pub fn await_check(&mut self, at_least: Option<ResourceVersion>) {
        let mut cache = self.cache.lock();
        self.awaited = Some((cache.checks_begun + 1, at_least));
        self.update_seeking(&mut cache);
    }

    pub fn check_progress(&mut self) -> CheckProgress {
        let Some((first, at_least)) = &self.awaited else { return CheckProgress::Passed };
        let mut cache = self.cache.lock();
        let is_in_future = at_least.as_ref().is_some_and(|it| cache.is_in_future(it, *first));
        match &cache.last_probe {
            _ if cache.last_check_passed >= *first => {
                self.awaited = None;
                self.update_seeking(&mut cache);
                CheckProgress::Passed
            }
            Some((_, current)) if is_in_future => CheckProgress::InFuture(current.clone()),
            _ => CheckProgress::Waiting,
        }
    }

    fn update_seeking(&self, cache: &mut Cache) {
        match (self.is_behind, &self.awaited) {
            // It insists on no version, as a restore may have undone a floor.
            (true, _) => cache.slots.start_seeking(self.slot, None),
            (false, Some((_, at_least))) => cache.slots.start_seeking(self.slot, at_least.clone()),
            (false, None) => cache.slots.stop_seeking(self.slot),
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.cache.lock().slots.remove(self.slot);
    }
}
