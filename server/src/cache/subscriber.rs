//! The reading side of a cache. A fresh watch, a resume, a slow reader and a switch of replica all
//! take the one path here.

use std::{ops::Range, sync::Arc};

use super::{
    Batch, Cache, Closure, Condition, Cursor, DeletionCause, Detach, Entry, Event, Key, Mark,
    QueryHash, Reader, Record, Selection, Seq, SharedCache, SlotId, SnapshotReason, Start, Step,
    Store, Version, Wake,
};

/// Bounds on the work of one step, so that a subscriber that matches little still yields.
const ENTRIES_PER_STEP: Seq = 64;
const OBJECTS_PER_STEP: usize = 2048;
/// Either of them, with a filter or a projection.
pub(super) const COSTLY_PER_STEP: usize = 16;

enum Phase {
    /// Waiting for the informer to load, or to reach where the stream begins.
    Seeking {
        first_useful_check: Option<u64>,
    },
    Snapshot {
        after: Option<Key>,
    },
    Following,
    /// Deleting what remains of a kind that went away.
    Retiring {
        after: Option<Key>,
    },
    Retired,
}

/// What to do once the lock is released.
enum Work {
    Scan(Store),
    Replay(Seq, Vec<Arc<Entry>>),
    Done(Step),
    /// Only what was noted in the batch.
    Send,
}

pub(crate) struct Subscriber {
    cache: SharedCache,
    slot: SlotId,
    selection: Arc<Selection>,
    query: QueryHash,
    reader: Reader,
    phase: Phase,
    /// The cursor is at a version that the informer's watch has not reached.
    ahead: bool,
    owes_synced: bool,
    started: bool,
}

impl Subscriber {
    pub fn new(
        cache: SharedCache,
        selection: Arc<Selection>,
        query: QueryHash,
        reader: Reader,
        waker: Arc<dyn Wake>,
    ) -> Self {
        let slot = cache.lock().slots.add_subscriber(selection.clone(), waker);
        Self {
            cache,
            slot,
            selection,
            query,
            reader,
            phase: Phase::Seeking { first_useful_check: None },
            ahead: false,
            owes_synced: true,
            started: false,
        }
    }

