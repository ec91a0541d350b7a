//! Where each subscriber stands in the history, and how it is woken.

use std::{collections::HashMap, ops::Range, sync::Arc};

use slab::Slab;

use super::{
    Change, Seq, Store,
    index::{Bucket, Index},
};
use crate::{model::ResourceVersion, query::Selection};

pub(crate) type SlotId = usize;

/// Tells a stream that one of its subscribers should be polled. It is called under the cache's
/// lock, and at most once between two polls.
pub(crate) trait Wake: Send + Sync {
    fn wake(&self, token: u32);
}

pub(super) struct Slot {
    selection: Arc<Selection>,
    bucket: Bucket,
    /// From its first unread matching entry to past its last. While this is empty, dropping old
    /// history cannot make it fall behind.
    pub unread: Range<Seq>,
    waker: Arc<dyn Wake>,
    token: u32,
    woken: bool,
    /// As opposed to a tracked reference, which does not read the end of a relist.
    is_subscriber: bool,
}

impl Slot {
    fn wake(&mut self) {
        if !std::mem::replace(&mut self.woken, true) {
            self.waker.wake(self.token);
        }
    }

    fn include(&mut self, seq: Seq) {
        self.unread = if self.unread.is_empty() { seq } else { self.unread.start }..seq + 1;
        self.wake();
    }
}

#[derive(Default)]
pub(super) struct Slots {
    slots: Slab<Slot>,
    index: Index,
    /// Those that wait for the informer to reach a version, and so care about every change.
    /// Each has the version that it insists on, if any.
    seeking: HashMap<SlotId, Option<ResourceVersion>>,
    /// The snapshots being sent. They are kept here rather than in the subscribers, so that the
    /// snapshot of a client that has stopped reading can be freed.
    snapshots: HashMap<SlotId, HeldSnapshot>,
}

struct HeldSnapshot {
    store: Store,
    idle_sweeps: u32,
}

impl Slots {
    pub fn add_subscriber(&mut self, selection: Arc<Selection>, waker: Arc<dyn Wake>) -> SlotId {
        let id = self.add_dependency(selection, waker, 0);
        self.slots[id].is_subscriber = true;
        id
    }

    pub fn add_dependency(
        &mut self,
        selection: Arc<Selection>,
        waker: Arc<dyn Wake>,
        token: u32,
    ) -> SlotId {
        let bucket = self.index.insert(self.slots.vacant_key(), &selection);
        let (unread, woken, is_subscriber) = (0..0, false, false);
        self.slots.insert(Slot { selection, bucket, unread, waker, token, woken, is_subscriber })
    }

    pub fn selection(&self, id: SlotId) -> &Arc<Selection> {
        &self.slots[id].selection
    }

    pub fn first_unread(&self, id: SlotId) -> Option<Seq> {
        self.slots.get(id).filter(|slot| !slot.unread.is_empty()).map(|slot| slot.unread.start)
    }

    pub fn remove(&mut self, id: SlotId) {
        if let Some(slot) = self.slots.try_remove(id) {
            self.index.remove(id, &slot.selection, slot.bucket);
            self.seeking.remove(&id);
            self.snapshots.remove(&id);
        }
    }

    /// Returns the slot to its owner, and arms it so that the next change wakes the owner again.
    pub fn poll(&mut self, id: SlotId) -> &mut Slot {
        let slot = &mut self.slots[id];
        slot.woken = false;
        slot
    }

    /// Sets what is left to read after a poll, and asks for another poll.
    pub fn put_back(&mut self, id: SlotId, unread: Range<Seq>) {
        self.slots[id].unread = unread;
        self.slots[id].wake();
    }

    /// Wakes the slots that a change matches, and returns how many of them are subscribers.
    pub fn dispatch(&mut self, seq: Seq, change: &Change) -> u32 {
        let mut fan_out = 0;
        for object in change.states() {
            self.index.candidates(object, |id| {
                let slot = &mut self.slots[id];
                if slot.unread.end <= seq && slot.selection.may_match(object) {
                    slot.include(seq);
                    fan_out += u32::from(slot.is_subscriber);
                }
            });
        }
        fan_out
    }

    pub fn dispatch_relisted(&mut self, seq: Seq) {
        let subscribers = self.slots.iter_mut().filter(|(_, slot)| slot.is_subscriber);
        subscribers.for_each(|(_, slot)| slot.include(seq));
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
        self.seeking.values().any(|at_least| !at_least.as_ref().is_some_and(|it| it > version))
    }

    pub fn wake_seekers(&mut self) {
        self.seeking.keys().for_each(|id| self.slots[*id].wake());
    }

    pub fn hold_snapshot(&mut self, id: SlotId, store: Store) {
        self.snapshots.insert(id, HeldSnapshot { store, idle_sweeps: 0 });
    }

    /// `None` if it was freed, as it went unread for too long.
    pub fn read_snapshot(&mut self, id: SlotId) -> Option<Store> {
        let held = self.snapshots.get_mut(&id)?;
        held.idle_sweeps = 0;
        Some(held.store.clone())
    }

    pub fn release_snapshot(&mut self, id: SlotId) {
        self.snapshots.remove(&id);
    }

    /// Frees the snapshots that went unread for more than this many sweeps.
    pub fn sweep_snapshots(&mut self, max_idle_sweeps: u32) {
        self.snapshots.retain(|_, held| {
            held.idle_sweeps += 1;
            held.idle_sweeps <= max_idle_sweeps
        });
    }
}
