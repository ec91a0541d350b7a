//! Accounts for the memory that one caller holds.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::Limit;
use crate::error::Error;

/// A number of bytes that all of a caller's streams share. Counting streams, entries and references
/// is not enough: their limits multiply, and a compiled query can be many times its text.
#[derive(Debug)]
pub(crate) struct Quota {
    limit: Limit,
    used: AtomicUsize,
}

/// Bytes taken from a [`Quota`]. Dropping it gives them back.
#[derive(Debug)]
pub(crate) struct Permit {
    quota: Arc<Quota>,
    bytes: usize,
}

impl Quota {
    pub fn new(limit: Limit) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    /// A permit for no bytes yet.
    pub fn permit(self: &Arc<Self>) -> Permit {
        Permit { quota: self.clone(), bytes: 0 }
    }
}

impl Permit {
    /// Takes more bytes, or none if that would exceed the quota.
    pub fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        let Quota { limit, used } = &*self.quota;
        let grown = |used: usize| used.checked_add(bytes).filter(|total| *total <= limit.max);
        used.fetch_update(Relaxed, Relaxed, grown).map_err(|_| limit.exceeded("the caller"))?;
        self.bytes += bytes;
        Ok(())
    }

    pub fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.bytes);
        self.quota.used.fetch_sub(bytes, Relaxed);
        self.bytes -= bytes;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}
