//! Streams that retry refusals, and their health.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::{Client, Error};

/// A stream that counts in [`Client::health`] for as long as it exists.
pub(crate) trait Probe: Send + Sync {
    fn health(&self) -> Result<(), Error>;
}

impl Probe for Mutex<Result<(), Error>> {
    fn health(&self) -> Result<(), Error> {
        self.lock().clone()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Probes(Mutex<Vec<Weak<dyn Probe>>>);

impl Probes {
    pub fn add(&self, probe: &Arc<impl Probe + 'static>) {
        let mut probes = self.0.lock();
        probes.retain(|probe| probe.strong_count() > 0);
        probes.push(Arc::downgrade(probe) as _);
    }
}

impl Client {
    /// A client for a controller, on the same connection. Its watches, registrars and trackers do
    /// not fail when the gateway refuses them, as it does after a RoleBinding is deleted. They log
    /// it, report a condition, and retry after 0.5 to 30 seconds without losing a change. Only an
    /// invalid query still fails. Reads and waits for one object are not affected.
    #[must_use]
    pub fn retry_refusals(self) -> Self {
        Self { retries_refusals: true, ..self }
    }

    /// For a readiness probe. It is an error, with the cause, while a stream that
    /// [retries refusals](Client::retry_refusals) is not synced yet, stale, refused, disconnected or
    /// failed. It covers the streams of all clones of this client, and makes no call.
    pub fn health(&self) -> Result<(), Error> {
        let probes: Vec<_> = self.probes.0.lock().iter().filter_map(Weak::upgrade).collect();
        probes.iter().try_for_each(|probe| probe.health())
    }
}
