//! A concurrency limit that no single queue of requests can use up.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

const MAX_CONCURRENT: usize = 16;
const MAX_CONCURRENT_PER_QUEUE: usize = 6;
const MAX_QUEUE_LENGTH: usize = 4096;
const MAX_WAIT: Duration = Duration::from_secs(10);

/// There is a queue for each value of `K`.
pub(crate) struct FairLimiter<K> {
    all: Arc<Semaphore>,
    queues: Semaphores<K>,
}

/// A semaphore for each value of `K`, for as long as anyone holds it.
pub(super) struct Semaphores<K> {
    permits: usize,
    by_key: Mutex<HashMap<K, Weak<Semaphore>>>,
}

/// The permission to run one request. Dropping it lets the next one run.
pub(crate) struct Seat {
    in_queue: OwnedSemaphorePermit,
    _in_all: OwnedSemaphorePermit,
}

impl<K: Eq + Hash> FairLimiter<K> {
    pub fn new() -> Self {
        Self {
            all: Arc::new(Semaphore::new(MAX_CONCURRENT)),
            queues: Semaphores::new(MAX_CONCURRENT_PER_QUEUE),
        }
    }

    /// `None` if the queue is full, or the wait too long.
    pub async fn acquire(&self, key: K) -> Option<Seat> {
        let queue =
            Some(self.queues.get(key)).filter(|q| Arc::strong_count(q) <= MAX_QUEUE_LENGTH)?;
        let waiting = async {
            let in_queue = queue.acquire_owned().await.ok()?;
            Some(Seat { in_queue, _in_all: self.all.clone().acquire_owned().await.ok()? })
        };
        timeout(MAX_WAIT, waiting).await.ok()?
    }
}

impl<K: Eq + Hash> Semaphores<K> {
    pub fn new(permits: usize) -> Self {
        Self { permits, by_key: Mutex::default() }
    }

    pub fn get(&self, key: K) -> Arc<Semaphore> {
        let mut by_key = self.by_key.lock();
        by_key.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            if by_key.len() == by_key.capacity() {
                by_key.retain(|_, semaphore| semaphore.strong_count() > 0);
            }
            let semaphore = Arc::new(Semaphore::new(self.permits));
            by_key.insert(key, Arc::downgrade(&semaphore));
            semaphore
        })
    }
}

impl Seat {
    /// Frees the seat after `delay`.
    pub fn hold(self, delay: Duration) {
        tokio::spawn(sleep(delay).map(|()| drop(self)));
    }

    /// Frees the seat for other queues at once, and for its own after `delay`.
    pub fn throttle_queue(self, delay: Duration) {
        tokio::spawn(sleep(delay).map(|()| drop(self.in_queue)));
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_blocks_no_other() {
        let limiter = FairLimiter::new();
        let _seats = join_all((0..MAX_CONCURRENT_PER_QUEUE).map(|_| limiter.acquire("a"))).await;
        assert!(limiter.acquire("b").now_or_never().flatten().is_some());
        assert!(limiter.acquire("a").await.is_none());
    }
}
