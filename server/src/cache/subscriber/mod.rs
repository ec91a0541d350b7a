//! The reading side of a cache. A new watch, a resumed one, a slow one and one that comes from
//! another replica all go through the same states.
//!
//! A cursor is *exact* if the client holds just the objects that its digest names; inside a snapshot
//! it does not. A *check* compares the cache with the apiserver. It lets the cache vouch for a
//! version that its watch has not reached, which is then its `version` but not yet its `position`.
//!
//! Each step plans under the cache's lock, copying only pointers, and then builds its batch without
//! the lock. It never runs a filter or a projection, but asks its caller to.

mod seek;

use std::{ops::Range, sync::Arc};

use super::{
    Batch, Cache, Change, Checkpoint, ClientState, Condition, Cursor, DeletionCause, Detach, Entry,
    Event, Held, Owner, QueryHash, Record, Seq, SharedCache, SlotId, SnapshotReason, Stage, Start,
    Step, Store, store::Scanned, tally::Tally,
};
use crate::{
    model::{Key, Object, ResourceVersion},
    query::{Evaluated, Evaluation, Selection, ViewInput},
};

/// Bounds the work of one step, so that a subscriber that matches little still yields.
const ENTRIES_PER_STEP: Seq = 64;

enum State {
    /// Waiting for the informer to load, or to reach where the stream begins. A cursor is known to be
    /// from another history only after a check that started during this wait.
    Seeking {
        first_useful_check: Option<u64>,
        is_tallied: bool,
    },
    /// Working out the digest where the stream begins: that of the store as it is, less the entries
    /// since.
    Tallying {
        first_useful_check: u64,
        /// Until the store is done: the last key that was added.
        after: Option<Option<Key>>,
        to_undo: Range<Seq>,
        then: Alignment,
    },
    /// Sending the objects of a snapshot, in key order.
    Snapshot {
        after: Option<Key>,
        held: Option<Arc<Held>>,
        then: Alignment,
    },
    /// Sending changes from the history.
    Following(Alignment),
    /// Sending a deletion for each remaining object of a kind that is no longer served.
    DeletingAll {
        after: Option<Key>,
    },
    AllDeleted,
}

/// Where the client's cursor is, relative to the informer's watch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Alignment {
    CaughtUp,
    /// The cursor has a version that the watch has not reached, as after a change of replica.
    /// Changes up to that version must not be sent.
    ClientAhead,
}

/// What to do once the lock is released.
enum Work {
    Scan(Store),
    Replay(Seq, Vec<Arc<Entry>>),
    Tally(Store),
    Undo(Vec<Arc<Entry>>),
    /// The client has seen these.
    Skip(Vec<Arc<Entry>>),
    /// Send what the batch already has, if anything, and step again.
    Continue,
    /// Send the batch, or return this step if it is empty.
    SendOr(Step),
}

pub(crate) struct Subscriber {
    cache: SharedCache,
    slot: SlotId,
    selection: Arc<Selection>,
    query: QueryHash,
    pub client: ClientState,
    state: State,
    /// Of the store before the first unread entry.
    tally: Tally,
}

const SEEKING: State = State::Seeking { first_useful_check: None, is_tallied: false };

impl Subscriber {
    pub fn new(
        cache: SharedCache,
        selection: Arc<Selection>,
        query: QueryHash,
        mut client: ClientState,
        owner: Owner,
    ) -> Self {
        // A stream that changes informers goes on from what it was last sent.
        if let (Start::After(version), Stage::Started | Stage::Synced) =
            (&mut client.start, client.stage)
        {
            version.clone_from(&client.cursor.checkpoint.version);
        }
        let mut locked = cache.lock();
        let slot = locked.add_slot(selection.clone(), owner);
        locked.slots.slot(slot).is_subscriber = true;
        drop(locked);
        Self {
            tally: Tally::new(&selection),
            cache,
            slot,
            selection,
            query,
            client,
            state: SEEKING,
        }
    }

    pub fn slot(&self) -> SlotId {
        self.slot
    }

    /// The store that its snapshot is of, while it is sending one.
    pub fn snapshot_store(&self) -> Option<Store> {
        self.cache.lock().snapshots.read(self.slot)
    }

