//! Shares the limit on cache bytes among the informers.
//!
//! At the limit, histories shrink and the snapshots of slow readers are freed, down to an equal part
//! for each informer. A first list must fit beside what is already cached and leave that room to
//! grow. If the objects alone pass the limit, the largest informer is stopped.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use super::bodies::Bodies;
use crate::{cache::Cache, query::Evaluator, quota::Limit};

pub(super) struct Budget {
    pub limit: Limit,
    /// Its cache of projections counts too, and so do the bodies.
    evaluator: Arc<Evaluator>,
    pub bodies: Bodies,
    accounts: Mutex<Accounts>,
}

#[derive(Default)]
struct Accounts {
    shares: Slab<Usage>,
    total: Usage,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    objects: usize,
    /// The history, and the objects that only snapshots hold.
    reclaimable: usize,
    /// What a list under way has beyond `objects`.
    listed: usize,
}

/// One informer's part. Dropping it gives that back.
pub(super) struct Share {
    budget: Arc<Budget>,
    key: usize,
}

#[derive(Debug, PartialEq, Eq)]
enum Fit {
    Fits,
    /// Free this many reclaimable bytes.
    Reclaim(usize),
    /// Stop the informer.
    TooLarge,
}

impl Budget {
    pub fn new(limit: Limit, evaluator: Arc<Evaluator>) -> Arc<Self> {
        Arc::new(Self {
            limit,
            evaluator,
            bodies: Bodies::new(limit.max),
            accounts: Mutex::default(),
        })
    }

    pub fn share(self: &Arc<Self>) -> Share {
        Share { budget: self.clone(), key: self.accounts.lock().shares.insert(Usage::default()) }
    }
}

impl Share {
    /// Records the size of a list under way, and returns whether it fits.
    pub fn set_listed(&self, bytes: usize) -> bool {
        let mut accounts = self.budget.accounts.lock();
        let own = accounts.update(self.key, |own| own.listed = bytes.saturating_sub(own.objects));
        let Usage { objects, listed, .. } = accounts.total;
        let headroom = if own.objects == 0 { own.listed.min(objects / 8) } else { 0 };
        own.listed == 0 || objects + listed + headroom <= self.budget.limit.max
    }

    /// Frees what the cache has beyond its part. Returns false if the informer must stop.
    pub fn fit(&self, cache: &mut Cache) -> bool {
        let fit = self.set_cached(cache.object_bytes(), cache.reclaimable_bytes());
        if let Fit::Reclaim(bytes) = fit {
            cache.reclaim(bytes);
            self.set_cached(cache.object_bytes(), cache.reclaimable_bytes());
        }
        fit != Fit::TooLarge
    }

    /// Records the size of the cache, which includes a list that has just been taken in.
    fn set_cached(&self, objects: usize, reclaimable: usize) -> Fit {
        let derived = self.budget.evaluator.cached_bytes() + self.budget.bodies.bytes();
        let mut accounts = self.budget.accounts.lock();
        let (limit, old) = (self.budget.limit.max, accounts.shares[self.key]);
        // The others may have grown since the last object of a first list was recorded.
        if old.objects == 0 && old.listed > 0 && accounts.total.objects + objects > limit {
            return Fit::TooLarge;
        }
        accounts.update(self.key, |own| *own = Usage { objects, reclaimable, listed: 0 });
        let Accounts { shares, total } = &*accounts;
        if total.objects > limit && shares.iter().all(|(_, other)| other.objects <= objects) {
            return Fit::TooLarge;
        }
        let fixed = total.objects + total.listed + derived;
        let excess = (fixed + total.reclaimable).saturating_sub(limit);
        let equal_part = limit.saturating_sub(fixed) / shares.len();
        match excess.min(reclaimable.saturating_sub(equal_part)) {
            0 => Fit::Fits,
            bytes => Fit::Reclaim(bytes),
        }
    }
}

impl Accounts {
    fn update(&mut self, key: usize, change: impl FnOnce(&mut Usage)) -> Usage {
        let (own, total) = (&mut self.shares[key], &mut self.total);
        let old = *own;
        change(own);
        total.objects = total.objects - old.objects + own.objects;
        total.reclaimable = total.reclaimable - old.reclaimable + own.reclaimable;
        total.listed = total.listed - old.listed + own.listed;
        *own
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut accounts = self.budget.accounts.lock();
        accounts.update(self.key, |own| *own = Usage::default());
        accounts.shares.remove(self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::{Fit::*, *};

    fn budget() -> Arc<Budget> {
        let evaluator = Evaluator::new(&Default::default(), Arc::default());
        Budget::new(Limit { max: 100, unit: "", field: "" }, evaluator)
    }

    #[test]
    fn a_first_list_evicts_nobody_even_if_the_others_grow_meanwhile() {
        let budget = budget();
        let loaded = budget.share();
        assert_eq!([loaded.set_cached(40, 0), loaded.set_cached(40, 80)], [Fits, Reclaim(20)]);
        let new = budget.share();
        assert_eq!([new.set_listed(56), new.set_listed(55)], [false, true]);
        assert_eq!([loaded.set_cached(46, 0), new.set_cached(55, 0)], [Fits, TooLarge]);
        drop(new);
        assert_eq!(loaded.set_cached(96, 0), Fits);
        assert!(budget.share().set_listed(2), "a small kind needs only a little headroom");
    }

    #[test]
    fn the_largest_kind_is_stopped_however_many_start_meanwhile() {
        let budget = budget();
        let (large, small) = (budget.share(), budget.share());
        assert_eq!([large.set_cached(90, 0), small.set_cached(10, 0)], [Fits, Fits]);
        let _new = budget.share();
        assert_eq!([small.set_cached(11, 0), large.set_cached(90, 0)], [Fits, TooLarge]);
    }

    #[test]
    fn a_busy_kind_does_not_take_a_quiet_kinds_history() {
        let budget = budget();
        let (busy, quiet) = (budget.share(), budget.share());
        assert_eq!([busy.set_cached(10, 80), quiet.set_cached(10, 5)], [Fits, Fits]);
        assert_eq!(busy.set_cached(10, 80), Reclaim(5));
    }
}
