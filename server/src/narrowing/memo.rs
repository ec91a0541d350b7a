//! Recent results of filters or projections, by their text's and their object's digests.

use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;

use crate::cache::Digest;

pub(super) struct Memo<V> {
    capacity: usize,
    recent: Mutex<Recent<V>>,
}

/// With its weight.
type Cell<V> = (Arc<OnceLock<V>>, usize);

struct Recent<V> {
    results: LruCache<(u128, u128), Cell<V>>,
    weight: usize,
}

impl<V: Clone> Memo<V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, recent: Mutex::new(Recent { results: LruCache::unbounded(), weight: 0 }) }
    }

    /// Of several threads that want the same result, one computes it and the others wait.
    pub fn get(
        &self,
        function: Digest,
        object: Digest,
        weight: usize,
        compute: impl FnOnce() -> V,
    ) -> V {
        let cell = {
            let recent = &mut *self.recent.lock();
            let (cell, _) = recent.results.get_or_insert((function.0, object.0), || {
                recent.weight += weight;
                (Arc::default(), weight)
            });
            let cell = cell.clone();
            while recent.weight > self.capacity
                && let Some((_, (_, weight))) = recent.results.pop_lru()
            {
                recent.weight -= weight;
            }
            cell
        };
        cell.get_or_init(compute).clone()
    }
}
