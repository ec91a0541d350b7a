//! Shares the limit on cache bytes among the informers.
//!
//! At the limit, histories shrink first. A list must fit beside what is already cached, so a new
//! informer evicts no other. If loaded kinds outgrow the limit, one that has more than an equal
//! share of it is stopped.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::quota::Limit;

pub(super) struct Budget {
    pub limit: Limit,
    total: Mutex<Total>,
}

#[derive(Default)]
struct Total {
    shares: usize,
    used: Use,
}

#[derive(Clone, Copy, Default)]
struct Use {
    objects: usize,
    history: usize,
    /// What a list under way has beyond `objects`.
    listed: usize,
}

/// One informer's part. Dropping it gives that back.
pub(super) struct Share {
    budget: Arc<Budget>,
    used: Mutex<Use>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Room {
    Enough,
    /// Drop this many bytes of history.
    Short(usize),
    None,
}

impl Budget {
    pub fn new(limit: Limit) -> Arc<Self> {
        Arc::new(Self { limit, total: Mutex::default() })
    }

    pub fn share(self: &Arc<Self>) -> Share {
        self.total.lock().shares += 1;
        Share { budget: self.clone(), used: Mutex::default() }
    }
}

impl Share {
    /// Records the size of a list under way, and returns whether it fits.
    pub fn list(&self, bytes: usize) -> bool {
        let (total, _) = self.update(|used| used.listed = bytes.saturating_sub(used.objects));
        self.used.lock().listed == 0 || total.objects + total.listed <= self.budget.limit.max
    }

    /// Records the size of the cache.
    pub fn hold(&self, objects: usize, history: usize) -> Room {
        let (total, shares) = self.update(|used| (used.objects, used.history) = (objects, history));
        let limit = self.budget.limit.max;
        match (total.objects + total.history).saturating_sub(limit) {
            0 => Room::Enough,
            _ if total.objects > limit && objects > limit / shares => Room::None,
            excess => Room::Short(excess),
        }
    }

    fn update(&self, change: impl FnOnce(&mut Use)) -> (Use, usize) {
        let (mut own, mut total) = (self.used.lock(), self.budget.total.lock());
        let old = *own;
        change(&mut own);
        total.used.objects = total.used.objects - old.objects + own.objects;
        total.used.history = total.used.history - old.history + own.history;
        total.used.listed = total.used.listed - old.listed + own.listed;
        (total.used, total.shares)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.update(|used| *used = Use::default());
        self.budget.total.lock().shares -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_evicts_nobody_and_the_largest_pays_for_growth() {
        let budget = Budget::new(Limit { max: 100, unit: "", field: "" });
        let (large, small, newcomer) = (budget.share(), budget.share(), budget.share());
        assert_eq!([large.hold(80, 0), small.hold(10, 30)], [Room::Enough, Room::Short(20)]);
        assert_eq!([newcomer.list(10), newcomer.list(11)], [true, false]);
        assert_eq!([small.hold(10, 0), large.hold(80, 0)], [Room::Enough, Room::Enough]);
        drop(newcomer);
        assert_eq!([small.hold(30, 0), large.hold(80, 0)], [Room::Short(10), Room::None]);
        drop(large);
        assert!(small.list(100));
    }
}
