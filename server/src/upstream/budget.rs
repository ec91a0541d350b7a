//! Shares the limit on cache bytes among the informers.
//!
//! At the limit, histories shrink and the snapshots of slow readers are freed. A first list must fit
//! beside what is already cached and leave that room to grow. If the objects alone pass the limit,
//! the informer that has grown the most since the newest one started is stopped. All of a first list
//! counts as growth, so a new informer is stopped before those that it crowded.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use crate::{query::Evaluator, quota::Limit};

pub(super) struct Budget {
    pub limit: Limit,
    /// Its cache of projections counts too.
    evaluator: Arc<Evaluator>,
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
    /// `objects` when the newest informer started.
    baseline: usize,
}

/// One informer's part. Dropping it gives that back.
pub(super) struct Share {
    budget: Arc<Budget>,
    key: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Fit {
    Fits,
    /// Free this many reclaimable bytes.
    Reclaim(usize),
    /// Stop the informer.
    TooLarge,
}

impl Budget {
    pub fn new(limit: Limit, evaluator: Arc<Evaluator>) -> Arc<Self> {
        Arc::new(Self { limit, evaluator, accounts: Mutex::default() })
    }

    pub fn share(self: &Arc<Self>) -> Share {
        let shares = &mut self.accounts.lock().shares;
        shares.iter_mut().for_each(|(_, usage)| usage.baseline = usage.objects);
        Share { budget: self.clone(), key: shares.insert(Usage::default()) }
    }
}

impl Share {
    /// Records the size of a list under way, and returns whether it fits.
    pub fn set_listed(&self, bytes: usize) -> bool {
        let mut accounts = self.budget.accounts.lock();
        let own = accounts.update(self.key, |own| own.listed = bytes.saturating_sub(own.objects));
        let Usage { objects, listed, .. } = accounts.total;
        let headroom = if own.objects == 0 { objects / 8 } else { 0 };
        own.listed == 0 || objects + listed + headroom <= self.budget.limit.max
    }

    /// Records the size of the cache, which includes a list that has just been taken in.
    pub fn set_cached(&self, objects: usize, reclaimable: usize) -> Fit {
        let projections = self.budget.evaluator.cached_bytes();
        let mut accounts = self.budget.accounts.lock();
        accounts.update(self.key, |own| *own = Usage { objects, reclaimable, listed: 0, ..*own });
        let (total, limit) = (accounts.total, self.budget.limit.max);
        let growth = |(_, usage): &(usize, &Usage)| usage.objects.saturating_sub(usage.baseline);
        let grew_most =
            || accounts.shares.iter().max_by_key(growth).is_some_and(|it| it.0 == self.key);
        match (total.objects + total.reclaimable + total.listed + projections).saturating_sub(limit)
        {
            0 => Fit::Fits,
            _ if total.objects > limit && grew_most() => Fit::TooLarge,
            excess => Fit::Reclaim(excess),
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
        assert_eq!([loaded.set_cached(64, 0), loaded.set_cached(64, 56)], [Fits, Reclaim(20)]);
        let new = budget.share();
        assert_eq!([new.set_listed(29), new.set_listed(28)], [false, true]);
        assert_eq!([loaded.set_cached(64, 8), loaded.set_cached(64, 9)], [Fits, Reclaim(1)]);
        assert_eq!([loaded.set_cached(75, 0), new.set_cached(28, 0)], [Reclaim(3), TooLarge]);
        assert_eq!(loaded.set_cached(75, 0), Reclaim(3));
        drop(new);
        assert_eq!(loaded.set_cached(100, 0), Fits);
    }

    #[test]
    fn a_kind_that_keeps_growing_is_stopped_and_a_quiet_one_is_not() {
        let budget = budget();
        let growing = budget.share();
        growing.set_cached(10, 0);
        let quiet = budget.share();
        assert_eq!([quiet.set_cached(30, 0), growing.set_cached(71, 0)], [Fits, TooLarge]);
        assert_eq!(quiet.set_cached(30, 0), Reclaim(1));
    }
}
