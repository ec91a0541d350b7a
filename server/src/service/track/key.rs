//! What identifies a reference within a stream.

use std::{cmp::Ordering, sync::Arc};

use crate::query::RawQuery;

/// The key that a client wants back in triggers, usually that of the object it would reconcile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Observer {
    pub namespace: Box<str>,
    pub name: Box<str>,
    pub kind: Box<str>,
}

impl Observer {
    fn size(&self) -> usize {
        self.namespace.len() + self.name.len() + self.kind.len()
    }
}

/// Shorter ones come first, which settles many comparisons without reading the text.
impl Ord for Observer {
    fn cmp(&self, other: &Self) -> Ordering {
        let [a, b] = [self, other].map(|o| (o.size(), &o.namespace, &o.name, &o.kind));
        a.cmp(&b)
    }
}

impl PartialOrd for Observer {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// An observer and one of its references, as the client wrote them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ReferenceKey {
    pub observer: Arc<Observer>,
    /// Serialized into one small allocation, because a stream may hold a great many.
    query: Arc<[u8]>,
}

impl ReferenceKey {
    pub(super) fn new(observer: &Arc<Observer>, query: &RawQuery) -> Self {
        let query = postcard::to_extend(query, Vec::new()).unwrap_or_default().into();
        Self { observer: observer.clone(), query }
    }

    /// Sorts before all of the observer's keys.
    pub(super) fn first_of(observer: &Arc<Observer>) -> Self {
        Self { observer: observer.clone(), query: Arc::default() }
    }

    pub fn query(&self) -> RawQuery {
        postcard::from_bytes(&self.query).unwrap_or_default()
    }

    /// About what it takes in a message.
    pub(super) fn size(&self) -> usize {
        self.observer.size() + self.query.len()
    }

    /// About what its reference takes in memory, its parsed selectors included.
    pub(super) fn weight(&self) -> usize {
        400 + 4 * self.observer.size() + 8 * self.query.len()
    }
}
