//! The writing side of a cache: what an informer does to it.

use std::{ops::Range, sync::Arc, time::Instant};

use parking_lot::Mutex;

use super::{
    Change, Checkpoint, Comparison, Condition, DeletionCause, Detach, Entry, Owner, Record, Seq,
    SlotId, Store, history::History, merge::Merged, slots::Slots, snapshots::Snapshots,
};
use crate::{
    error::{Error, Reason},
    model::{Object, ResourceVersion},
    query::Selection,
};

/// The lock is held to change the store, or to copy pointers out of it; never to encode or send.
pub(crate) type SharedCache = Arc<Mutex<Cache>>;

pub(crate) struct Cache {
    pub(super) store: Store,
    pub(super) history: History,
    pub(super) slots: Slots,
    pub(super) snapshots: Snapshots,
    /// The version that the watch has reached. `None` until the first list is in.
    pub(super) position: Option<ResourceVersion>,
    /// A later version at which a check found the cluster equal to the store as it is now.
    pub(super) confirmed: Option<ResourceVersion>,
    /// The version that it had when a list last took it back, as after a restore.
    pub(super) restored_from: Option<ResourceVersion>,
    /// Set if it merges other caches, and has no watch of its own.
    pub(super) merged: Option<Merged>,
    pub(super) error: Option<Arc<Error>>,
    pub(super) stop_reason: Option<StopReason>,
    /// How many lists have been taken in.
    pub(super) lists: u32,
    pub(super) checks_begun: u64,
    pub(super) last_check_passed: u64,
    /// The number of the last check that asked for the cluster's version, and the answer.
    pub(super) last_probe: Option<(u64, ResourceVersion)>,
}

/// Why an informer will write no more.
#[derive(Clone, Debug)]
pub(crate) enum StopReason {
    Unserved(Arc<Error>),
    /// It does not fit its limit, or it merges a namespace that it cannot have.
    Failed(Arc<Error>),
    Aborted,
}

/// A cache's figures, for operators.
pub(crate) struct Summary {
    pub condition: Option<Condition>,
    pub objects: usize,
    pub bytes: usize,
    pub history_bytes: usize,
    pub pinned_bytes: usize,
    pub relists: u32,
    pub position: ResourceVersion,
}

/// A consistent list in progress. Its result is at least as new as anything that any replica had
/// seen when it began.
pub(crate) struct Check {
    number: u64,
}

/// A complete list, with its differences from the store that it replaces.
pub(crate) struct Listed {
    store: Store,
    version: ResourceVersion,
    differences: Vec<Change>,
}

impl Listed {
    /// This walks both stores, so call it without the cache's lock.
    pub fn new(old: Option<&Store>, store: Store, version: ResourceVersion) -> Self {
        let differences = old.map(|old| differences(old, &store, &Selection::default()));
        let differences = differences.unwrap_or_default();
        Self { store, version, differences }
    }
}

