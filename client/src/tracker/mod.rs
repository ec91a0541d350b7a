//! Dependency tracking: tell an observer when something that it refers to changes.

mod bound;
mod event;
mod queue;
mod reads;
mod references;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub use bound::BoundTracker;
pub use event::{Observer, TrackEvent, Trigger, TriggerCause};
use futures::{Stream, StreamExt, future::ready};
use kube::{Resource, runtime::reflector::ObjectRef};
pub use reads::{Reconcile, Tracked};
use references::References;
use watchgate_proto::v1 as pb;

use crate::{Client, Error, Query, conversation::Conversation};

/// Registers what observers refer to. Cheap to clone.
///
/// A reference is a [`Query`] with a name, a selector or a filter; without a namespace it takes its
/// observer's. Neither the object nor its kind need exist. A new reference fires once to catch up,
/// and then on every change. After a reconnect the tracker registers again whatever has not
/// expired. Each call waits for the gateway's answer, also across an outage.
#[derive(Clone)]
pub struct Tracker {
    client: Client,
    conversation: Arc<Conversation<References>>,
    lease: Option<Duration>,
}

/// A [`Tracker`]'s events. While they go unread, those of one observer and reference merge.
#[must_use = "events are discarded once this is dropped"]
pub struct Triggers(Arc<Conversation<References>>);

impl Client {
    /// Starts a tracker, which runs until both halves are dropped.
    ///
    /// With a `lease`, a reference lasts that long after it was last tracked. The tracker never
    /// renews one by itself: reconciling does, so reconcile more often than that. Without one, a
    /// reference lasts until it is untracked or its observer forgotten.
    pub fn tracker(&self, lease: Option<Duration>) -> (Tracker, Triggers) {
        let conversation = Arc::new(Conversation::start(self.clone(), References::default()));
        (
            Tracker { client: self.clone(), conversation: conversation.clone(), lease },
            Triggers(conversation),
        )
    }
}

impl Tracker {
    /// Adds a reference, or renews it without firing.
    pub async fn track(&self, observer: &Observer, reference: Query) -> Result<(), Error> {
        let rejected = self.change(observer, pb::Mode::Add, vec![reference]).await?;
        rejected.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Removes a reference, if the observer has it as written.
    pub async fn untrack(&self, observer: &Observer, reference: Query) -> Result<(), Error> {
        self.change(observer, pb::Mode::Remove, vec![reference]).await.map(drop)
    }

    /// Makes these the observer's only references. Returns those that were refused; the others apply.
    pub async fn replace(
        &self,
        observer: &Observer,
        references: impl IntoIterator<Item = Query>,
    ) -> Result<Vec<(Query, Error)>, Error> {
        self.change(observer, pb::Mode::Replace, references.into_iter().collect()).await
    }

    /// Removes all of an observer's references, and its unread events.
    pub async fn forget(&self, observer: &Observer) -> Result<(), Error> {
        self.replace(observer, []).await.map(drop)
    }

    async fn change(
        &self,
        observer: &Observer,
        mode: pb::Mode,
        references: Vec<Query>,
    ) -> Result<Vec<(Query, Error)>, Error> {
        let wire = references.iter().map(|reference| reference.wire.clone()).collect();
        let (mut rejected, mut offset) = (Vec::new(), 0);
        for request in references::requests(observer, mode, wire, self.lease) {
            let count = request.references.len();
            for (index, error) in self.conversation.request(request, None).await? {
                rejected.extend(
                    references.get(offset + index).map(|reference| (reference.clone(), error)),
                );
            }
            offset += count;
        }
        Ok(rejected)
    }
}

impl Triggers {
    /// Only who to reconcile. That includes an observer whose reference failed, so that its next
    /// attempt to track it returns the error.
    pub fn observers(self) -> impl Stream<Item = Observer> + Send + Unpin {
        self.filter_map(|event| {
            ready(match event {
                TrackEvent::Trigger(Trigger { observer, .. })
                | TrackEvent::Failed(observer, ..) => Some(observer),
                TrackEvent::Error(error) => {
                    tracing::error!(%error, "the tracker has failed");
                    None
                }
                _ => None,
            })
        })
    }

    /// Calls back with each of [`Triggers::observers`], until the tracker fails.
    pub async fn for_each_observer(self, mut callback: impl FnMut(Observer)) {
        let mut observers = self.observers();
        while let Some(observer) = observers.next().await {
            callback(observer);
        }
    }

    /// The observers of kind `K`, or of no kind, for kube's `Controller::reconcile_on`.
    pub fn object_refs<K: Resource<DynamicType = ()>>(
        self,
    ) -> impl Stream<Item = ObjectRef<K>> + Send {
        self.observers().filter(|o| ready(o.kind.is_empty() || o.kind == K::kind(&()))).map(
            |observer| {
                let reference = ObjectRef::new(&observer.name);
                if observer.namespace.is_empty() {
                    reference
                } else {
                    reference.within(&observer.namespace)
                }
            },
        )
    }
}

impl Stream for Triggers {
    type Item = TrackEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<TrackEvent>> {
        self.0.poll_event(cx)
    }
}

impl Drop for Triggers {
    fn drop(&mut self) {
        self.0.discard_events();
    }
}
