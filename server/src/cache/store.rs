//! The current objects of one informer.

use std::{borrow::Borrow, ops::Bound, sync::Arc};

use super::tally::Tally;
use crate::{
    model::{Digest, Key, Object},
    query::{Evaluated, Evaluation, Selection},
};

/// Bounds the work of one scan, so that a subscriber that matches little still yields.
pub(crate) const OBJECTS_PER_SCAN: usize = 1024;

/// How far a scan came.
pub(super) enum Scanned {
    All,
    Partly,
    /// This has to run before the scan can go on.
    NotEvaluated(Evaluation),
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

    /// Offers the selection's view of the next matching objects to `accept`, until that refuses
    /// one. It moves `after` past them, and adds them to `tally`.
    pub(super) fn scan(
        &self,
        selection: &Arc<Selection>,
        after: &mut Option<Key>,
        tally: &mut Tally,
        evaluated: &Evaluated,
        mut accept: impl FnMut(Arc<Object>) -> bool,
    ) -> Scanned {
        let (mut objects, mut last) = (self.candidates(selection, after.as_ref()), None);
        let mut scanned = Scanned::Partly;
        for _ in 0..OBJECTS_PER_SCAN {
            let Some(object) = objects.next() else {
                scanned = Scanned::All;
                break;
            };
            if !selection.may_match(object) {
                last = Some(object.key());
                continue;
            }
            let view = match selection.is_expensive() {
                true => evaluated.view(selection, (object, object)),
                false => Ok(Some(object.clone())),
            };
            match view.map(|view| view.is_none_or(&mut accept)) {
                Ok(true) => {
                    tally.add(object);
                    last = Some(object.key());
                }
                Ok(false) => break,
                Err(_) => {
                    let rest = std::iter::once(object).chain(objects.take(OBJECTS_PER_SCAN));
                    scanned =
                        Scanned::NotEvaluated(Evaluation::new(selection, rest.map(|it| (it, it))));
                    break;
                }
            }
        }
        *after = last.cloned().or(after.take());
        scanned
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