impl Cache {
    pub fn new(history_bytes: usize) -> Self {
        Self {
            store: Store::default(),
            history: History::new(history_bytes),
            slots: Slots::default(),
            snapshots: Snapshots::default(),
            position: None,
            confirmed: None,
            restored_from: None,
            merged: None,
            error: None,
            stop_reason: None,
            lists: 0,
            checks_begun: 0,
            last_check_passed: 0,
            last_probe: None,
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// The version that the watch has reached. Empty until the first list is in.
    pub fn position(&self) -> ResourceVersion {
        self.position.clone().unwrap_or_default()
    }

    pub fn summary(&self) -> Summary {
        Summary {
            condition: match &self.stop_reason {
                Some(StopReason::Failed(error)) => Some(Condition::Failed(error.clone())),
                _ => self.condition(),
            },
            objects: self.store.len(),
            bytes: self.object_bytes(),
            history_bytes: self.history.bytes(),
            pinned_bytes: self.snapshots.pinned_bytes(),
            relists: self.lists.saturating_sub(1),
            position: self.position(),
        }
    }

    pub(super) fn add_slot(&mut self, selection: Arc<Selection>, owner: Owner) -> SlotId {
        self.slots.add(selection, owner, self.history.end())
    }

    /// Keeps the store as it is now for the slot to read.
    pub(super) fn open_snapshot(&mut self, slot: SlotId) {
        self.snapshots.open(slot, self.history.end(), &self.store, self.position());
    }

    pub(super) fn poll_slot(&mut self, slot: SlotId) -> Range<Seq> {
        self.slots.poll(slot, self.history.end())
    }

    /// How many changes came since the oldest that a slot has yet to read.
    pub fn lag(&self, slot: SlotId) -> u64 {
        let unread = self.slots.get(slot).map(|slot| &slot.unread).filter(|it| !it.is_empty());
        unread.map_or(0, |unread| self.history.end() - unread.start)
    }

    /// A merged cache's objects are its sources'.
    pub fn object_bytes(&self) -> usize {
        if self.merged.is_some() { 0 } else { self.store.bytes() }
    }

    /// The history, and the objects that only snapshots hold.
    pub fn reclaimable_bytes(&self) -> usize {
        self.history.bytes() + self.snapshots.pinned_bytes()
    }

    /// Frees this many of the reclaimable bytes. Snapshots get up to three quarters of what stays.
    pub fn reclaim(&mut self, bytes: usize) {
        let kept = self.reclaimable_bytes().saturating_sub(bytes);
        self.snapshots.shrink_to(kept - self.history.bytes().min(kept / 4));
        self.history.shrink_to(kept - self.snapshots.pinned_bytes());
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.stop_reason, Some(StopReason::Failed(_)))
    }

    pub fn is_loaded(&self) -> bool {
        self.position.is_some()
    }

    pub fn is_closed(&self) -> bool {
        self.stop_reason.is_some()
    }

    /// The error, while the apiserver forbids the gateway to list or watch what this informer covers.
    pub fn refusal(&self) -> Option<&Arc<Error>> {
        self.error.as_ref().filter(|error| error.reason == Reason::GatewayForbidden)
    }

    /// Fails if the informer stopped in a way that leaves its subscribers nothing more to read.
    pub(super) fn check_running(&self) -> Result<(), Detach> {
        match &self.stop_reason {
            Some(StopReason::Aborted) => Err(Detach::Aborted),
            Some(StopReason::Failed(error)) => Err(Detach::Refused(error.clone())),
            Some(StopReason::Unserved(_)) | None => Ok(()),
        }
    }

    /// Fails if a subscriber that has received nothing yet should look for another informer.
    pub(super) fn check_joinable(&self) -> Result<(), Detach> {
        match (self.unserved(), self.refusal()) {
            (Some(_), _) => Err(Detach::Unserved),
            (None, Some(error)) => Err(Detach::Refused(error.clone())),
            (None, None) => Ok(()),
        }
    }

    pub(super) fn unserved(&self) -> Option<&Arc<Error>> {
        match &self.stop_reason {
            Some(StopReason::Unserved(error)) => Some(error),
            _ => None,
        }
    }

    /// `None` while the first list is under way and nothing has gone wrong.
    pub fn condition(&self) -> Option<Condition> {
        match (&self.error, self.is_loaded()) {
            (Some(error), true) => Some(Condition::Stale(error.clone())),
            (Some(error), false) => Some(Condition::Pending(error.clone())),
            (None, true) => {
                let left_out = self.merged.as_ref().and_then(|merged| merged.left_out.clone());
                Some(left_out.map_or(Condition::Loaded, Condition::Partial))
            }
            (None, false) => None,
        }
    }

    /// The newest version that names the store's present state.
    pub(super) fn version(&self) -> Option<&ResourceVersion> {
        self.confirmed.as_ref().or(self.position.as_ref())
    }

    /// The newest version up to which it has every change.
    pub(super) fn complete_to(&self) -> Option<&ResourceVersion> {
        self.merged.as_ref().map(|merged| &merged.complete_to).or(self.version())
    }

    /// The oldest version that a watch can start from. `None` until the first list is in.
    pub fn horizon(&self) -> Option<&ResourceVersion> {
        self.is_loaded().then(|| self.history.horizon())
    }

    /// Whether a restore has taken this version back, and the cache has not reached it again.
    pub fn is_undone(&self, version: &ResourceVersion) -> bool {
        self.restored_from.as_ref().is_some_and(|from| version <= from)
            && self.version().is_some_and(|now| now < version)
    }

    /// Whether its first list has been requested.
    pub fn has_begun(&self) -> bool {
        self.checks_begun > 0
    }

    /// How many lists it has taken in.
    pub fn lists(&self) -> u32 {
        self.lists
    }

    pub fn apply(&mut self, new: Arc<Object>) {
        let version = new.version().clone();
        let old = self.store.insert(new.clone());
        let mut changes = changes_between(old, new).peekable();
        while let Some(change) = changes.next() {
            let is_last = changes.peek().is_none();
            self.record(
                if is_last { Record::Watched(change) } else { Record::Difference(change) },
                &version,
            );
        }
        self.move_to(version);
    }

    pub fn delete(&mut self, last: Arc<Object>) {
        let version = last.version().clone();
        if let Some(old) = self.store.remove(last.key()) {
            // After a restore, the watch can delete another object than the one of that name here.
            let change = match old.uid() == last.uid() {
                true => Change::Deleted { old, last, cause: DeletionCause::Deleted },
                false => inferred_deletion(old),
            };
            self.record(Record::Watched(change), &version);
        }
        self.move_to(version);
    }

    pub fn bookmark(&mut self, version: ResourceVersion) {
        if self.position.as_ref().is_some_and(|position| position.may_precede(&version)) {
            let confirmed = self.confirmed.take().filter(|confirmed| *confirmed > version);
            self.move_to(version);
            self.confirmed = confirmed;
        }
    }

    /// Takes a complete list. After the first, subscribers get its differences from the store.
    pub fn replace(&mut self, Listed { store, version, differences }: Listed, check: &Check) {
        let before = self.version().cloned();
        self.store = store;
        if let Some(before) = before {
            // A restore takes the version back, and then versions that clients hold are reused.
            let is_unchanged = differences.is_empty() && !version.lt(&before);
            if version < before {
                self.restored_from = Some(before.clone());
            }
            differences.into_iter().for_each(|it| self.record(Record::Difference(it), &version));
            let unchanged_since = is_unchanged.then_some(before);
            self.record(Record::Relisted { unchanged_since }, &version);
        } else {
            let digest = self.store.digest();
            self.history.start_at(Checkpoint { version: version.clone(), digest });
        }
        self.move_to(version);
        self.last_check_passed = check.number;
        self.lists = self.lists.saturating_add(1);
        self.error = None;
        self.slots.wake_all();
    }

    /// Marks the data stale, or pending if there is none yet, until the informer recovers.
    pub fn report(&mut self, error: Error) {
        let reason = error.reason;
        if self.error.replace(Arc::new(error)).is_none_or(|old| old.reason != reason) {
            self.slots.wake_all();
        }
    }

    /// The watch has resumed where it broke off, so the data is live again.
    pub fn recover(&mut self) {
        if self.error.take().is_some() {
            self.slots.wake_all();
        }
    }

    pub fn close(&mut self, stop_reason: StopReason) {
        if let StopReason::Failed(_) = self.stop_reason.get_or_insert(stop_reason) {
            self.store = Store::default();
            self.history.shrink_to(0);
            self.snapshots = Snapshots::default();
        }
        self.slots.wake_all();
    }

    pub fn begin_check(&mut self) -> Check {
        self.checks_begun += 1;
        Check { number: self.checks_begun }
    }

    /// Takes the cluster's current version. Those who wait for a later one are refused. Returns
    /// whether others wait, so that the check should go on.
    pub fn probed(&mut self, check: &Check, current: ResourceVersion) -> bool {
        let is_sought = self.slots.is_sought(&current);
        self.last_probe = Some((check.number, current));
        self.slots.wake_seekers();
        is_sought
    }

    /// Whether this check, or a later one, found that the cluster has not reached a version.
    pub(super) fn is_in_future(&self, version: &ResourceVersion, first_check: u64) -> bool {
        self.last_probe.as_ref().is_some_and(|(check, at)| *check >= first_check && at < version)
    }

    pub fn begin_comparison(&self) -> Comparison {
        Comparison::new(self.store.clone(), self.position())
    }

    /// The store agrees with a check's list, which has this version. Those who wait for that
    /// version, or for proof that a cursor is not from the future, go on.
    pub fn confirm(&mut self, check: &Check, version: ResourceVersion) {
        if self.position() < version {
            self.confirmed = Some(version);
        }
        self.last_check_passed = check.number;
        self.slots.wake_seekers();
    }

    /// See [`Snapshots::sweep`].
    pub fn sweep_snapshots(&mut self, max_idle_sweeps: u32) {
        self.snapshots.sweep(max_idle_sweeps);
    }

    pub(super) fn record(&mut self, record: Record, version: &ResourceVersion) {
        let checkpoint = Checkpoint { version: version.clone(), digest: self.store.digest() };
        if let Some(Change::Modified { old, .. } | Change::Deleted { old, .. }) = record.change() {
            self.snapshots.retire(old);
        }
        let fan_out = self.slots.dispatch(self.history.end(), record.change());
        let is_late = matches!(record, Record::Watched(_) | Record::Reselected(_))
            && self.merged.is_some()
            && self.position.as_ref() == Some(version);
        let recorded_at = Instant::now();
        self.history.push(Arc::new(Entry { record, checkpoint, is_late, fan_out, recorded_at }));
    }

    pub(super) fn move_to(&mut self, version: ResourceVersion) {
        self.position = Some(version);
        self.confirmed = None;
        self.slots.wake_seekers();
    }
}

/// The changes that lead from one store to the other, among the objects that the selection may match.
pub(super) fn differences(old: &Store, new: &Store, selection: &Selection) -> Vec<Change> {
    let gone = old.candidates(selection, None).filter(|object| new.get(object.key()).is_none());
    let present = new.candidates(selection, None).filter(|object| selection.may_match(object));
    let changed = present.flat_map(|new| changes_between(old.get(new.key()).cloned(), new.clone()));
    gone.cloned().map(inferred_deletion).chain(changed).collect()
}

/// Compares by content, as a new schema default changes an object but not its version.
pub(super) fn changes_between(
    old: Option<Arc<Object>>,
    new: Arc<Object>,
) -> impl Iterator<Item = Change> {
    let (first, second) = match old {
        None => (None, Some(Change::Added(new))),
        Some(old) if old.digest() == new.digest() => (None, None),
        Some(old) if old.uid() == new.uid() => (None, Some(Change::Modified { old, new })),
        Some(old) => (Some(inferred_deletion(old)), Some(Change::Added(new))),
    };
    first.into_iter().chain(second)
}

fn inferred_deletion(old: Arc<Object>) -> Change {
    Change::Deleted { last: old.clone(), old, cause: DeletionCause::Inferred }
}
