//! Reports a stream's conditions, and decides when to give up on a gateway.

use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use tokio::time::{Instant, sleep, sleep_until};
use watchgate_client::{Condition, Error, Reason, State};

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
    const RETRY_DELAY: Duration = Duration::from_millis(500);

    /// Repeats a call that must come before a stream, for as long as the stream would be retried.
    pub async fn retry<T>(&mut self, call: impl AsyncFn() -> Result<T, Error>) -> Result<T> {
        let mut reported = None;
        loop {
            let error = tokio::select! {
                result = call() => match result {
                    Ok(answer) => {
                        self.lost = None;
                        return Ok(answer);
                    }
                    Err(error) => error,
                },
                error = self.timed_out() => return Err(error),
            };
            let Some(delay) = error.retry_after() else { return Err(error.into()) };
            if reported.replace(error.reason()) != Some(error.reason()) {
                self.report(&Condition::new(
                    State::Pending,
                    error.reason().as_str(),
                    error.to_string(),
                ));
            }
            sleep(delay.max(Self::RETRY_DELAY)).await;
        }
    }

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
