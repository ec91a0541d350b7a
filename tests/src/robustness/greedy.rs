//! Keeps every greedy load on one gateway, through the faults of a round.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};

use crate::{GreedyCaller, GreedyLoad};

/// Small enough for a debug build. The benchmark has them at full size.
const LOADS: [GreedyLoad; 8] = [
    GreedyLoad::TinyItems,
    GreedyLoad::SlowSnapshot,
    GreedyLoad::SlowSnapshot,
    GreedyLoad::SlowSnapshot,
    GreedyLoad::LargeSelectors(10),
    GreedyLoad::SetReferences(1_000),
    GreedyLoad::DistinctFilters(100),
    GreedyLoad::CostlyFilters(1),
];
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// Dropping it ends the loads.
pub struct GreedyLoads {
    accepted: Arc<AtomicUsize>,
    _tasks: JoinSet<()>,
}

impl GreedyLoads {
    pub fn start(caller: &GreedyCaller) -> Self {
        let (accepted, mut tasks) = (Arc::<AtomicUsize>::default(), JoinSet::new());
        for load in LOADS {
            let (caller, accepted) = (caller.clone(), accepted.clone());
            tasks.spawn(async move {
                loop {
                    if let Ok(stream) = caller.start(load).await {
                        accepted.fetch_add(usize::from(stream.rejected == 0), Ordering::Relaxed);
                        stream.ended().await;
                    }
                    sleep(RETRY_PAUSE).await;
                }
            });
        }
        Self { accepted, _tasks: tasks }
    }

    /// How often the gateway has taken on a whole load.
    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }
}
