//! How long to wait before asking the apiserver again after a failure.

use std::time::Duration;

use super::api::Failure;

const FIRST: Duration = Duration::from_millis(100);
const MAX: Duration = Duration::from_secs(10);
// These are client-go's, which then adds up to as much again.
const FIRST_FOR_OVERLOAD: Duration = Duration::from_millis(800);
const MAX_FOR_OVERLOAD: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Backoff {
    failures: u32,
    overloads: u32,
}

impl Backoff {
    /// Counts a failure. The delay doubles, with jitter, and never undercuts a `Retry-After`.
    pub fn next(&mut self, retry_after: Option<Duration>) -> Duration {
        let ceiling = FIRST.saturating_mul(2_u32.saturating_pow(self.failures)).min(MAX);
        self.failures = self.failures.saturating_add(1);
        ceiling.mul_f64(0.5 + fastrand::f64() / 2.0).max(retry_after.unwrap_or_default())
    }

    /// Like [`Backoff::next`], but slower after a 429 or a 5xx that names no delay of its own.
    pub fn after(&mut self, failure: &Failure) -> Duration {
        let delay = self.next(failure.retry_after());
        let Failure::Status { code: 429 | 500.., retry_after: None, .. } = failure else {
            return delay;
        };
        let floor = FIRST_FOR_OVERLOAD.saturating_mul(2_u32.saturating_pow(self.overloads));
        self.overloads = self.overloads.saturating_add(1);
        floor.min(MAX_FOR_OVERLOAD).mul_f64(1.0 + fastrand::f64())
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_a_cap_and_honour_retry_after() {
        let mut backoff = Backoff::default();
        let delays: Vec<_> = (0..100).map(|_| backoff.next(None)).collect();
        assert!(delays[0] <= FIRST);
        assert!(delays[7..].iter().all(|delay| (MAX / 2..=MAX).contains(delay)));
        backoff.reset();
        assert_eq!(backoff.next(Some(Duration::from_secs(3))), Duration::from_secs(3));
    }

    #[test]
    fn an_overloaded_apiserver_is_asked_no_more_often_than_by_client_go() {
        let overload = Failure::Status { code: 503, message: String::new(), retry_after: None };
        let mut backoff = Backoff::default();
        for floor in [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30.0, 30.0] {
            assert!((floor..=2.0 * floor).contains(&backoff.after(&overload).as_secs_f64()));
        }
        assert!(backoff.after(&Failure::Timeout) <= MAX);
    }
}
