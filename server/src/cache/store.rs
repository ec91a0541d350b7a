//! The current objects of one informer.

use std::{borrow::Borrow, ops::Bound, sync::Arc};

use crate::{
    model::{Digest, Key, Object},
    query::Selection,
};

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

    /// The objects past `after`, in key order, that the selection's namespace and name may match.
    pub fn candidates<'a>(
        &'a self,
        selection: &Selection,
        after: Option<&Key>,
    ) -> impl Iterator<Item = &'a Arc<Object>> + use<'a> {
        // Kinds are namespaced or not as a whole, so any object tells which this one is.
        let cluster_scoped = self.objects().next().is_some_and(|o| o.namespace().is_empty());
        let (has_prefix, name) =
            (cluster_scoped || !selection.namespace.is_empty(), selection.exact_name());
        let prefix =
            if has_prefix { format!("{}/{name}", selection.namespace) } else { String::new() };
        let whole = has_prefix && !name.is_empty();
        let start = after.map_or(Bound::Included(&*prefix), |key| Bound::Excluded(key.borrow()));
        (self.objects.range::<_, str>((start, Bound::Unbounded)))
            .take_while(move |(key, _)| {
                let key: &str = (*key).borrow();
                if whole { key == prefix } else { key.starts_with(&prefix) }
            })
            .map(|(_, object)| object)
    }
}