    pub fn slot(&self) -> SlotId {
        self.slot
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub fn reader_mut(&mut self) -> &mut Reader {
        &mut self.reader
    }

    /// Whether it found its place in the informer, as opposed to only waiting for that.
    pub fn has_started(&self) -> bool {
        self.started
    }

    pub fn step(&mut self) -> Step {
        let mut batch = Batch::new(self.reader.cursor.clone());
        let work = self.plan(&mut self.cache.clone().lock(), &mut batch);
        match work {
            Work::Scan(store) => self.scan(&store, &mut batch),
            Work::Replay(first, entries) => match self.replay(&entries, &mut batch) {
                Ok(count) => self.cache.lock().slots.look(self.slot).unread.start = first + count,
                Err(detach) => return Step::Detach(detach),
            },
            Work::Done(step) if batch.events.is_empty() => return step,
            Work::Done(_) | Work::Send => {}
        }
        batch.cursor = self.reader.cursor.clone();
        Step::Send(batch)
    }

    fn plan(&mut self, cache: &mut Cache, batch: &mut Batch) -> Work {
        let unread = cache.slots.look(self.slot).unread.clone();
        match &cache.closure {
            Some(Closure::Aborted) => return Work::Done(Step::Detach(Detach::Aborted)),
            Some(Closure::TooLarge(error)) => {
                return Work::Done(Step::Detach(Detach::Refused(error.clone())));
            }
            Some(Closure::Unserved(_)) | None => {}
        }
        match self.phase {
            Phase::Seeking { .. } => self.seek(cache, batch),
            Phase::Snapshot { .. } => match cache.slots.read_snapshot(self.slot) {
                Some(store) => Work::Scan(store),
                None => self.restart(cache, batch),
            },
            Phase::Following => self.follow(cache, unread, batch),
            Phase::Retiring { .. } => Work::Scan(cache.store.clone()),
            Phase::Retired => Work::Done(Step::Detach(Detach::Unserved)),
        }
    }

    fn seek(&mut self, cache: &mut Cache, batch: &mut Batch) -> Work {
        if let Some(refusal) = cache.refusal().filter(|_| !self.started) {
            return Work::Done(Step::Detach(Detach::Refused(refusal.clone())));
        }
        if cache.is_closed() {
            return Work::Done(Step::Detach(Detach::Unserved));
        }
        let work = match cache.mark().zip(cache.position.clone()) {
            Some((now, position)) => self.place(cache, now, &position, batch),
            None => Work::Done(Step::Idle),
        };
        let waiting = matches!(self.phase, Phase::Seeking { .. });
        cache.slots.set_seeking(self.slot, waiting);
        self.started |= !waiting;
        if waiting && cache.trouble.is_some() {
            self.announce(cache.condition(), batch);
        }
        work
    }

    /// Finds where in a loaded cache the stream begins, or says why it cannot begin yet.
    fn place(
        &mut self,
        cache: &mut Cache,
        now: Mark,
        position: &Version,
        batch: &mut Batch,
    ) -> Work {
        let mut checked = false;
        if let Phase::Seeking { first_useful_check } = &mut self.phase {
            checked = cache.last_check_passed
                >= *first_useful_check.get_or_insert(cache.checks_begun + 1);
        }
        let (query, cursor) = (self.query, self.reader.cursor.clone());
        match self.reader.start.clone() {
            Start::After(version) | Start::AtLeast(version)
                if position.is_numeric() && !version.is_numeric() =>
            {
                Work::Done(Step::Detach(Detach::BadVersion))
            }
            Start::AtLeast(version)
                if now.version >= version || (checked && !version.is_numeric()) =>
            {
                self.snapshot(cache, now, SnapshotReason::Initial, batch)
            }
            Start::AtLeast(_) => Work::Done(Step::Behind),
            Start::After(version) if *position < version => self.resume(
                cache,
                Cursor { query, mark: Mark { version, ..now }, exact: false },
                None,
            ),
            Start::After(version) => match cache.history.state_at(&version) {
                Some((digest, next)) => {
                    let cursor = Cursor { query, mark: Mark { version, digest }, exact: true };
                    self.resume(cache, cursor, Some(next))
                }
                None => Work::Done(Step::Detach(Detach::Expired)),
            },
            Start::Cursor(reason) if cursor.query != query => {
                self.snapshot(cache, now, reason, batch)
            }
            // The client has seen a later version than this replica, which must not take it back.
            Start::Cursor(reason) if *position < cursor.mark.version => {
                match (now.digest == cursor.mark.digest, cursor.exact) {
                    (true, true) => self.resume(cache, cursor, None),
                    (true, false) => self.snapshot(cache, cursor.mark, reason, batch),
                    (false, _) if checked => self.snapshot(cache, now, reason, batch),
                    (false, _) => Work::Done(Step::Behind),
                }
            }
            Start::Cursor(reason) => match cache.history.state_at(&cursor.mark.version) {
                Some((digest, next)) if cursor.exact && digest == cursor.mark.digest => {
                    self.resume(cache, cursor, Some(next))
                }
                _ => self.snapshot(cache, now, reason, batch),
            },
        }
    }

    /// Follows from an entry, or with `None` from a cursor that the informer has yet to reach.
    fn resume(&mut self, cache: &mut Cache, cursor: Cursor, next: Option<Seq>) -> Work {
        let end = cache.history.end();
        cache.slots.look(self.slot).unread = next.unwrap_or(end)..end;
        self.ahead = next.is_none();
        self.reader.cursor = cursor;
        self.phase = Phase::Following;
        Work::Send
    }

    fn snapshot(
        &mut self,
        cache: &mut Cache,
        mark: Mark,
        reason: SnapshotReason,
        batch: &mut Batch,
    ) -> Work {
        let end = cache.history.end();
        cache.slots.look(self.slot).unread = end..end;
        cache.slots.hold_snapshot(self.slot, cache.store.clone());
        self.ahead = cache.position.as_ref().is_some_and(|position| *position < mark.version);
        self.reader.cursor = Cursor { query: self.query, mark, exact: false };
        self.reader.start = Start::Cursor(SnapshotReason::CursorUnusable);
        self.phase = Phase::Snapshot { after: None };
        batch.note(Event::Snapshot(reason));
        Work::Scan(cache.store.clone())
    }

    /// Starts over, for a client that read too slowly.
    fn restart(&mut self, cache: &mut Cache, batch: &mut Batch) -> Work {
        match (&self.reader.start, cache.mark()) {
            (Start::After(_), _) | (_, None) => Work::Done(Step::Detach(Detach::Expired)),
            (_, Some(now)) if !self.ahead || cache.is_closed() => {
                self.snapshot(cache, now, SnapshotReason::FellBehind, batch)
            }
            _ => {
                self.reader.start = Start::Cursor(SnapshotReason::FellBehind);
                self.phase = Phase::Seeking { first_useful_check: None };
                Work::Send
            }
        }
    }

    fn follow(&mut self, cache: &mut Cache, unread: Range<Seq>, batch: &mut Batch) -> Work {
        if !unread.is_empty() {
            let most =
                if self.selection.is_costly() { COSTLY_PER_STEP as Seq } else { ENTRIES_PER_STEP };
            let end = unread.end.min(unread.start + most);
            return match cache.history.read(unread.start..end) {
                Some(entries) => Work::Replay(unread.start, entries),
                None => self.restart(cache, batch),
            };
        }
        if let Some(now) = cache.mark() {
            self.ahead &= cache.position.as_ref() < Some(&self.reader.cursor.mark.version);
            if !self.ahead {
                let mark = Mark { version: cache.position.clone().unwrap_or_default(), ..now };
                self.reader.cursor = Cursor { query: self.query, mark, exact: true };
            }
        }
        if let Some(Closure::Unserved(error)) = &cache.closure {
            if let Start::After(_) = self.reader.start {
                return Work::Done(Step::Detach(Detach::Expired));
            }
            self.reader.cursor.exact = false;
            self.phase = Phase::Retiring { after: None };
            self.announce(Some(Condition::Pending(error.clone())), batch);
            return Work::Send;
        }
        self.announce(cache.condition(), batch);
        if std::mem::take(&mut self.owes_synced) {
            batch.note(Event::Synced(self.reader.cursor.mark.version.clone()));
        }
        Work::Done(Step::Idle)
    }

    /// Returns how many of the entries it dealt with.
    fn replay(&mut self, entries: &[Arc<Entry>], batch: &mut Batch) -> Result<Seq, Detach> {
        let by_version = matches!(self.reader.start, Start::After(_));
        let mut count = 0;
        for entry in entries {
            if by_version && !matches!(entry.record, Record::Watched(_)) {
                return if batch.events.is_empty() { Err(Detach::Expired) } else { Ok(count) };
            }
            let is_past = self.ahead && entry.mark.version <= self.reader.cursor.mark.version;
            match entry.change().map(|change| self.selection.translate(change)) {
                None => self.announce(Some(Condition::Relisted), batch),
                Some(None) => {}
                Some(Some(_)) if is_past && by_version => {}
                // The client has seen this change, unless etcd was restored. Only digests can tell.
                Some(Some(_)) if is_past => {
                    self.phase = Phase::Seeking { first_useful_check: None };
                    break;
                }
                Some(Some(event)) => {
                    if !batch.offer(event) {
                        break;
                    }
                    batch.audience = batch.audience.max(entry.audience);
                }
            }
            count += 1;
            if !is_past {
                self.ahead = false;
                self.reader.cursor.mark = entry.mark.clone();
                self.reader.cursor.exact = !matches!(entry.record, Record::Difference(_));
            }
            if batch.is_full() {
                break;
            }
        }
        Ok(count)
    }

    fn scan(&mut self, store: &Store, batch: &mut Batch) {
        let retiring = matches!(self.phase, Phase::Retiring { .. });
        let (Phase::Snapshot { after } | Phase::Retiring { after }) = &mut self.phase else {
            return;
        };
        let (mut last, mut costly) = (None, 0);
        let mut objects = store.candidates(&self.selection, after.as_ref()).enumerate();
        let finished = objects.all(|(count, object)| {
            let event = || match retiring {
                true => Event::Deleted(self.selection.part_of(object), DeletionCause::Unserved),
                false => Event::Added(self.selection.part_of(object)),
            };
            costly += usize::from(self.selection.is_costly() && self.selection.may_match(object));
            let taken = count < OBJECTS_PER_STEP
                && costly <= COSTLY_PER_STEP
                && (!self.selection.matches(object) || batch.offer(event()));
            if taken {
                last = Some(object.key());
            }
            taken
        });
        if let Some(last) = last {
            *after = Some(last.clone());
        }
        if finished && retiring {
            self.phase = Phase::Retired;
        } else if finished && !batch.is_full() {
            self.finish_snapshot(batch);
        }
    }

    fn finish_snapshot(&mut self, batch: &mut Batch) {
        let condition = {
            let mut cache = self.cache.lock();
            cache.slots.release_snapshot(self.slot);
            cache.condition()
        };
        self.announce(condition, batch);
        batch.note(Event::Synced(self.reader.cursor.mark.version.clone()));
        self.reader.cursor.exact = true;
        self.owes_synced = false;
        self.phase = Phase::Following;
    }

    fn announce(&mut self, condition: Option<Condition>, batch: &mut Batch) {
        if let Some(news) = condition.and_then(|condition| self.reader.told.update(condition)) {
            batch.note(Event::Condition(news));
        }
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.cache.lock().slots.remove(self.slot);
    }
}
