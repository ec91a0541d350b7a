//! The writing side of a cache: what an informer does to it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Change, Checkpoint, Condition, DeletionCause, Detach, Entry, Record, SlotId, Store,
    history::History, slots::Slots,
};
use crate::{
    error::{Error, Reason},
    model::{Object, ResourceVersion},
};

/// The lock is held to change the store, or to copy pointers out of it; never to encode or send.
pub(crate) type SharedCache = Arc<Mutex<Cache>>;

pub(crate) struct Cache {
    pub(super) store: Store,
    pub(super) history: History,
    pub(super) slots: Slots,
    /// The version that the watch has reached. `None` until the first list is in.
    pub(super) position: Option<ResourceVersion>,
    /// A later version at which a check found the cluster equal to the store as it is now.
    confirmed: Option<ResourceVersion>,
    pub(super) error: Option<Arc<Error>>,
    pub(super) stop_reason: Option<StopReason>,
    /// How many lists have been taken in.
    pub(super) lists: u32,
    pub(super) checks_begun: u64,
    pub(super) last_check_passed: u64,
}

/// Why an informer will write no more.
#[derive(Clone, Debug)]
pub(crate) enum StopReason {
    Unserved(Arc<Error>),
    TooLarge(Arc<Error>),
    Aborted,
}

/// A cache's figures, for operators.
pub(crate) struct Summary {
    pub condition: Option<Condition>,
    pub objects: usize,
    pub bytes: usize,
    pub history_bytes: usize,
    pub relists: u32,
    pub position: ResourceVersion,
}

/// A consistent list in progress. Its result is at least as new as anything that any replica had
/// seen when it began.
pub(crate) struct Check {
    number: u64,
    position_before: Option<ResourceVersion>,
}

/// What a consistent list says about the store.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Agrees,
    /// The list has changes that the watch has yet to deliver.
    Lagging,
    /// The store holds a state that the cluster is not in, and was not in at that version.
    Diverged,
}

impl Cache {
    pub fn new(history_bytes: usize) -> Self {
        Self {
            store: Store::default(),
            history: History::new(history_bytes),
            slots: Slots::default(),
            position: None,
            confirmed: None,
            error: None,
            stop_reason: None,
            lists: 0,
            checks_begun: 0,
            last_check_passed: 0,
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn summary(&self) -> Summary {
        Summary {
            condition: match &self.stop_reason {
                Some(StopReason::TooLarge(error)) => Some(Condition::Failed(error.clone())),
                _ => self.condition(),
            },
            objects: self.store.len(),
            bytes: self.store.bytes(),
            history_bytes: self.history.bytes(),
            relists: self.lists.saturating_sub(1),
            position: self.position.clone().unwrap_or_default(),
        }
    }

    /// How many changes came since the oldest that a slot has yet to read.
    pub fn lag(&self, slot: SlotId) -> u64 {
        self.slots.first_unread(slot).map_or(0, |first| self.history.end() - first)
    }

    pub fn history_bytes(&self) -> usize {
        self.history.bytes()
    }

    pub fn shed_history(&mut self, bytes: usize) {
        self.history.shrink_to(self.history.bytes().saturating_sub(bytes));
    }

    pub fn is_too_large(&self) -> bool {
        matches!(self.stop_reason, Some(StopReason::TooLarge(_)))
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
            Some(StopReason::TooLarge(error)) => Err(Detach::Refused(error.clone())),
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
            (None, true) => Some(Condition::Loaded),
            (None, false) => None,
        }
    }

    /// The newest name for the store's present state.
    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        let version = self.confirmed.as_ref().or(self.position.as_ref())?.clone();
        Some(Checkpoint { version, digest: self.store.digest() })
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
            let change = Change::Deleted { old, last, cause: DeletionCause::Deleted };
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
    pub fn replace(&mut self, listed: Store, version: ResourceVersion, check: &Check) {
        let old = std::mem::replace(&mut self.store, listed.clone());
        if self.is_loaded() {
            for gone in old.objects().filter(|object| listed.get(object.key()).is_none()) {
                self.record(Record::Difference(inferred_deletion(gone.clone())), &version);
            }
            for new in listed.objects() {
                for change in changes_between(old.get(new.key()).cloned(), new.clone()) {
                    self.record(Record::Difference(change), &version);
                }
            }
            self.record(Record::Relisted, &version);
        } else {
            self.history.start_at(Checkpoint { version: version.clone(), digest: listed.digest() });
        }
        self.move_to(version);
        self.last_check_passed = check.number;
        self.lists = self.lists.saturating_add(1);
        self.error = None;
        self.slots.wake_all();
    }

    /// Marks the data stale, or pending if there is none yet, until the next [`Cache::replace`].
    pub fn report(&mut self, error: Error) {
        let reason = error.reason;
        if self.error.replace(Arc::new(error)).is_none_or(|old| old.reason != reason) {
            self.slots.wake_all();
        }
    }

    pub fn close(&mut self, stop_reason: StopReason) {
        if let StopReason::TooLarge(_) = self.stop_reason.get_or_insert(stop_reason) {
            self.store = Store::default();
            self.history.shrink_to(0);
            self.slots.sweep_snapshots(0);
        }
        self.slots.wake_all();
    }

    pub fn begin_check(&mut self) -> Check {
        self.checks_begun += 1;
        Check { number: self.checks_begun, position_before: self.position.clone() }
    }

    /// Compares the store with a consistent list. If they agree, those who wait for the list's
    /// version, or for proof that a cursor is not from the future, go on.
    pub fn judge(&mut self, listed: &Checkpoint, check: &Check) -> Verdict {
        let Some(position) = &self.position else { return Verdict::Lagging };
        if check.position_before.as_ref().is_some_and(|before| listed.version < *before) {
            return Verdict::Diverged;
        }
        if position.may_precede(&listed.version) {
            if listed.digest != self.store.digest() {
                return Verdict::Lagging;
            }
            self.confirmed = Some(listed.version.clone());
        } else if self.history.state_at(&listed.version).is_some_and(|at| at.0 != listed.digest) {
            return Verdict::Diverged;
        }
        self.last_check_passed = check.number;
        self.slots.wake_seekers();
        Verdict::Agrees
    }

    /// See [`Slots::sweep_snapshots`].
    pub fn sweep_snapshots(&mut self, max_idle_sweeps: u32) {
        self.slots.sweep_snapshots(max_idle_sweeps);
    }

    fn record(&mut self, record: Record, version: &ResourceVersion) {
        let checkpoint = Checkpoint { version: version.clone(), digest: self.store.digest() };
        let (seq, mut fan_out) = (self.history.end(), 0);
        match record.change() {
            Some(change) => fan_out = self.slots.dispatch(seq, change),
            None => self.slots.dispatch_relisted(seq),
        }
        self.history.push(Arc::new(Entry { record, checkpoint, fan_out }));
    }

    fn move_to(&mut self, version: ResourceVersion) {
        self.position = Some(version);
        self.confirmed = None;
        self.slots.wake_seekers();
    }
}

/// Compares by content, as a new schema default changes an object but not its version.
fn changes_between(old: Option<Arc<Object>>, new: Arc<Object>) -> impl Iterator<Item = Change> {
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
