//! The snapshots that are being sent, and the old objects that only they keep alive.
//!
//! They are kept here rather than in the subscribers, so that the snapshot of a client that has
//! stopped reading can be freed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{Seq, SlotId, Store};
use crate::model::{Object, ResourceVersion};

/// About what a change copies of the store's tree, while a snapshot shares that.
const TREE_BYTES_PER_CHANGE: usize = 1024;

#[derive(Default)]
pub(super) struct Snapshots {
    /// By the end of the history when each was taken. Readers of the same state share one.
    by_seq: BTreeMap<Seq, Snapshot>,
    readers: HashMap<SlotId, Reader>,
    pinned_bytes: usize,
}

struct Snapshot {
    store: Store,
    version: ResourceVersion,
    readers: usize,
    /// Its objects that neither the store nor a later snapshot has.
    pinned: Vec<Arc<Object>>,
}

struct Reader {
    seq: Seq,
    idle_sweeps: u32,
}

impl Snapshots {
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_bytes
    }

    /// Has the slot read the snapshot at `seq`, which is taken of `store` if there is none yet.
    pub fn open(&mut self, slot: SlotId, seq: Seq, store: &Store, version: ResourceVersion) {
        let new = Snapshot { store: store.clone(), version, readers: 0, pinned: Vec::new() };
        self.by_seq.entry(seq).or_insert(new).readers += 1;
        self.close(slot);
        self.readers.insert(slot, Reader { seq, idle_sweeps: 0 });
    }

    /// For a slot that has lost its snapshot: the newest that is still being read, if it is later.
    pub fn successor(&self, slot: SlotId) -> Option<(Seq, ResourceVersion)> {
        let (seq, newest) = self.by_seq.last_key_value()?;
        (self.readers.get(&slot)?.seq < *seq).then(|| (*seq, newest.version.clone()))
    }

    /// `None` if it has been freed.
    pub fn read(&mut self, slot: SlotId) -> Option<Store> {
        let reader = self.readers.get_mut(&slot)?;
        reader.idle_sweeps = 0;
        Some(self.by_seq.get(&reader.seq)?.store.clone())
    }

    pub fn close(&mut self, slot: SlotId) {
        let Some(Reader { seq, .. }) = self.readers.remove(&slot) else { return };
        match self.by_seq.get_mut(&seq) {
            Some(Snapshot { readers: readers @ 2.., .. }) => *readers -= 1,
            _ => self.free(seq),
        }
    }

    /// Counts an object that has left the store, if a snapshot keeps it alive.
    pub fn retire(&mut self, object: &Arc<Object>) {
        self.pin_before(Seq::MAX, object);
    }

    /// Frees the oldest snapshots until at most this many bytes are pinned.
    pub fn shrink_to(&mut self, bytes: usize) {
        while let Some(seq) = self.by_seq.keys().next().filter(|_| self.pinned_bytes > bytes) {
            self.free(*seq);
        }
    }

    /// Closes the snapshots of those who have not read for more than this many sweeps.
    pub fn sweep(&mut self, max_idle_sweeps: u32) {
        self.readers.values_mut().for_each(|reader| reader.idle_sweeps += 1);
        let idle = self.readers.iter().filter(|(_, reader)| reader.idle_sweeps > max_idle_sweeps);
        for slot in Vec::from_iter(idle.map(|(slot, _)| *slot)) {
            self.close(slot);
        }
    }

    fn free(&mut self, seq: Seq) {
        for object in self.by_seq.remove(&seq).into_iter().flat_map(|snapshot| snapshot.pinned) {
            self.pinned_bytes -= object.size() + TREE_BYTES_PER_CHANGE;
            self.pin_before(seq, &object);
        }
    }

    /// An object stays in the store without a break, so if any snapshot before `seq` has it, the
    /// last of them does.
    fn pin_before(&mut self, seq: Seq, object: &Arc<Object>) {
        if let Some((_, snapshot)) = self.by_seq.range_mut(..seq).next_back()
            && snapshot.store.get(object.key()).is_some_and(|held| Arc::ptr_eq(held, object))
        {
            self.pinned_bytes += object.size() + TREE_BYTES_PER_CHANGE;
            snapshot.pinned.push(object.clone());
        }
    }
}
