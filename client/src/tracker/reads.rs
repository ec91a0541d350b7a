//! Reads that are at least as new as an observer's triggers.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use serde::Serialize;
use watchgate_proto::v1 as pb;

use super::{Observer, Tracker, first_rejection, references::newer, written::version_of};
use crate::{Error, Found, List, Object, Query, Reason, Watch};

/// Reads what one tracked reference selects.
pub struct Tracked {
    tracker: Tracker,
    observer: Observer,
    query: Query,
}

/// One reconcile of one observer, in which reads become dependencies.
///
/// A read triggers the observer as soon as its answer would be another, and no sooner. It is at
/// least as new as the observer's last trigger of that kind, and as what it [wrote](Reconcile::wrote).
/// Call [`Reconcile::finish`] on success. On failure just drop it: all references then stay.
#[must_use]
pub struct Reconcile {
    tracker: Tracker,
    observer: Observer,
    confined: bool,
    /// What was read, and whether the gateway accepted it as a reference.
    read: Mutex<HashMap<pb::Query, Arc<tokio::sync::Mutex<bool>>>>,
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
        Ok(self.get_with_etag().await?.0)
    }

    /// The objects that the reference selects.
    pub async fn list<K: Object>(&self) -> Result<List<K>, Error> {
        Ok(self.list_with_etag().await?.0)
    }

    /// The objects that the reference selects, and their changes.
    pub fn watch<K: Object>(&self) -> Watch<K> {
        self.tracker.client.watch(self.query.clone().wait_for_kind())
    }

    async fn get_with_etag<K: Object>(&self) -> Result<(Found<K>, String), Error> {
        let (query, written) = self.fresh_query();
        self.tracker.client.get_with_etag(query, written).await.inspect_err(|e| self.failed(e))
    }

    async fn list_with_etag<K: Object>(&self) -> Result<(List<K>, String), Error> {
        let (query, written) = self.fresh_query();
        self.tracker.client.list_with_etag(query, written).await.inspect_err(|e| self.failed(e))
    }

    fn fresh_query(&self) -> (Query, Vec<pb::KindVersion>) {
        let triggered = self.tracker.stream.handler().version_for(&self.observer, &self.query.wire);
        let version = newer(&self.query.min_resource_version, &triggered);
        let written = self.tracker.written.lock().versions(&self.observer);
        (self.query.clone().min_resource_version(version), written)
    }

    fn failed(&self, error: &Error) {
        if error.reason() == Reason::NotCaughtUp {
            let Self { tracker, observer, query } = self;
            tracker.stream.handler().fall_back_to_last_version(observer, &query.wire);
            tracker.written.lock().drop_old(observer);
        }
    }
}

impl Reconcile {
    pub(super) fn confined(self) -> Self {
        Self { confined: true, ..self }
    }

    /// Reads one object and tracks it. A query that chooses no namespaces takes the observer's.
    pub async fn get<K: Object>(&self, query: Query) -> Result<Found<K>, Error> {
        let read = |tracked: Tracked| async move { tracked.get_with_etag().await };
        self.read_and_track(query.or_kind_of::<K>(), false, read).await
    }

    /// Lists a selection and tracks it. A query that chooses no namespaces takes the observer's.
    pub async fn list<K: Object>(&self, query: Query) -> Result<List<K>, Error> {
        let read = |tracked: Tracked| async move { tracked.list_with_etag().await };
        self.read_and_track(query.or_kind_of::<K>(), true, read).await
    }

    /// Makes the observer's later reads of this object's kind include the write, in later
    /// reconciles too. Pass the apiserver's answer to a create, replace or patch.
    pub fn wrote(&self, object: &impl Serialize) -> Result<(), Error> {
        let (version, Tracker { written, stream, lease, .. }) =
            (version_of(object)?, &self.tracker);
        let mut written = written.lock();
        written.record(&self.observer, version);
        if let Some(lease) = lease {
            written.prune(*lease, |observer| stream.handler().has_references(observer));
        }
        Ok(())
    }

    /// Makes what was read the observer's only references, and renews them.
    pub async fn finish(self) -> Result<(), Error> {
        let mut references = Vec::new();
        for (reference, accepted) in self.read.into_inner() {
            references.extend(accepted.lock().await.then(|| reference.into()));
        }
        let request = self.tracker.request(&self.observer, pb::Mode::Replace);
        let request = pb::TrackRequest { allow_whole_kind: true, ..request };
        let mut rejected = self.tracker.replace_with(&self.observer, request, references).await?;
        // One that stays is being retried, and its read has returned the refusal.
        let handler = self.tracker.stream.handler();
        rejected.retain(|(reference, _)| !handler.is_refused(&self.observer, &reference.wire));
        first_rejection(rejected)
    }

    async fn read_and_track<T, F>(
        &self,
        mut query: Query,
        allow_whole_kind: bool,
        read: impl FnOnce(Tracked) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<(T, String), Error>>,
    {
        let Self { tracker, observer, .. } = self;
        if self.confined {
            query = query.confined_to(&observer.namespace);
        }
        // Only the first etag of a reference counts, so it must be that of its oldest read.
        let accepted = self.read.lock().entry(query.wire.clone()).or_default().clone();
        let mut accepted = accepted.lock().await;
        let is_tracked =
            tracker.lease.is_none() && tracker.stream.handler().contains(observer, &query.wire);

        let answer = read(Tracked::new(tracker, observer, query.clone())).await;
        if !is_tracked {
            // A read that failed is a dependency too: its kind may be installed later.
            let etag = answer.as_ref().map(|(_, etag)| etag.clone()).unwrap_or_default();
            let request = tracker.request(observer, pb::Mode::Add);
            let request = pb::TrackRequest { etag, allow_whole_kind, ..request };
            let tracked = tracker.change(request, vec![query.clone()]).await;
            if let Err(error) = tracked.and_then(first_rejection) {
                // A refused reference stays if the tracker retries it, and `finish` must keep it.
                *accepted = tracker.stream.handler().is_refused(observer, &query.wire);
                return Err(answer.err().unwrap_or(error));
            }
        }
        *accepted = true;
        Ok(answer?.0)
    }
}