    /// `evaluated` has the results of the last [`Step::Evaluate`], if that was the last step.
    pub fn step(&mut self, evaluated: &Evaluated) -> Step {
        let mut batch = Batch::new(self.client.cursor.clone());
        match self.fill(evaluated, &mut batch) {
            Ok(Some(step)) if batch.events.is_empty() => step,
            Err(detach) if batch.events.is_empty() => Step::Detach(detach),
            _ => {
                batch.cursor = self.client.cursor.clone();
                Step::Send(batch)
            }
        }
    }

    /// Returns the step to take if the batch stays empty.
    fn fill(&mut self, evaluated: &Evaluated, batch: &mut Batch) -> Result<Option<Step>, Detach> {
        let work = self.plan(&mut self.cache.clone().lock(), batch)?;
        let evaluation = match work {
            Work::Scan(store) => self.scan(&store, evaluated, batch),
            Work::Replay(first, entries) => {
                let (count, evaluation) = self.replay(&entries, evaluated, batch)?;
                let slots = &mut self.cache.lock().slots;
                slots.slot(self.slot).unread.start = first + count;
                // It has all of a namespace's changes, though the last of them did not match.
                let is_reselected = |it: &Arc<Entry>| matches!(it.record, Record::Reselected(_));
                self.client.cursor.exact |= entries.last().is_some_and(is_reselected)
                    && matches!(self.state, State::Following(Alignment::CaughtUp))
                    && slots.get(self.slot).is_some_and(|slot| slot.unread.is_empty())
                    && slots.deferred_with(self.slot).is_none();
                // The entries know only of the subscribers that the writer woke itself.
                batch.fan_out += slots.deferred_with(self.slot).map_or(0, |it| it.fan_out);
                evaluation
            }
            Work::Tally(store) => {
                if let State::Tallying { after: scan, .. } = &mut self.state {
                    scan.take_if(|after| !self.tally.add_some(&store, &self.selection, after));
                }
                None
            }
            Work::Undo(entries) => {
                changes(&entries).for_each(|change| self.tally.undo(change, &self.selection));
                None
            }
            Work::Skip(entries) => {
                changes(&entries).for_each(|change| self.tally.apply(change, &self.selection));
                None
            }
            Work::Continue => None,
            Work::SendOr(step) => return Ok(Some(step)),
        };
        Ok(evaluation.map(Step::Evaluate))
    }

    fn plan(&mut self, cache: &mut Cache, batch: &mut Batch) -> Result<Work, Detach> {
        self.tally.digest.add(cache.slots.stop_skipping(self.slot));
        let unread = cache.poll_slot(self.slot);
        cache.check_running()?;
        // Clients hold back a live condition that comes before `synced`, and may drop it.
        if matches!(self.state, State::Following(_)) && self.client.stage == Stage::Synced {
            let conditions = self.client.condition.filter_failure_if_live(&self.selection);
            batch.events.extend(conditions.into_iter().map(Event::Condition));
        }
        match self.state {
            State::Seeking { first_useful_check, is_tallied } => {
                let first_useful_check = first_useful_check.unwrap_or(cache.checks_begun + 1);
                self.state =
                    State::Seeking { first_useful_check: Some(first_useful_check), is_tallied };
                self.seek(cache, first_useful_check, batch)
            }
            State::Tallying { .. } => Ok(self.go_on_tallying(cache)),
            State::Snapshot { then, .. } => match cache.snapshots.read(self.slot) {
                Some(store) => Ok(Work::Scan(store)),
                None => self.restart(cache, then, batch),
            },
            State::Following(alignment) if unread.is_empty() => self.idle(cache, alignment, batch),
            State::Following(alignment) => match cache.history.read(next_entries(&unread)) {
                Some(entries) => Ok(Work::Replay(unread.start, entries)),
                None => self.restart(cache, alignment, batch),
            },
            State::DeletingAll { .. } => Ok(Work::Scan(cache.store.clone())),
            State::AllDeleted => Err(Detach::Unserved),
        }
    }

