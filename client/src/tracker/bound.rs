//! A tracker for one observer.

use super::{Observer, Reconcile, Tracked, Tracker};
use crate::{Error, Query};

/// A [`Tracker`] bound to one observer. It puts every reference in that observer's namespace,
/// whatever the reference says, so a name that a tenant wrote stays within theirs. A cluster-scoped
/// kind has no namespace, so do not let a tenant choose the kind.
#[derive(Clone)]
pub struct BoundTracker {
    tracker: Tracker,
    observer: Observer,
}

impl Tracker {
    /// A handle for one observer that cannot reach into other namespaces.
    pub fn bind(&self, observer: Observer) -> BoundTracker {
        BoundTracker { tracker: self.clone(), observer }
    }
}

impl BoundTracker {
    /// See [`Tracker::track`].
    pub async fn track(&self, reference: Query) -> Result<(), Error> {
        self.tracker.track(&self.observer, self.confine(reference)).await
    }

    /// See [`Tracker::untrack`].
    pub async fn untrack(&self, reference: Query) -> Result<(), Error> {
        self.tracker.untrack(&self.observer, self.confine(reference)).await
    }

    /// See [`Tracker::replace`].
    pub async fn replace(
        &self,
        references: impl IntoIterator<Item = Query>,
    ) -> Result<Vec<(Query, Error)>, Error> {
        let references: Vec<_> =
            references.into_iter().map(|reference| self.confine(reference)).collect();
        self.tracker.replace(&self.observer, references).await
    }

    /// See [`Tracker::forget`].
    pub async fn forget(&self) -> Result<(), Error> {
        self.tracker.forget(&self.observer).await
    }

    /// See [`Tracker::tracked`].
    pub fn tracked(&self, reference: Query) -> Option<Tracked> {
        self.tracker.tracked(&self.observer, self.confine(reference))
    }

    /// See [`Tracker::begin`].
    pub fn begin(&self) -> Reconcile {
        self.tracker.begin(self.observer.clone()).confined()
    }

    fn confine(&self, reference: Query) -> Query {
        reference.confined_to(&self.observer.namespace)
    }
}
