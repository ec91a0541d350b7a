//! Where each subscriber and tracked reference stands in the history, and how it is woken.
//!
//! The writer matches a change against slots while it holds the cache's lock, so each caller may add
//! only a little to that work. Its further slots are *deferred*: they go into an index of that
//! caller's own, which the [`Dispatcher`](super::Dispatcher) matches later and without the lock.
//! So do all slots that have a filter, as the dispatcher can often rule a change out for them.

use std::{collections::HashMap, ops::Range, sync::Arc};

use slab::Slab;

use super::{
    Change, Seq,
    index::{Index, Indexer, bucket_range},
};
use crate::{
    model::{Digest, ResourceVersion},
    query::Selection,
};

/// How many of a caller's slots in one bucket the writer matches itself, and how many terms each of
/// those may have.
const MAX_INLINE_PER_BUCKET: usize = 8;
const MAX_INLINE_TERMS: usize = 8;

pub(crate) type SlotId = u32;
/// Equal for all streams of one caller.
pub(crate) type CallerId = u32;

/// Tells a stream that one of its subscribers should be polled. It is called under the cache's
/// lock, and at most once between two polls.
pub(crate) trait Wake: Send + Sync {
    fn wake(&self, token: u32);
}

/// Whose a slot is, and how to wake them.
pub(crate) struct Owner {
    pub caller: CallerId,
    pub waker: Arc<dyn Wake>,
    pub token: u32,
}

pub(super) struct Slot {
    pub selection: Arc<Selection>,
    owner: Owner,
    /// From its first unread matching entry to past its last. While this is empty, dropping old
    /// history cannot make it fall behind.
    pub unread: Range<Seq>,
    /// Which of the selection's requirements it is indexed by.
    requirement: u16,
    is_deferred: bool,
    is_woken: bool,
    /// As opposed to a tracked reference, which does not read the end of a relist.
    pub is_subscriber: bool,
}

impl Slot {
    pub fn wake(&mut self) {
        if !std::mem::replace(&mut self.is_woken, true) {
            self.owner.waker.wake(self.owner.token);
        }
    }

    /// Adds the entries to `unread`, but for those that it is already past.
    fn extend(&mut self, entries: Range<Seq>) {
        if self.unread.is_empty() {
            self.unread.start = entries.start.max(self.unread.end);
        }
        self.unread.end = self.unread.end.max(entries.end);
    }

    /// Gives it an entry to read. Returns false if it has that already.
    pub fn include(&mut self, seq: Seq) -> bool {
        let is_new = self.unread.end <= seq;
        if is_new {
            self.extend(seq..seq + 1);
            self.wake();
        }
        is_new
    }
}

/// One caller's deferred slots.
pub(super) struct Deferred {
    pub index: Index,
    /// The first entry of the history that has not been matched against all of them.
    pub next: Seq,
    /// How many subscribers among them the latest matching change went to.
    pub fan_out: u32,
    /// The subscribers with a filter that have read everything, each with what the changes that it
    /// was spared since add to its cursor's digest.
    idle: HashMap<SlotId, Digest>,
}

#[derive(Default)]
pub(super) struct Slots {
    slots: Slab<Slot>,
    pub indexer: Indexer,
    inline: Index,
    pub deferred: HashMap<CallerId, Deferred>,
    /// Woken when there is a new entry to match against deferred slots.
    pub dispatcher: Option<Arc<dyn Wake>>,
    /// Those that wait for the informer to reach a version, and so care about every change.
    /// Each has the version that it insists on, if any.
    seeking: HashMap<SlotId, Option<ResourceVersion>>,
}

impl Slots {
    /// The slot starts at `end`, the end of the history.
    pub fn add(&mut self, selection: Arc<Selection>, owner: Owner, end: Seq) -> SlotId {
        let (id, caller) = (self.slots.vacant_key() as SlotId, owner.caller);
        let requirement = self.indexer.add(&selection, &self.inline);
        let buckets = self.indexer.buckets(&selection, requirement);
        let own = |bucket| self.inline.range((bucket, caller, 0)..=(bucket, caller, SlotId::MAX));
        let is_deferred = selection.has_filter()
            || selection.labels.terms() + selection.fields.len() > MAX_INLINE_TERMS
            || buckets.iter().any(|bucket| own(*bucket).count() >= MAX_INLINE_PER_BUCKET);
        let empty =
            || Deferred { index: Index::new(), next: end, fan_out: 0, idle: HashMap::new() };
        let index = match is_deferred {
            true => &mut self.deferred.entry(caller).or_insert_with(empty).index,
            false => &mut self.inline,
        };
        index.extend(buckets.into_iter().map(|bucket| (bucket, caller, id)));
        let (unread, is_woken, is_subscriber) = (end..end, false, false);
        self.slots.insert(Slot {
            selection,
            owner,
            unread,
            requirement,
            is_deferred,
            is_woken,
            is_subscriber,
        });
        id
    }

