//! Reports a stream's conditions, and decides when to give up on a gateway.

use std::time::Duration;

use anyhow::anyhow;
use clap::Args;
use tokio::time::{Instant, sleep_until};
use watchgate_client::{Condition, Reason};

use crate::{output, units};

#[derive(Args)]
pub struct Reconnect {
    /// How long to keep reconnecting to a gateway that was lost
    #[arg(long, default_value = "5m", value_parser = units::duration, value_name = "DURATION")]
    retry_timeout: Duration,

    #[arg(skip)]
    ever_connected: bool,

    /// When the gateway was lost, and how.
    #[arg(skip)]
    lost: Option<(Instant, String)>,
}

impl Reconnect {
    /// With several replicas, the first may be down while another works.
    const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

    /// For a command that has no `--retry-timeout`.
    pub fn with_timeout(retry_timeout: Duration) -> Self {
        Self { retry_timeout, ever_connected: false, lost: None }
    }

    pub fn mark_connected(&mut self) {
        (self.ever_connected, self.lost) = (true, None);
    }

    pub fn has_connected(&self) -> bool {
        self.ever_connected
    }

    pub fn report(&mut self, condition: &Condition) {
        if [Reason::Disconnected, Reason::Draining]
            .iter()
            .any(|lost| lost.as_str() == condition.reason)
        {
            self.lost
                .get_or_insert((Instant::now(), String::new()))
                .1
                .clone_from(&condition.message);
        } else {
            self.mark_connected();
        }
        if condition.leaves_out_namespaces() || condition.is_filter_failure() {
            output::warn(&condition.message);
        } else {
            output::notice(&format!("{:?}: {}", condition.state, condition.message));
        }
    }

    /// Completes when the gateway has been unreachable for too long.
    pub async fn timed_out(&self) -> anyhow::Error {
        let Some((since, how)) = &self.lost else { return std::future::pending().await };
        let first = if self.ever_connected { Duration::MAX } else { Self::FIRST_CONNECT_TIMEOUT };
        sleep_until(*since + self.retry_timeout.min(first)).await;
        anyhow!("gave up: {how}")
    }
}
