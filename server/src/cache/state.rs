//! The writing side of a cache: what an informer does to it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    Change, Condition, DeletionCause, Entry, Mark, Object, Record, SlotId, Store, Version,
    history::History, slots::Slots,
};
use crate::error::{Error, Reason};

/// The lock is held to change the store, or to copy pointers out of it; never to encode or send.
pub(crate) type SharedCache = Arc<Mutex<Cache>>;

pub(crate) struct Cache {
    pub(super) store: Store,
    pub(super) history: History,
    pub(super) slots: Slots,
    /// The version that the watch has reached. `None` until the first list is in.
    pub(super) position: Option<Version>,
    /// A later version at which a check found the cluster equal to the store as it is now.
    confirmed: Option<Version>,
    pub(super) trouble: Option<Arc<Error>>,
    pub(super) closure: Option<Closure>,
    /// How many lists have been taken in.
    pub(super) lists: u32,
    pub(super) checks_begun: u64,
    pub(super) last_check_passed: u64,
}

/// Why an informer will write no more.
#[derive(Clone, Debug)]
pub(crate) enum Closure {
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
    pub position: Version,
}

/// A consistent list in progress. Its result is at least as new as anything that any replica had
/// seen when it began.
pub(crate) struct Check {
    number: u64,
    position_before: Option<Version>,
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
            trouble: None,
            closure: None,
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
            condition: match &self.closure {
                Some(Closure::TooLarge(error)) => Some(Condition::Failed(error.clone())),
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
        matches!(self.closure, Some(Closure::TooLarge(_)))
    }

    pub fn is_loaded(&self) -> bool {
        self.position.is_some()
    }

    pub fn is_closed(&self) -> bool {
        self.closure.is_some()
    }

    /// The apiserver's refusal, while the gateway lacks the right to this informer.
    pub fn refusal(&self) -> Option<&Arc<Error>> {
        self.trouble.as_ref().filter(|error| error.reason == Reason::GatewayForbidden)
    }

    /// `None` while the first list is under way and nothing has gone wrong.
    pub fn condition(&self) -> Option<Condition> {
        match (&self.trouble, self.is_loaded()) {
            (Some(error), true) => Some(Condition::Stale(error.clone())),
            (Some(error), false) => Some(Condition::Pending(error.clone())),
            (None, true) => Some(Condition::Loaded),
            (None, false) => None,
        }
    }

    /// The newest name for the store's present state.
    pub(super) fn mark(&self) -> Option<Mark> {
        let version = self.confirmed.as_ref().or(self.position.as_ref())?.clone();
        Some(Mark { version, digest: self.store.digest() })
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

    pub fn bookmark(&mut self, version: Version) {
        if self.position.as_ref().is_some_and(|position| position.may_precede(&version)) {
            let confirmed = self.confirmed.take().filter(|confirmed| *confirmed > version);
            self.move_to(version);
            self.confirmed = confirmed;
        }
    }

    /// Takes a complete list. After the first, subscribers get its differences from the store.
    pub fn replace(&mut self, listed: Store, version: Version, check: &Check) {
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
            self.history.start_at(Mark { version: version.clone(), digest: listed.digest() });
        }
        self.move_to(version);
        self.last_check_passed = check.number;
        self.lists = self.lists.saturating_add(1);
        self.trouble = None;
        self.slots.wake_all();
    }

    /// Marks the data stale, or pending if there is none yet, until the next [`Cache::replace`].
    pub fn report(&mut self, trouble: Error) {
        if self
            .trouble
            .replace(Arc::new(trouble.clone()))
            .is_none_or(|t| t.reason != trouble.reason)
        {
            self.slots.wake_all();
        }
    }

    pub fn close(&mut self, closure: Closure) {
        if let Closure::TooLarge(_) = self.closure.get_or_insert(closure) {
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
    pub fn judge(&mut self, listed: &Mark, check: &Check) -> Verdict {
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
    pub fn sweep_snapshots(&mut self, most_idle_sweeps: u32) {
        self.slots.sweep_snapshots(most_idle_sweeps);
    }

    fn record(&mut self, record: Record, version: &Version) {
        let mark = Mark { version: version.clone(), digest: self.store.digest() };
        let (seq, mut audience) = (self.history.end(), 0);
        match record.change() {
            Some(change) => audience = self.slots.dispatch(seq, change),
            None => self.slots.dispatch_relisted(seq),
        }
        self.history.push(Arc::new(Entry { record, mark, audience }));
    }

    fn move_to(&mut self, version: Version) {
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