    pub fn remove(&mut self, id: SlotId) {
        self.stop_skipping(id);
        let Some(slot) = self.slots.try_remove(id as usize) else { return };
        let caller = slot.owner.caller;
        let deferred = self.deferred.get_mut(&caller).filter(|_| slot.is_deferred);
        let index = deferred.map_or(&mut self.inline, |deferred| &mut deferred.index);
        for bucket in self.indexer.buckets(&slot.selection, slot.requirement) {
            index.remove(&(bucket, caller, id));
        }
        if slot.is_deferred && index.is_empty() {
            self.deferred.remove(&caller);
        }
        self.indexer.remove(&slot.selection);
        self.seeking.remove(&id);
    }

    pub fn get(&self, id: SlotId) -> Option<&Slot> {
        self.slots.get(id as usize)
    }

    /// For the slot's owner, who knows that it exists.
    pub fn slot(&mut self, id: SlotId) -> &mut Slot {
        &mut self.slots[id as usize]
    }

    /// What the slot has to read up to `end`, the end of the history. The next change wakes it again.
    pub fn poll(&mut self, id: SlotId, end: Seq) -> Range<Seq> {
        let undispatched = self.deferred_with(id).map(|deferred| deferred.next..end);
        let slot = self.slot(id);
        slot.is_woken = false;
        // Where the dispatcher has not been yet, any entry may match.
        undispatched.into_iter().filter(|it| !it.is_empty()).for_each(|it| slot.extend(it));
        slot.unread.clone()
    }

    /// Lets [`Slots::skip`] move a subscriber that has a filter, and has read everything.
    pub fn start_skipping(&mut self, id: SlotId) {
        self.idle_with(id).map(|idle| idle.entry(id).or_default());
    }

    /// Returns what the entries that were skipped add to the subscriber's digest.
    pub fn stop_skipping(&mut self, id: SlotId) -> Digest {
        self.idle_with(id).and_then(|idle| idle.remove(&id)).unwrap_or_default()
    }

    /// Moves a subscriber past a change that its filter rules out, without waking it. A cursor's
    /// digest leaves the filter out, so the change still makes a `difference` to that. One that is
    /// not idle has to add up its changes in order, and so reads this one too.
    pub fn skip(&mut self, id: SlotId, seq: Seq, difference: Digest) {
        let unread = &self.slot(id).unread;
        let is_next = unread.is_empty() && unread.end <= seq;
        match self.idle_with(id).and_then(|idle| idle.get_mut(&id)).filter(|_| is_next) {
            Some(skipped) => {
                skipped.add(difference);
                self.slot(id).unread = seq + 1..seq + 1;
            }
            None => _ = self.slot(id).include(seq),
        }
    }

    fn idle_with(&mut self, id: SlotId) -> Option<&mut HashMap<SlotId, Digest>> {
        let caller = self.get(id).filter(|slot| slot.selection.has_filter())?.owner.caller;
        Some(&mut self.deferred.get_mut(&caller)?.idle)
    }

    pub fn deferred_with(&self, id: SlotId) -> Option<&Deferred> {
        self.deferred.get(&self.get(id).filter(|slot| slot.is_deferred)?.owner.caller)
    }

    /// Wakes the inline slots that an entry concerns, and returns how many subscribers its change
    /// certainly matches. An entry without a change is the end of a relist.
    pub fn dispatch(&mut self, seq: Seq, change: Option<&Change>) -> u32 {
        self.dispatcher.iter().filter(|_| !self.deferred.is_empty()).for_each(|it| it.wake(0));
        let Some(change) = change else {
            let slots = self.slots.iter_mut().filter(|(_, it)| it.is_subscriber && !it.is_deferred);
            slots.for_each(|(_, slot)| _ = slot.include(seq));
            return 0;
        };
        let mut fan_out = 0;
        for bucket in self.indexer.candidates(change) {
            for (_, _, id) in self.inline.range(bucket_range(bucket)) {
                let slot = &mut self.slots[*id as usize];
                if change.may_match(&slot.selection) && slot.include(seq) {
                    fan_out += u32::from(slot.is_subscriber);
                }
            }
        }
        fan_out
    }

    pub fn wake_all(&mut self) {
        self.slots.iter_mut().for_each(|(_, slot)| slot.wake());
    }

    pub fn start_seeking(&mut self, id: SlotId, at_least: Option<ResourceVersion>) {
        self.seeking.insert(id, at_least);
    }

    pub fn stop_seeking(&mut self, id: SlotId) {
        self.seeking.remove(&id);
    }

    /// Whether any of those that wait would go on if the informer reached this version.
    pub fn is_sought(&self, version: &ResourceVersion) -> bool {
        self.sought().any(|at_least| !at_least.is_some_and(|it| it > version))
    }

    /// What each of those that wait insists on.
    pub fn sought(&self) -> impl Iterator<Item = Option<&ResourceVersion>> {
        self.seeking.values().map(Option::as_ref)
    }

    pub fn wake_seekers(&mut self) {
        self.seeking.keys().for_each(|id| self.slots[*id as usize].wake());
    }
}
