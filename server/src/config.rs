//! The server's settings.

use std::time::Duration;

use crate::Address;

/// Settings for a [`Server`](crate::Server). Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where to serve gRPC.
    pub listen: Address,
    /// How many bytes of recent changes each informer keeps for replays and slow readers.
    pub history_bytes: usize,
    /// How long an unused informer stays up.
    pub linger: Duration,
    /// Kinds, as kubectl spells them, to load before reporting ready and to keep loaded.
    pub warm: Vec<String>,
    /// The longest that one upstream watch request lasts. A silently dead connection is noticed
    /// at most five seconds after that.
    pub watch_timeout: Duration,
    /// How long a shutdown waits for connections to close.
    pub drain_timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Address::Tcp("127.0.0.1".into(), 7443),
            history_bytes: 64 << 20,
            linger: Duration::from_secs(60),
            warm: Vec::new(),
            watch_timeout: Duration::from_secs(20),
            drain_timeout: Duration::from_secs(10),
        }
    }
}
