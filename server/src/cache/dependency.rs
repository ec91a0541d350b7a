//! A tracked reference's position in a cache. Unlike a subscriber, it only needs to know that
//! something changed, so it is small and may skip changes.

use std::{convert::Infallible, ops::Range, sync::Arc};

use parking_lot::MutexGuard;

use super::{
    Cache, Condition, DeletionCause, Detach, Event, Owner, Seq, SharedCache, SlotId, Store,
    store::OBJECTS_PER_SCAN,
};
use crate::{
    model::{Key, ResourceVersion},
    query::{Etag, Selection},
};

/// A reference that is further behind than this reports only the newest change.
const MAX_UNMERGED: Seq = 512;
/// These bound the work of one poll, for a selection that has a filter or a projection.
const FILTERED_PER_POLL: Seq = 1;
const PROJECTED_PER_POLL: Seq = 16;

/// A reason to fire a trigger.
#[derive(Debug)]
pub(crate) enum Signal {
    /// Anything may have changed.
    CatchUp,
    /// The sequence number identifies the change among all references that it matches.
    Changed(Event, Option<Seq>),
}

/// What happened since the last poll.
#[derive(Debug)]
pub(crate) struct Update {
    pub condition: Option<Condition>,
    pub signals: Vec<Signal>,
    /// What the client had read was found to be current.
    pub is_unchanged: bool,
    pub position: ResourceVersion,
}

enum State {
    /// Waiting for the informer's first list.
    Loading,
    /// Finding out whether what the client has read is still so. Boxed, to keep a reference small.
    Verifying(Box<Verification>),
    /// Reporting changes. Comparing `lists` with the cache's count reveals a relist.
    Following { lists: u32 },
    /// The kind is gone, and that has been reported.
    Retired,
}

/// Goes through a snapshot of the store, a few objects at a time.
struct Verification {
    expected: Etag,
    found: Etag,
    after: Option<Key>,
    lists: u32,
}

impl Verification {
    /// Returns whether there may be more. This runs the selection's filter.
    fn add_some(&mut self, store: &Store, selection: &Selection) -> bool {
        let mut room = views_per_poll(selection);
        for (scanned, object) in (1..).zip(store.candidates(selection, self.after.as_ref())) {
            if selection.may_match(object) {
                selection.view(object, object).inspect(|view| self.found.add(selection, view));
                room -= 1;
            }
            if room == 0 || scanned == OBJECTS_PER_SCAN {
                self.after = Some(object.key().clone());
                return true;
            }
        }
        false
    }
}

fn views_per_poll(selection: &Selection) -> Seq {
    match (selection.has_filter(), selection.is_expensive()) {
        (true, _) => FILTERED_PER_POLL,
        (false, true) => PROJECTED_PER_POLL,
        (false, false) => MAX_UNMERGED,
    }
}

pub(crate) struct Dependency {
    cache: SharedCache,
    slot: SlotId,
    state: State,
}

impl Dependency {
    pub fn new(cache: SharedCache, selection: Arc<Selection>, owner: Owner) -> Self {
        let slot = cache.lock().add_slot(selection, owner);
        Self { cache, slot, state: State::Loading }
    }

    pub fn is_behind(&self) -> bool {
        self.cache.lock().lag(self.slot) > 0
    }

