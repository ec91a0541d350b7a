//! The current objects of one informer.

use std::{borrow::Borrow, ops::Bound, sync::Arc};

use super::{Key, Object, Selection};

/// A hash of a set of objects: the sum of theirs, so it depends on neither order nor history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest(pub u128);

impl Digest {
    pub fn of(json: &str) -> Self {
        let mut bytes = [0; 16];
        bytes.copy_from_slice(&blake3::hash(json.as_bytes()).as_bytes()[..16]);
        Self(u128::from_le_bytes(bytes))
    }

    pub fn add(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }

    fn subtract(&mut self, other: Self) {
        self.0 = self.0.wrapping_sub(other.0);
    }
}

/// A persistent map: a clone is a snapshot, and costs a pointer.
#[derive(Clone, Default)]
pub(crate) struct Store {
    objects: imbl::OrdMap<Key, Arc<Object>>,
    digest: Digest,
    bytes: usize,
}

impl Store {
    pub fn insert(&mut self, object: Arc<Object>) -> Option<Arc<Object>> {
        self.digest.add(object.digest());
        self.bytes += object.size();
        let old = self.objects.insert(object.key().clone(), object)?;
        self.digest.subtract(old.digest());
        self.bytes -= old.size();
        Some(old)
    }

    pub fn remove(&mut self, key: &Key) -> Option<Arc<Object>> {
        let old = self.objects.remove(key)?;
        self.digest.subtract(old.digest());
        self.bytes -= old.size();
        Some(old)
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Object>> {
        self.objects.get(key)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.objects.values()
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The objects past `after`, in key order, that the selection's namespace and name may admit.
    pub fn candidates<'a>(
        &'a self,
        selection: &Selection,
        after: Option<&Key>,
    ) -> impl Iterator<Item = &'a Arc<Object>> + use<'a> {
        // Kinds are namespaced or not as a whole, so any object tells which this one is.
        let cluster_scoped = self.objects().next().is_some_and(|o| o.namespace().is_empty());
        let (prefix, whole) = match cluster_scoped || !selection.namespace.is_empty() {
            true => (
                format!("{}/{}", selection.namespace, selection.exact_name()),
                !selection.exact_name().is_empty(),
            ),
            false => (String::new(), false),
        };
        let start = after.map_or(Bound::Included(&*prefix), |key| Bound::Excluded(key.borrow()));
        (self.objects.range::<_, str>((start, Bound::Unbounded)))
            .take_while(move |(key, _)| {
                let key: &str = (*key).borrow();
                if whole { key == prefix } else { key.starts_with(&prefix) }
            })
            .map(|(_, object)| object)
    }
}
