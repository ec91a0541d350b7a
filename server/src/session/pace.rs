//! Sends a crowd its changes in batches.
//!
//! A delivery costs mostly its wake-up and its system call, whatever it carries. So a stream that
//! was just sent a change along with many others rests for a time that grows with their number, and
//! then takes what has piled up in one message. A change after a quiet spell goes out at once, and
//! so does every change that concerns few.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

const REST_PER_SUBSCRIBER: Duration = Duration::from_micros(90);
const LONGEST_REST: Duration = Duration::from_millis(100);
/// Below this, a rest would save less than its timer costs.
const SMALLEST_CROWD: u32 = 32;

#[derive(Default)]
pub(super) struct Pace {
    rested_at: Option<Instant>,
}

impl Pace {
    pub fn sent(&mut self, audience: u32) {
        let rest = REST_PER_SUBSCRIBER.saturating_mul(audience).min(LONGEST_REST);
        self.rested_at = (audience >= SMALLEST_CROWD).then(|| Instant::now() + rest);
    }

    pub async fn rest(&self) {
        if let Some(at) = self.rested_at.filter(|at| Instant::now() < *at) {
            sleep_until(at).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_crowd_rests_and_never_for_long() {
        for (audience, expected) in [(1, 0), (31, 0), (1000, 90), (u32::MAX, 100)] {
            let (mut pace, began) = (Pace::default(), Instant::now());
            pace.sent(audience);
            pace.rest().await;
            pace.rest().await;
            assert_eq!(began.elapsed().as_millis(), expected);
        }
    }
}
