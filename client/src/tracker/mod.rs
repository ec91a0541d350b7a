//! Dependency tracking: tell an observer when something that it refers to changes.

mod bound;
mod event;
mod queue;
mod reads;
mod references;
mod written;

use std::{
    collections::HashSet,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

pub use bound::BoundTracker;
pub use event::{Observer, TrackEvent, Trigger, TriggerCause};
use futures::{FutureExt, Stream, StreamExt, future, stream};
use kube::{Resource, runtime::reflector::ObjectRef};
use parking_lot::Mutex;
pub use reads::{Reconcile, Tracked};
use references::References;
use tokio::time::sleep;
use watchgate_proto::v1 as pb;
use written::Written;

use crate::{Client, Condition, Error, Query, State, bidi::BidiStream};

const FAILED_REFERENCE_DELAY: Duration = Duration::from_secs(10);

/// Registers what observers refer to. Cheap to clone.
///
/// A reference is a [`Query`] with a name, a selector, a filter or an owner; without a namespace or
/// a namespace selector it takes its observer's namespace. Neither the object nor its kind need
/// exist. A new reference fires once to catch up, and then on every change. After a reconnect the
/// tracker registers again whatever has not expired. Each call waits for the gateway's answer, also
/// across an outage.
#[derive(Clone)]
pub struct Tracker {
    client: Client,
    stream: Arc<BidiStream<References>>,
    lease: Option<Duration>,
    /// Lock order: this, then the stream's handler.
    written: Arc<Mutex<Written>>,
}

/// A [`Tracker`]'s events. While they go unread, those of one observer and reference merge.
#[must_use = "events are discarded once this is dropped"]
pub struct Triggers(Tracker);

impl Client {
    /// Starts a tracker, which runs until both halves are dropped.
    ///
    /// With a `lease`, a reference lasts that long after it was last tracked. The tracker never
    /// renews one by itself: reconciling does, so reconcile more often than that. Without one, a
    /// reference lasts until it is untracked or its observer forgotten.
    pub fn tracker(&self, lease: Option<Duration>) -> (Tracker, Triggers) {
        let references = References::new(self.retries_refusals);
        let stream = Arc::new(BidiStream::start(self.clone(), references));
        if self.retries_refusals {
            stream.count_in_health(self);
        }
        let tracker = Tracker { client: self.clone(), stream, lease, written: Arc::default() };
        (tracker.clone(), Triggers(tracker))
    }
}

fn first_rejection(rejected: Vec<(Query, Error)>) -> Result<(), Error> {
    rejected.into_iter().next().map_or(Ok(()), |(_, error)| Err(error))
}

impl Tracker {
    /// Adds a reference, or renews it without firing.
    pub async fn track(&self, observer: &Observer, reference: Query) -> Result<(), Error> {
        first_rejection(self.change(self.request(observer, pb::Mode::Add), vec![reference]).await?)
    }

    /// Removes a reference, if the observer has it as written.
    pub async fn untrack(&self, observer: &Observer, reference: Query) -> Result<(), Error> {
        self.change(self.request(observer, pb::Mode::Remove), vec![reference]).await.map(drop)
    }

    /// Makes these the observer's only references. Returns the rejected ones; the others apply.
    pub async fn replace(
        &self,
        observer: &Observer,
        references: impl IntoIterator<Item = Query>,
    ) -> Result<Vec<(Query, Error)>, Error> {
        let request = self.request(observer, pb::Mode::Replace);
        self.replace_with(observer, request, references.into_iter().collect()).await
    }

    /// Removes all of an observer's references, its unread events and the record of its writes.
    pub async fn forget(&self, observer: &Observer) -> Result<(), Error> {
        self.written.lock().forget(observer);
        self.replace(observer, []).await.map(drop)
    }

    /// A request that has no references yet.
    fn request(&self, observer: &Observer, mode: pb::Mode) -> pb::TrackRequest {
        references::request(observer, mode, self.lease)
    }

    async fn replace_with(
        &self,
        observer: &Observer,
        mut request: pb::TrackRequest,
        references: Vec<Query>,
    ) -> Result<Vec<(Query, Error)>, Error> {
        // A replace cannot be split: its first request would remove the other references, which
        // would then fire as new. So remove the unlisted ones, and add the rest.
        if !references::fit_one_request(references.iter().map(|reference| &reference.wire)) {
            let unlisted = self.stream.handler().all_except(observer, &references);
            self.change(self.request(observer, pb::Mode::Remove), unlisted).await?;
            request.set_mode(pb::Mode::Add);
        }
        self.change(request, references).await
    }

    async fn change(
        &self,
        request: pb::TrackRequest,
        references: Vec<Query>,
    ) -> Result<Vec<(Query, Error)>, Error> {
        let wire = references.iter().map(|reference| reference.wire.clone()).collect();
        let (mut rejected, mut offset) = (Vec::new(), 0);
        for request in references::split(&request, wire) {
            let count = request.references.len();
            for (index, error) in self.stream.request(request, None).await? {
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
    /// The observers to reconcile. From now on the tracker
    /// [retries refusals](Client::retry_refusals): a refused reference stays, even if tracking it
    /// returned that error, and fires once it is accepted. An observer whose reference stopped
    /// working is also yielded ten seconds later, so that its reconcile learns of the error.
    pub fn observers(self) -> impl Stream<Item = Observer> + Send + Unpin {
        let Tracker { client, stream, .. } = &self.0;
        if !client.retries_refusals {
            stream.handler().retry_refusals();
            stream.count_in_health(client);
        }
        let (mut events, mut failed, mut due) = (self, HashSet::new(), Vec::new());
        let mut retry = Box::pin(sleep(FAILED_REFERENCE_DELAY));
        stream::poll_fn(move |cx| {
            loop {
                if !failed.is_empty() && retry.poll_unpin(cx).is_ready() {
                    due.extend(failed.drain());
                }
                if let Some(observer) = due.pop() {
                    return Poll::Ready(Some(observer));
                }
                let event = ready!(events.poll_next_unpin(cx));
                if let Some((observer, error)) = event.as_ref().and_then(failure) {
                    tracing::warn!(
                        error,
                        observer = observer.to_string(),
                        "a reference has failed"
                    );
                    if failed.is_empty() {
                        retry.set(sleep(FAILED_REFERENCE_DELAY));
                    }
                    failed.insert(observer.clone());
                }
                match event {
                    Some(TrackEvent::Trigger(trigger)) => {
                        return Poll::Ready(Some(trigger.observer));
                    }
                    Some(TrackEvent::Connection(condition)) if condition.state != State::Live => {
                        tracing::warn!(
                            error = condition.message,
                            "the tracker has lost the gateway"
                        );
                    }
                    Some(TrackEvent::Condition(observer, _, condition))
                        if condition.leaves_out_namespaces() =>
                    {
                        let (error, observer) = (condition.message, observer.to_string());
                        tracing::warn!(error, observer, "a reference leaves out namespaces");
                    }
                    Some(TrackEvent::Error(error)) => {
                        tracing::error!(%error, "the tracker has failed")
                    }
                    Some(_) => {}
                    None => return Poll::Ready(None),
                }
            }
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
        self.observers().filter(|o| future::ready(o.kind.is_empty() || o.kind == K::kind(&()))).map(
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

/// The observer and the cause, if a reference that had been accepted has failed or is refused.
fn failure(event: &TrackEvent) -> Option<(&Observer, String)> {
    match event {
        TrackEvent::Failed(observer, _, error) => Some((observer, error.to_string())),
        TrackEvent::Condition(observer, _, Condition { state: State::Stale, reason, message })
            if Error::named(reason, String::new()).retry_after().is_none() =>
        {
            Some((observer, message.clone()))
        }
        _ => None,
    }
}

impl Stream for Triggers {
    type Item = TrackEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<TrackEvent>> {
        self.0.stream.poll_event(cx)
    }
}

impl Drop for Triggers {
    fn drop(&mut self) {
        self.0.stream.discard_events();
    }
}
