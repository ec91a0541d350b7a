//! Batches the changes that go to many subscribers at once.
//!
//! A delivery costs mostly its wake-up and its system call, whatever it carries. So after a stream
//! is sent a change with a large fan-out, its next message is delayed in proportion to that fan-out,
//! and carries all that came meanwhile. A change with a small fan-out is never delayed, and neither
//! is the first after a quiet period.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const DELAY_PER_SUBSCRIBER: Duration = Duration::from_micros(90);
const MAX_DELAY: Duration = Duration::from_millis(100);
/// Below this, a delay would save less than its timer costs.
const MIN_FAN_OUT: u32 = 32;

#[derive(Default)]
pub(super) struct Batching {
    next_send: Option<Instant>,
}

impl Batching {
    pub fn sent(&mut self, fan_out: u32) {
        let delay = DELAY_PER_SUBSCRIBER.saturating_mul(fan_out).min(MAX_DELAY);
        self.next_send = (fan_out >= MIN_FAN_OUT).then(|| Instant::now() + delay);
    }

    pub async fn delay(&self) {
        if let Some(at) = self.next_send.filter(|at| Instant::now() < *at) {
            sleep_until(at).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_large_fan_out_is_delayed_and_never_for_long() {
        for (fan_out, expected) in [(1, 0), (31, 0), (1000, 90), (u32::MAX, 100)] {
            let (mut batching, began) = (Batching::default(), Instant::now());
            batching.sent(fan_out);
            batching.delay().await;
            batching.delay().await;
            assert_eq!(began.elapsed().as_millis(), expected);
        }
    }
}
