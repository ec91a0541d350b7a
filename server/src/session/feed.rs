//! One watch, from its query to its batches, across whatever informers it takes.

use std::{pin::Pin, sync::Arc, time::Duration};

use futures::{FutureExt, Stream};
use tokio::{
    sync::Notify,
    time::{Instant, Sleep, sleep, sleep_until, timeout_at},
};

use super::{
    Admission, Call, HEARTBEAT, informer_aborted,
    pace::Pace,
    status::{FeedActivity, Place},
};
use crate::{
    auth,
    cache::{
        Batch, Condition, Cursor, Detach, QueryHash, Reader, Selection, SnapshotReason, Start,
        Step, Subscriber, Wake,
    },
    error::{Error, Reason},
    kinds::Resource,
    query::Query,
    upstream::{Answer, Handle},
};

/// How long an informer gets to catch up by itself, before the apiserver is asked.
const CATCH_UP_GRACE: Duration = Duration::from_millis(250);
const ADMISSION_RETRY: Duration = Duration::from_secs(1);

/// A checked request for a feed.
pub(crate) struct Subscription {
    pub(super) query: Query,
    pub(super) reader: Reader,
    pub(super) wait_for_kind: bool,
}

impl Subscription {
    /// One that waits for its kind.
    pub(super) fn patient(query: Query, reader: Reader) -> Self {
        Self { query, reader, wait_for_kind: true }
    }
}

pub(crate) struct Feed {
    call: Arc<Call>,
    /// Its reader is out of date while there is an attachment.
    subscription: Subscription,
    attachment: Option<Attachment>,
    /// The answer from discovery that lacked the kind.
    lacking: Option<Box<Answer>>,
    /// The gateway may not watch the kind cluster-wide.
    refused: bool,
    /// When to ask again for a schema or a review that went unanswered.
    retry_at: Option<Instant>,
    heartbeat: Option<Pin<Box<Sleep>>>,
    wakes: Arc<Notify>,
    /// Its place in the call's activity.
    activity: usize,
}

struct Attachment {
    subscriber: Subscriber,
    informer: Handle,
    selection: Arc<Selection>,
    /// Nothing is sent past this time until the caller's right is confirmed.
    recheck_at: Option<Instant>,
    ask_upstream_at: Option<Instant>,
    /// It has taken a step since it last waited.
    is_busy: bool,
    pace: Pace,
}

impl Wake for Notify {
    fn wake(&self, _token: u32) {
        self.notify_one();
    }
}

impl Feed {
    pub fn new(call: Arc<Call>, subscription: Subscription) -> Self {
        let activity =
            FeedActivity { entry: None, kind: subscription.query.kind.clone(), place: None };
        let (activity, wakes) = (call.activity.lock().feeds.insert(activity), Arc::default());
        Self {
            call,
            subscription,
            attachment: None,
            lacking: None,
            refused: false,
            retry_at: None,
            heartbeat: None,
            wakes,
            activity,
        }
    }

    /// Makes it one entry of a registrar.
    pub(super) fn named(self, id: Arc<str>) -> Self {
        self.call.activity.lock().feeds[self.activity].entry = Some(id);
        self
    }

    fn show(&self, place: Option<Place>) {
        self.call.activity.lock().feeds[self.activity].place = place;
    }