    /// With `merge`, only the newest change is reported. This runs the selection's filter.
    ///
    /// Once the informer is loaded it takes `read`, and catches up only if that is out of date.
    pub fn poll(&mut self, merge: bool, read: &mut Option<Box<Etag>>) -> Result<Update, Detach> {
        let mut cache = self.cache.lock();
        cache.check_running()?;
        let unread = cache.poll_slot(self.slot);
        // What comes during a verification is kept for after it.
        if !matches!(self.state, State::Verifying(_)) {
            cache.slots.slot(self.slot).unread.start = unread.end;
        }
        let mut update = Update {
            condition: cache.condition(),
            signals: Vec::new(),
            is_unchanged: false,
            position: cache.position.clone().unwrap_or_default(),
        };
        match &mut self.state {
            State::Retired => return Err(Detach::Unserved),
            State::Loading => {
                cache.check_joinable()?;
                let lists = cache.lists;
                if !cache.is_loaded() {
                    return Ok(update);
                }
                self.state = match read.take() {
                    Some(expected) => {
                        cache.open_snapshot(self.slot);
                        cache.slots.slot(self.slot).wake();
                        let (expected, found) = (*expected, Etag::default());
                        State::Verifying(
                            Verification { expected, found, after: None, lists }.into(),
                        )
                    }
                    None => {
                        update.signals.push(Signal::CatchUp);
                        State::Following { lists }
                    }
                };
            }
            State::Verifying(verification) => {
                let store = cache.snapshots.read(self.slot);
                let selection = cache.slots.slot(self.slot).selection.clone();
                cache.slots.slot(self.slot).wake();
                drop(cache);
                if store.as_ref().is_some_and(|store| verification.add_some(store, &selection)) {
                    return Ok(update);
                }
                update.is_unchanged =
                    store.is_some() && verification.found == verification.expected;
                update.signals.extend((!update.is_unchanged).then_some(Signal::CatchUp));
                self.state = State::Following { lists: verification.lists };
                self.cache.lock().snapshots.close(self.slot);
            }
            &mut State::Following { lists } => {
                // A relist is reported by a live condition, so while stale it has to wait.
                let is_live = update.condition.as_ref().is_some_and(Condition::is_live);
                let reported = if is_live { cache.lists } else { lists };
                if lists != reported {
                    // Namespaces that are left out are named again after this.
                    if update.condition.replace(Condition::Relisted) != Some(Condition::Loaded) {
                        cache.slots.slot(self.slot).wake();
                    }
                }
                self.state = follow(cache, self.slot, unread, merge, reported, &mut update);
            }
        }
        Ok(update)
    }
}

/// Turns unread history into signals. It releases the lock before it runs any filter.
fn follow(
    mut cache: MutexGuard<'_, Cache>,
    slot: SlotId,
    unread: Range<Seq>,
    merge: bool,
    lists: u32,
    update: &mut Update,
) -> State {
    let selection = cache.slots.slot(slot).selection.clone();
    let first =
        unread.start.max(unread.end.saturating_sub(MAX_UNMERGED)).max(cache.history.start());
    let end = unread.end.clamp(first, first + views_per_poll(&selection));
    let entries = cache.history.read(first..end).unwrap_or_default();
    let (mut state, mut remains) = (State::Following { lists }, None);
    if end < unread.end {
        cache.slots.slot(slot).unread.start = end;
        cache.slots.slot(slot).wake();
    } else if let Some(error) = cache.unserved().cloned() {
        update.condition = Some(Condition::Pending(error));
        (state, remains) = (State::Retired, Some(cache.store.clone()));
        cache.slots.slot(slot).wake();
    }
    drop(cache);

    let skipped = !unread.is_empty() && first > unread.start;
    let mut changes = entries.iter().enumerate().filter_map(|(offset, entry)| {
        let Ok(event) = entry.change()?.event(|(a, b)| Ok::<_, Infallible>(selection.view(a, b)));
        Some(Signal::Changed(event?, Some(first + offset as Seq)))
    });
    if merge || skipped {
        update.signals.extend(changes.next_back().or(skipped.then_some(Signal::CatchUp)));
    } else {
        update.signals.extend(changes);
    }
    update.signals.extend(remains.and_then(|store| unserved(&store, &selection)));
    state
}

/// One signal for all the matching objects of a kind that is gone, if there were any.
fn unserved(store: &Store, selection: &Selection) -> Option<Signal> {
    let object = store.candidates(selection, None).find(|object| selection.may_match(object))?;
    Some(match selection.has_filter() {
        // Finding an object that passes the filter could mean running it on the whole store.
        true => Signal::CatchUp,
        false => Signal::Changed(Event::Deleted(object.clone(), DeletionCause::Unserved), None),
    })
}

impl Drop for Dependency {
    fn drop(&mut self) {
        let mut cache = self.cache.lock();
        cache.slots.remove(self.slot);
        cache.snapshots.close(self.slot);
    }
}
