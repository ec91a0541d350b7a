//! The objects that a client has before its first snapshot, which so need not be sent.

use crate::{model::Object, quota::Permit};

#[derive(Debug)]
pub(crate) struct Held {
    /// Sorted.
    fingerprints: Box<[u64]>,
    _permit: Permit,
}

impl Held {
    /// `None` if the permit has no room for them. The client then gets a whole snapshot.
    pub fn new(mut fingerprints: Vec<u64>, mut permit: Permit) -> Option<Self> {
        permit.grow(size_of_val(&*fingerprints)).ok()?;
        fingerprints.sort_unstable();
        Some(Self { fingerprints: fingerprints.into(), _permit: permit })
    }

    pub(super) fn contains(&self, object: &Object) -> bool {
        self.fingerprints.binary_search(&object.fingerprint()).is_ok()
    }
}
