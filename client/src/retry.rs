//! When to try again.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Error, Reason};

const INITIAL_DELAY: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_secs(5);
const INITIAL_REFUSAL_DELAY: Duration = Duration::from_millis(500);
const MAX_REFUSAL_DELAY: Duration = Duration::from_secs(30);
/// An attempt that lasted this long resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct Retry {
    failures: u32,
    refusals: u32,
    attempt_began: Instant,
    /// The last attempt was `UNAUTHENTICATED`, which is retried once, with reloaded credentials.
    was_unauthenticated: bool,
}

impl Retry {
    pub fn new() -> Self {
        Self { failures: 0, refusals: 0, attempt_began: Instant::now(), was_unauthenticated: false }
    }

    /// How long to wait after an error, or `None` to give up. The delay doubles, with jitter.
    pub fn delay_after(&mut self, error: &Error) -> Option<Duration> {
        if self.attempt_began.elapsed() >= STABLE_AFTER {
            (self.failures, self.refusals) = (0, 0);
        }
        let unauthenticated =
            error.reason() == Reason::Unauthenticated && error.retry_after().is_none();
        let may_reload =
            !std::mem::replace(&mut self.was_unauthenticated, unauthenticated) && unauthenticated;
        let delay = error.retry_after().or(may_reload.then_some(Duration::ZERO))?
            + backoff(&mut self.failures, INITIAL_DELAY, MAX_DELAY);
        self.attempt_began = Instant::now() + delay;
        Some(delay)
    }

    /// How long to wait after a refusal, which [`Retry::delay_after`] gives up on.
    pub fn delay_after_refusal(&mut self, error: &Error) -> Duration {
        let delay = backoff(&mut self.refusals, INITIAL_REFUSAL_DELAY, MAX_REFUSAL_DELAY);
        tracing::warn!(%error, ?delay, "the gateway refused; retrying");
        self.attempt_began = Instant::now() + delay;
        delay
    }

    /// How long a stream waits before it reconnects, or `None` if it fails.
    pub fn reconnect_delay(&mut self, error: &Error, retries_refusals: bool) -> Option<Duration> {
        self.delay_after(error).or_else(|| {
            (retries_refusals && error.is_refusal()).then(|| self.delay_after_refusal(error))
        })
    }
}

fn backoff(count: &mut u32, initial: Duration, max: Duration) -> Duration {
    let ceiling = initial.saturating_mul(2_u32.saturating_pow(*count)).min(max);
    *count = count.saturating_add(1);
    ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn delays_grow_until_an_attempt_lasts() {
        let (mut retry, lost) = (Retry::new(), Error::new(Reason::Disconnected, ""));
        let delays: Vec<_> = (0..40).map(|_| retry.delay_after(&lost).unwrap()).collect();
        assert!(delays[0] <= INITIAL_DELAY);
        assert!(delays[7..].iter().all(|delay| (MAX_DELAY / 2..=MAX_DELAY).contains(delay)));
        assert_ne!(delays[38], delays[39]);

        tokio::time::advance(MAX_DELAY + STABLE_AFTER).await;
        assert!(retry.delay_after(&lost).unwrap() <= INITIAL_DELAY);
        assert_eq!(retry.delay_after(&Error::new(Reason::InvalidQuery, "")), None);
    }
}
