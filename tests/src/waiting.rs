//! Waiting on conditions. The deadline only turns a hang into a failure; it measures nothing.

use std::{
    panic::Location,
    sync::LazyLock,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(90);

/// The clock of everything that is recorded.
pub fn now() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

#[track_caller]
pub fn soon<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = Location::caller();
    async move { timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out at {caller}")) }
}

#[track_caller]
pub fn eventually(mut holds: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        while !holds().await {
            sleep(Duration::from_millis(50)).await;
        }
    })
}
