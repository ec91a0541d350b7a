//! Threads for work that is too slow for those that serve streams, shared fairly among callers.

use std::{sync::Arc, thread::available_parallelism, time::Duration};

use smol_str::SmolStr;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::fair::Semaphores;

/// A job that has more to do should stop after this long, and queue again.
pub(crate) const TIME_SLICE: Duration = Duration::from_millis(1);

/// A job queues three times: among its connection's jobs, then among its caller's, then among all.
/// Each queue lets only a few into the next. So callers take turns, and so do one caller's
/// connections, however many jobs each has waiting.
pub(crate) struct Workers {
    connections: Semaphores<usize>,
    callers: Semaphores<SmolStr>,
    all: Arc<Semaphore>,
}

/// The permission to use one thread.
pub(crate) struct Worker(Vec<OwnedSemaphorePermit>);

impl Workers {
    /// As many threads as there are cores. One caller gets half of them, and one connection one.
    pub fn new() -> Self {
        let threads = available_parallelism().map_or(0, usize::from).max(2);
        let (connections, callers) = (Semaphores::new(1), Semaphores::new(threads / 2));
        Self { connections, callers, all: Arc::new(Semaphore::new(threads)) }
    }

    /// Call it from a task of its own. A stream can go unpolled for as long as its client likes, and
    /// would keep its place at the head of the queue meanwhile.
    pub async fn acquire(&self, caller: SmolStr, connection: usize) -> Worker {
        let mut permits = Vec::new();
        for queue in [self.connections.get(connection), self.callers.get(caller), self.all.clone()]
        {
            permits.extend(queue.acquire_owned().await);
        }
        Worker(permits)
    }
}

impl Worker {
    /// `None` if the job panicked.
    pub async fn run<T: Send + 'static>(
        self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        // The thread holds the permits, because it goes on even if this future is dropped.
        let job = move || {
            let _permits = self.0;
            job()
        };
        tokio::task::spawn_blocking(job).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, poll};

    use super::*;

    #[tokio::test]
    async fn a_long_queue_delays_no_other_caller_and_another_connection_by_one_job() {
        let workers = Workers { callers: Semaphores::new(1), ..Workers::new() };
        let running = workers.acquire("greedy".into(), 1).await;
        let mut queued =
            Vec::from_iter((0..50).map(|_| workers.acquire("greedy".into(), 1).boxed()));
        let mut neighbour = workers.acquire("greedy".into(), 2).boxed();
        for job in queued.iter_mut().chain([&mut neighbour]) {
            assert!(poll!(job).is_pending());
        }
        assert!(workers.acquire("other".into(), 3).now_or_never().is_some());
        drop(running);
        assert!(poll!(&mut queued[0]).is_pending() && poll!(&mut neighbour).is_ready());
    }
}
