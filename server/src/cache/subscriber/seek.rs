//! Finds where in a cache a stream begins: with a snapshot, or at an entry of the history.

use super::{Alignment, SEEKING, State, Subscriber, Work, alignment, next_entries};
use crate::{
    cache::{
        Batch, Cache, Checkpoint, Condition, Cursor, Detach, Seq, SnapshotReason, Stage, Start,
        Step, tally::Tally,
    },
    model::ResourceVersion,
};

impl Subscriber {
    pub(super) fn seek(
        &mut self,
        cache: &mut Cache,
        first_useful_check: u64,
        batch: &mut Batch,
    ) -> Result<Work, Detach> {
        // A stream that has data stays on an informer that lost its permission, and shows as stale.
        if self.client.stage == Stage::Waiting || !cache.is_loaded() || cache.is_closed() {
            cache.check_joinable()?;
        }
        let work = match cache.is_loaded() {
            true => self.find_start(cache, first_useful_check, batch)?,
            false => Work::SendOr(Step::Idle),
        };
        match (&self.state, &self.client.start) {
            (State::Seeking { .. }, start) => {
                let at_least = match start {
                    Start::AtLeast(version) => Some(version.clone()),
                    Start::After(_) | Start::Cursor(_) => None,
                };
                cache.slots.start_seeking(self.slot, at_least);
                self.client.announce(cache.condition().filter(|it| !it.is_live()), batch);
            }
            (State::Tallying { .. }, _) => {}
            _ => self.started(cache),
        }
        Ok(work)
    }

    fn started(&mut self, cache: &mut Cache) {
        cache.slots.stop_seeking(self.slot);
        self.client.stage = self.client.stage.max(Stage::Started);
    }

    fn find_start(
        &mut self,
        cache: &mut Cache,
        first_useful_check: u64,
        batch: &mut Batch,
    ) -> Result<Work, Detach> {
        let checked = cache.last_check_passed >= first_useful_check;
        let complete_to = cache.complete_to().cloned().unwrap_or_default();
        let is_numeric = complete_to.is_numeric();
        Ok(match self.client.start.clone() {
            Start::After(version) if is_numeric && !version.is_numeric() => {
                return Err(Detach::BadVersion("resource_version"));
            }
            Start::AtLeast(version) if is_numeric && !version.is_numeric() => {
                return Err(Detach::BadVersion("min_resource_version"));
            }
            Start::AtLeast(version) if complete_to >= version => {
                self.snapshot(cache, SnapshotReason::Initial, batch)
            }
            Start::AtLeast(version) if cache.is_in_future(&version, first_useful_check) => {
                return Err(Detach::FutureVersion(version));
            }
            // Where versions cannot be compared, being current will do.
            Start::AtLeast(version)
                if checked && (!version.is_numeric() || cache.merged.is_some()) =>
            {
                self.snapshot(cache, SnapshotReason::Initial, batch)
            }
            Start::AtLeast(_) => Work::SendOr(Step::Behind),
            Start::After(version) => {
                let next = cache.history.first_after(&version).ok_or(Detach::Expired)?;
                self.start_tallying(cache, &version, next, first_useful_check)
            }
            Start::Cursor(reason) if self.client.cursor.query != self.query => {
                self.snapshot(cache, reason, batch)
            }
            Start::Cursor(reason) => match self.try_replay(cache, first_useful_check, batch) {
                Some(work) => work,
                // The client has seen a later version than this replica, and must not be taken back.
                // If a check finds this replica current, the cursor is from before a restore.
                None if complete_to < self.client.cursor.checkpoint.version && !checked => {
                    Work::SendOr(Step::Behind)
                }
                None => self.snapshot(cache, reason, batch),
            },
        })
    }

    /// `None` if the cache cannot show, or not yet, that it was in the state that the cursor names.
    fn try_replay(
        &mut self,
        cache: &mut Cache,
        first_useful_check: u64,
        batch: &mut Batch,
    ) -> Option<Work> {
        let Cursor { checkpoint: Checkpoint { version, digest }, exact: true, .. } =
            self.client.cursor.clone()
        else {
            return None;
        };
        let is_tallied = matches!(self.state, State::Seeking { is_tallied: true, .. });
        let Some((whole_store, next)) = cache.history.state_at(&version) else {
            // The history does not reach back that far, but the objects may still be the same. A
            // stale cache cannot say so, as that takes a live condition.
            cache.condition().filter(Condition::is_live)?;
            if !is_tallied {
                let end = cache.history.end();
                return Some(self.start_tallying(cache, &version, end, first_useful_check));
            }
            // As with any relist, an object may have come and gone unseen.
            return (digest == self.tally.digest).then(|| {
                self.client.announce(Some(Condition::Relisted), batch);
                self.state = State::Following(Alignment::CaughtUp);
                Work::Continue
            });
        };
        let unread = cache.slots.slot(self.slot).unread.clone();
        let entries = match unread.is_empty() {
            true => Some(Vec::new()),
            false => cache.history.read(next_entries(&unread)),
        };
        let Some(entries) = entries.filter(|_| is_tallied) else {
            return Some(self.start_tallying(cache, &version, next, first_useful_check));
        };
        let seen = Vec::from_iter(
            entries.into_iter().take_while(|entry| entry.checkpoint.version <= version),
        );
        if !seen.is_empty() {
            cache.slots.slot(self.slot).unread.start += seen.len() as Seq;
            return Some(Work::Skip(seen));
        }
        (digest == self.tally.digest || digest == whole_store).then(|| {
            self.client.cursor.checkpoint.digest = self.tally.digest;
            self.state = State::Following(alignment(cache, &version));
            Work::Continue
        })
    }

    /// Works out the digest of the store as it was before the entry `next`.
    fn start_tallying(
        &mut self,
        cache: &mut Cache,
        version: &ResourceVersion,
        next: Seq,
        first_useful_check: u64,
    ) -> Work {
        let (end, then) = (cache.history.end(), alignment(cache, version));
        cache.slots.slot(self.slot).unread = next..end;
        cache.open_snapshot(self.slot);
        self.tally = Tally::new(&self.selection);
        self.state =
            State::Tallying { first_useful_check, after: Some(None), to_undo: next..end, then };
        self.go_on_tallying(cache)
    }

    pub(super) fn go_on_tallying(&mut self, cache: &mut Cache) -> Work {
        let State::Tallying { first_useful_check, after, to_undo, then } = &mut self.state else {
            return Work::Continue;
        };
        let work = if after.is_some() {
            cache.snapshots.read(self.slot).map(Work::Tally)
        } else if !to_undo.is_empty() {
            let entries = next_entries(to_undo);
            to_undo.start = entries.end;
            cache.history.read(entries).map(Work::Undo)
        } else {
            let (first_useful_check, then) = (Some(*first_useful_check), *then);
            self.state = State::Seeking { first_useful_check, is_tallied: true };
            // Without a cursor, there is no digest to compare.
            if let Start::After(version) = self.client.start.clone() {
                let checkpoint = Checkpoint { version, digest: self.tally.digest };
                let exact = then == Alignment::CaughtUp;
                self.client.cursor = Cursor { query: self.query, checkpoint, exact };
                self.state = State::Following(then);
                self.started(cache);
            }
            cache.snapshots.close(self.slot);
            Some(Work::Continue)
        };
        // What it was reading has been freed.
        work.unwrap_or_else(|| {
            cache.snapshots.close(self.slot);
            self.state = SEEKING;
            Work::Continue
        })
    }
}
