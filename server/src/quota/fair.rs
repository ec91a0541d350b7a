//! Takes turns at reviews, so that no caller's crowd of them delays another's.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

const AT_ONCE: usize = 16;
const AT_ONCE_PER_LANE: usize = 6;
const MAX_WAITING_PER_LANE: usize = 4096;
const MAX_WAIT: Duration = Duration::from_secs(10);
/// With `AT_ONCE_PER_LANE`, this allows a lane 200 refusals a second.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(30);

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    NewTokens,
    KnownTokens,
    User(String),
}

pub(crate) struct FairLimiter {
    all: Arc<Semaphore>,
    lanes: Mutex<HashMap<Lane, Weak<Semaphore>>>,
}

pub(crate) struct Turn {
    lane: OwnedSemaphorePermit,
    _all: OwnedSemaphorePermit,
}

impl FairLimiter {
    pub fn new() -> Self {
        Self { all: Arc::new(Semaphore::new(AT_ONCE)), lanes: Mutex::default() }
    }

    /// `None` if too many wait, or for too long.
    pub async fn take(&self, lane: Lane) -> Option<Turn> {
        let lane =
            Some(self.lane(lane)).filter(|lane| Arc::strong_count(lane) <= MAX_WAITING_PER_LANE)?;
        let waiting = async {
            Some(Turn {
                lane: lane.acquire_owned().await.ok()?,
                _all: self.all.clone().acquire_owned().await.ok()?,
            })
        };
        timeout(MAX_WAIT, waiting).await.ok()?
    }

    fn lane(&self, lane: Lane) -> Arc<Semaphore> {
        let mut lanes = self.lanes.lock();
        if lanes.len() == lanes.capacity() {
            lanes.retain(|_, turns| turns.strong_count() > 0);
        }
        lanes.get(&lane).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turns = Arc::new(Semaphore::new(AT_ONCE_PER_LANE));
            lanes.insert(lane, Arc::downgrade(&turns));
            turns
        })
    }
}

impl Turn {
    pub fn end_in_refusal(self) {
        let lane = self.lane;
        tokio::spawn(async move {
            sleep(PAUSE_AFTER_REFUSAL).await;
            drop(lane);
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::join_all};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_lane_holds_up_no_other() {
        let turns = FairLimiter::new();
        let _taken = join_all((0..AT_ONCE_PER_LANE).map(|_| turns.take(Lane::NewTokens))).await;
        assert!(turns.take(Lane::KnownTokens).now_or_never().flatten().is_some());
        assert!(turns.take(Lane::NewTokens).await.is_none());
    }
}