    fn snapshot(&mut self, cache: &mut Cache, reason: SnapshotReason, batch: &mut Batch) -> Work {
        let version = cache.version().cloned().unwrap_or_default();
        self.snapshot_at(cache, (cache.history.end(), version), reason, batch)
    }

    /// Sends the store as it was before an entry: either now, or when another snapshot was taken.
    fn snapshot_at(
        &mut self,
        cache: &mut Cache,
        (seq, version): (Seq, ResourceVersion),
        reason: SnapshotReason,
        batch: &mut Batch,
    ) -> Work {
        cache.slots.slot(self.slot).unread = seq..cache.history.end();
        cache.snapshots.open(self.slot, seq, &cache.store, cache.position());
        let (held, then) = (self.client.held.take(), alignment(cache, &version));
        self.state = State::Snapshot { after: None, held, then };
        self.tally = Tally::new(&self.selection);
        let checkpoint = Checkpoint { version, digest: self.tally.digest };
        self.client.cursor = Cursor { query: self.query, checkpoint, exact: false };
        // Should the stream have to find its start again, it does so from its cursor.
        self.client.start = Start::Cursor(SnapshotReason::CursorUnusable);
        batch.push(Event::Snapshot(reason));
        cache.snapshots.read(self.slot).map_or(Work::Continue, Work::Scan)
    }

    /// Starts over, because the history or the snapshot that the client was reading is gone.
    fn restart(
        &mut self,
        cache: &mut Cache,
        alignment: Alignment,
        batch: &mut Batch,
    ) -> Result<Work, Detach> {
        match (&self.client.start, cache.version().cloned()) {
            (Start::After(_), _) | (_, None) => Err(Detach::Expired),
            (_, Some(now)) if alignment == Alignment::CaughtUp || cache.is_closed() => {
                // Slow readers gather on one snapshot. If each took its own, they could go on
                // pushing one another's out of the budget, and none would ever finish.
                let shared = cache.snapshots.successor(self.slot);
                let at = shared.unwrap_or((cache.history.end(), now));
                Ok(self.snapshot_at(cache, at, SnapshotReason::FellBehind, batch))
            }
            _ => {
                self.client.start = Start::Cursor(SnapshotReason::FellBehind);
                self.state = SEEKING;
                Ok(Work::Continue)
            }
        }
    }

    /// With nothing to read, moves the cursor past the changes that did not match.
    fn idle(
        &mut self,
        cache: &mut Cache,
        was: Alignment,
        batch: &mut Batch,
    ) -> Result<Work, Detach> {
        let now = alignment(cache, &self.client.cursor.checkpoint.version);
        if was == Alignment::CaughtUp || now == Alignment::CaughtUp {
            let version = cache.position.clone().unwrap_or_default();
            let checkpoint = Checkpoint { version, digest: self.tally.digest };
            self.client.cursor = Cursor { query: self.query, checkpoint, exact: true };
            self.state = State::Following(Alignment::CaughtUp);
        }
        if let Some(error) = cache.unserved() {
            if let Start::After(_) = self.client.start {
                return Err(Detach::Expired);
            }
            self.client.cursor.exact = false;
            self.state = State::DeletingAll { after: None };
            self.client.announce(Some(Condition::Pending(error.clone())), batch);
            return Ok(Work::Continue);
        }
        self.client.announce(cache.condition(), batch);
        if self.client.stage != Stage::Synced {
            self.client.synced(batch);
        }
        if matches!(self.state, State::Following(Alignment::CaughtUp)) {
            cache.slots.start_skipping(self.slot);
        }
        Ok(Work::SendOr(Step::Idle))
    }

