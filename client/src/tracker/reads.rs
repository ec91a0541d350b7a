//! Reads that are at least as new as an observer's triggers.

use std::collections::HashSet;

use parking_lot::Mutex;
use watchgate_proto::v1 as pb;

use super::{Observer, Tracker, references::newer};
use crate::{Error, Found, List, Object, Query, Reason, Watch};

/// A reference needs a name, a selector, a filter or an owner. Every object passes this one.
const EVERYTHING: &str = "metadata.name!=";

/// Reads what one tracked reference selects.
pub struct Tracked {
    tracker: Tracker,
    observer: Observer,
    query: Query,
}

/// One reconcile of one observer, in which reads become dependencies.
///
/// Each read is tracked before it is made, so no change slips between the two, and is at least as
/// new as the observer's last trigger of that kind. Call [`Reconcile::finish`] on success. On
/// failure just drop it: all references then stay.
#[must_use]
pub struct Reconcile {
    tracker: Tracker,
    observer: Observer,
    confined: bool,
    read: Mutex<HashSet<Query>>,
}

impl Tracker {
    /// A lister and event stream for a reference. `None` unless the observer has it, as written.
    pub fn tracked(&self, observer: &Observer, reference: Query) -> Option<Tracked> {
        let is_tracked = self.stream.handler().contains(observer, &reference.wire);
        is_tracked.then(|| Tracked::new(self, observer, reference))
    }

    /// Starts a reconcile. Run one at a time per observer, as kube's `Controller` does.
    pub fn begin(&self, observer: Observer) -> Reconcile {
        Reconcile { tracker: self.clone(), observer, confined: false, read: Mutex::default() }
    }
}

impl Tracked {
    fn new(tracker: &Tracker, observer: &Observer, mut query: Query) -> Self {
        if query.wire.namespace.is_empty() && query.wire.namespace_selector.is_empty() {
            query.wire.namespace.clone_from(&observer.namespace);
        }
        Self { tracker: tracker.clone(), observer: observer.clone(), query }
    }

    /// The object that a reference by name selects.
    pub async fn get<K: Object>(&self) -> Result<Found<K>, Error> {
        self.tracker.client.get(self.fresh_query()).await.inspect_err(|error| self.failed(error))
    }

    /// The objects that the reference selects.
    pub async fn list<K: Object>(&self) -> Result<List<K>, Error> {
        self.tracker.client.list(self.fresh_query()).await.inspect_err(|error| self.failed(error))
    }

    /// The objects that the reference selects, and their changes.
    pub fn watch<K: Object>(&self) -> Watch<K> {
        self.tracker.client.watch(self.query.clone().wait_for_kind())
    }

    fn fresh_query(&self) -> Query {
        let triggered = self.tracker.stream.handler().version_for(&self.observer, &self.query.wire);
        self.query.clone().min_resource_version(newer(&self.query.min_resource_version, &triggered))
    }

    fn failed(&self, error: &Error) {
        if error.reason() == Reason::NotCaughtUp {
            self.tracker
                .stream
                .handler()
                .fall_back_to_last_version(&self.observer, &self.query.wire);
        }
    }
}

impl Reconcile {
    pub(super) fn confined(self) -> Self {
        Self { confined: true, ..self }
    }

    /// Tracks one object and reads it. A query that chooses no namespaces takes the observer's.
    pub async fn get<K: Object>(&self, query: Query) -> Result<Found<K>, Error> {
        self.depend_on(query.or_kind_of::<K>()).await?.get().await
    }

    /// Tracks a selection and lists it. A query that chooses no namespaces takes the observer's.
    pub async fn list<K: Object>(&self, mut query: Query) -> Result<List<K>, Error> {
        // A namespace selector does not count, as confinement removes it.
        let pb::Query { name, label_selector, field_selector, filter, owner_uid, .. } = &query.wire;
        if [name, label_selector, field_selector, filter, owner_uid].iter().all(|s| s.is_empty()) {
            query = query.field_selector(EVERYTHING);
        }
        self.depend_on(query.or_kind_of::<K>()).await?.list().await
    }

    /// Makes what was read the observer's only references, and renews them.
    pub async fn finish(self) -> Result<(), Error> {
        let rejected = self.tracker.replace(&self.observer, self.read.into_inner()).await?;
        rejected.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    async fn depend_on(&self, mut query: Query) -> Result<Tracked, Error> {
        if self.confined {
            query = query.confined_to(&self.observer.namespace);
        }
        self.tracker.track(&self.observer, query.clone()).await?;
        self.read.lock().insert(query.wire.clone().into());
        Ok(Tracked::new(&self.tracker, &self.observer, query))
    }
}