    /// Batches and heartbeats, up to and including the first error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Batch, Error>> + Send {
        futures::stream::try_unfold(Box::new(self), |mut feed| async move {
            Ok(Some((feed.next_or_heartbeat().await?, feed)))
        })
    }

    pub(super) async fn next_or_heartbeat(&mut self) -> Result<Batch, Error> {
        // Moving a timer later is cheaper than making one for each batch.
        let mut heartbeat = self.heartbeat.take().unwrap_or_else(|| Box::pin(sleep(HEARTBEAT)));
        heartbeat.as_mut().reset(Instant::now() + HEARTBEAT);
        let next = tokio::select! {
            biased;
            next = self.next() => Some(next),
            () = &mut heartbeat => None,
        };
        self.heartbeat = Some(heartbeat);
        if let Some(next) = next {
            return next;
        }
        // One more look moves the cursor past the changes that did not match.
        self.attachment.iter_mut().for_each(|attachment| attachment.is_busy = false);
        self.next().now_or_never().unwrap_or_else(|| Ok(Batch::new(self.cursor().clone())))
    }

    /// The next batch that has events. Cancel-safe.
    pub(super) async fn next(&mut self) -> Result<Batch, Error> {
        loop {
            if let Some(at) = self.retry_at {
                sleep_until(at).await;
                self.retry_at = None;
            }
            let Some(attachment) = &mut self.attachment else {
                // Boxed, so that an idle stream does not carry this future's size.
                match Box::pin(self.attach()).await? {
                    Some(pending) => return Ok(pending),
                    None => continue,
                }
            };
            match attachment.selection.is_costly()
                && std::mem::replace(&mut attachment.is_busy, true)
            {
                true => tokio::task::yield_now().await,
                false => tokio::task::consume_budget().await,
            }
            if attachment.recheck_at.is_some_and(|at| at <= Instant::now()) {
                match Box::pin(self.recheck()).await? {
                    Some(stale) => return Ok(stale),
                    None => continue,
                }
            }
            match attachment.subscriber.step() {
                Step::Send(batch) if batch.events.is_empty() => {}
                Step::Send(batch) => {
                    attachment.pace.sent(batch.audience);
                    self.call.gateway.metrics.count_events(&batch.events);
                    return Ok(batch);
                }
                Step::Idle => {
                    (attachment.ask_upstream_at, attachment.is_busy) = (None, false);
                    match attachment.recheck_at {
                        Some(at) => drop(timeout_at(at, self.wakes.notified()).await),
                        None => self.wakes.notified().await,
                    }
                    attachment.pace.rest().await;
                }
                Step::Behind => {
                    let due =
                        attachment.ask_upstream_at.get_or_insert(Instant::now() + CATCH_UP_GRACE);
                    if timeout_at(*due, self.wakes.notified()).await.is_err() {
                        attachment.ask_upstream_at = None;
                        attachment.informer.request_check();
                    }
                }
                Step::Detach(why) => self.detach(why)?,
            }
        }
    }

    pub(super) fn cursor(&self) -> &Cursor {
        &self
            .attachment
            .as_ref()
            .map_or(&self.subscription.reader, |a| a.subscriber.reader())
            .cursor
    }

    /// Returns the condition to send if the apiserver does not answer.
    async fn recheck(&mut self) -> Result<Option<Batch>, Error> {
        let Some(attachment) = &mut self.attachment else { return Ok(None) };
        match self.call.authorize(attachment.informer.resource(), &attachment.selection).await {
            Ok(grant) => {
                attachment.recheck_at = grant.map(|grant| grant.renew_at);
                Ok(None)
            }
            Err(error) if error.is_worth_waiting_out() => {
                self.retry_at = Some(Instant::now() + auth::RETRY);
                let condition = if attachment.subscriber.has_started() {
                    Condition::Stale
                } else {
                    Condition::Pending
                };
                Ok(attachment.subscriber.reader_mut().announce(condition(error.into())))
            }
            Err(error) => Err(error),
        }
    }

    /// Makes one attempt to find an informer. Returns the condition to send if it has to wait.
    async fn attach(&mut self) -> Result<Option<Batch>, Error> {
        let (discovery, kind) = (&self.call.gateway.discovery, &self.subscription.query.kind);
        let mut answer = match &self.lacking {
            Some(known) => discovery.change_from(known).await,
            None => discovery.latest(),
        };
        if self.lacking.is_none() && answer.find(kind).is_none() {
            answer = discovery.fresh().await;
        }
        let error = match answer.resolve(kind) {
            Ok(resource) => {
                self.lacking = None;
                match self.subscribe(resource).await {
                    Err(error) if error.reason == Reason::UpstreamUnavailable => {
                        self.retry_at = Some(Instant::now() + ADMISSION_RETRY);
                        error
                    }
                    done => return done.map(|()| None),
                }
            }
            Err(error)
                if error.reason == Reason::UnknownKind && !self.subscription.wait_for_kind =>
            {
                return Err(error);
            }
            Err(error) => {
                self.lacking = Some(Box::new(answer));
                error
            }
        };
        let reader = &mut self.subscription.reader;
        // The client drops its objects on this reason, so it can no longer take a replay.
        reader.cursor.exact &= error.reason != Reason::UnknownKind;
        Ok(reader.announce(Condition::Pending(error.into())))
    }

    async fn subscribe(&mut self, resource: Arc<Resource>) -> Result<(), Error> {
        let Subscription { query, reader, .. } = &self.subscription;
        let Admission { resource, selection, grant } = self.call.admit(query, resource).await?;
        let informer =
            self.call.gateway.informers.acquire(&resource, &selection.namespace, self.refused)?;
        let (cache, hash) = (informer.cache().clone(), QueryHash::of(&resource, &selection));
        let subscriber = Subscriber::new(
            cache.clone(),
            selection.clone(),
            hash,
            reader.clone(),
            self.wakes.clone(),
        );
        self.show(Some(Place {
            resource,
            selection: selection.clone(),
            cache,
            slot: subscriber.slot(),
        }));
        let recheck_at = grant.map(|grant| grant.renew_at);
        self.attachment = Some(Attachment {
            subscriber,
            informer,
            selection,
            recheck_at,
            ask_upstream_at: None,
            is_busy: false,
            pace: Pace::default(),
        });
        Ok(())
    }

    /// Leaves the informer, and fails unless another may serve.
    fn detach(&mut self, why: Detach) -> Result<(), Error> {
        self.show(None);
        let Some(Attachment { subscriber, informer, selection, .. }) = self.attachment.take()
        else {
            return Ok(());
        };
        let Subscription { reader, wait_for_kind, .. } = &mut self.subscription;
        *reader = subscriber.reader().clone();
        match why {
            Detach::Unserved if subscriber.has_started() => {
                reader.start = Start::Cursor(SnapshotReason::KindReturned);
                (*wait_for_kind, self.refused) = (true, false);
            }
            Detach::Unserved => {}
            Detach::Refused(_) if !selection.namespace.is_empty() && informer.is_cluster_wide() => {
                self.refused = true
            }
            Detach::Refused(error) => return Err(Arc::unwrap_or_clone(error)),
            Detach::Expired => {
                let message = "the changes after that resource_version are not all known; \
                               list again, or resume by cursor";
                return Err(Error::new(Reason::Expired, message));
            }
            Detach::BadVersion => {
                let by_list = matches!(reader.start, Start::AtLeast(_));
                let field = if by_list { "min_resource_version" } else { "resource_version" };
                return Err(Error::invalid(field, "must be a decimal number for this kind"));
            }
            Detach::Aborted => return Err(informer_aborted()),
        }
        Ok(())
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.call.activity.lock().feeds.try_remove(self.activity);
    }
}