    /// Returns how many of the entries it dealt with, and what has to run before the next.
    fn replay(
        &mut self,
        entries: &[Arc<Entry>],
        evaluated: &Evaluated,
        batch: &mut Batch,
    ) -> Result<(Seq, Option<Evaluation>), Detach> {
        let has_no_cursor = matches!(self.client.start, Start::After(_));
        let mut count = 0;
        for entry in entries {
            if has_no_cursor && !entry.is_continuous_from(&self.client.cursor.checkpoint.version) {
                return if batch.events.is_empty() {
                    Err(Detach::Expired)
                } else {
                    Ok((count, None))
                };
            }
            let client_has_seen = matches!(self.state, State::Following(Alignment::ClientAhead))
                && entry.checkpoint.version <= self.client.cursor.checkpoint.version;
            let view = |input: ViewInput<'_>| evaluated.view(&self.selection, input);
            let Ok(event) = entry.change().map(|change| change.event(view)).transpose() else {
                // A filter or a projection has yet to run on this entry.
                let inputs = changes(&entries[count as usize..]).flat_map(Change::view_inputs);
                let inputs = inputs.flatten();
                return Ok((count, Some(Evaluation::new(&self.selection, inputs))));
            };
            match event {
                // An entry without a change is the end of a relist.
                None => self.client.announce(Some(Condition::Relisted), batch),
                Some(None) => {}
                Some(Some(_)) if client_has_seen && has_no_cursor => {}
                // The client has seen this change, unless etcd was restored and the version reused.
                // Seeking again compares digests, which tells the two cases apart.
                Some(Some(_)) if client_has_seen => {
                    self.state = State::Seeking { first_useful_check: None, is_tallied: true };
                    break;
                }
                Some(Some(event)) => {
                    if !batch.try_push(event) {
                        break;
                    }
                    batch.fan_out = batch.fan_out.max(entry.fan_out);
                    self.client.held = None;
                }
            }
            count += 1;
            entry.change().inspect(|change| self.tally.apply(change, &self.selection));
            if !client_has_seen {
                self.state = State::Following(Alignment::CaughtUp);
                let version = entry.checkpoint.version.clone();
                self.client.cursor.checkpoint = Checkpoint { version, digest: self.tally.digest };
                self.client.cursor.exact =
                    matches!(entry.record, Record::Watched(_) | Record::Relisted { .. });
            }
            if batch.is_full() {
                break;
            }
        }
        Ok((count, None))
    }

    fn scan(
        &mut self,
        store: &Store,
        evaluated: &Evaluated,
        batch: &mut Batch,
    ) -> Option<Evaluation> {
        let (after, held, event): (_, _, fn(_) -> _) = match &mut self.state {
            State::Snapshot { after, held, .. } => (after, held.as_deref(), Event::Added),
            State::DeletingAll { after } => {
                (after, None, |it| Event::Deleted(it, DeletionCause::Unserved))
            }
            _ => return None,
        };
        let accept = |object: Arc<Object>| match held.is_some_and(|held| held.contains(&object)) {
            true => batch.try_keep(object.fingerprint()),
            false => batch.try_push(event(object)),
        };
        let scanned = store.scan(&self.selection, after, &mut self.tally, evaluated, accept);
        match (scanned, &self.state) {
            (Scanned::NotEvaluated(evaluation), _) => return Some(evaluation),
            (Scanned::All, State::DeletingAll { .. }) => self.state = State::AllDeleted,
            (Scanned::All, State::Snapshot { then, .. }) if !batch.is_full() => {
                self.state = State::Following(*then);
                self.finish_snapshot(batch);
            }
            _ => {}
        }
        None
    }

    fn finish_snapshot(&mut self, batch: &mut Batch) {
        let mut cache = self.cache.lock();
        cache.snapshots.close(self.slot);
        self.client.announce(cache.condition(), batch);
        self.client.synced(batch);
        self.client.cursor.checkpoint.digest = self.tally.digest;
        self.client.cursor.exact = true;
    }
}

fn changes(entries: &[Arc<Entry>]) -> impl Iterator<Item = &Change> {
    entries.iter().filter_map(|entry| entry.change())
}

fn next_entries(unread: &Range<Seq>) -> Range<Seq> {
    unread.start..unread.end.min(unread.start + ENTRIES_PER_STEP)
}

fn alignment(cache: &Cache, cursor: &ResourceVersion) -> Alignment {
    match cache.position.as_ref().is_some_and(|position| position < cursor) {
        true => Alignment::ClientAhead,
        false => Alignment::CaughtUp,
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let mut cache = self.cache.lock();
        cache.slots.remove(self.slot);
        cache.snapshots.close(self.slot);
    }
}
