//! One watch, from its query to its batches, across however many informers that takes.

use std::{pin::Pin, sync::Arc};

use futures::{FutureExt, Stream, future::OptionFuture, stream};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, Sleep, sleep, timeout_at},
};

use super::{
    Call, HEARTBEAT, WatchRequest,
    attachment::{Attachment, Resolver, Retry},
    batching::Batching,
    jobs::Job,
    request::Subscription,
    status::{Position, WatcherStatus},
};
use crate::{
    auth::GrantStatus,
    cache::{
        Batch, ClientState, Cursor, Detach, Event, QueryHash, SnapshotReason, Stage, Start, Step,
        Subscriber,
    },
    error::{Error, Reason},
    query::{Evaluated, Query, Selection},
};

/// Batches and heartbeats, up to and including the first error.
pub(crate) async fn watch(
    call: Arc<Call>,
    request: WatchRequest,
) -> Result<impl Stream<Item = Result<Batch, Error>> + Send + use<>, Error> {
    let subscription = request.check(&call).await?;
    let watcher = Box::new(Watcher::new(call, subscription, None));
    Ok(stream::try_unfold(watcher, |mut watcher| async move {
        Ok(Some((watcher.next_or_heartbeat().await?, watcher)))
    }))
}

pub(super) struct Watcher {
    call: Arc<Call>,
    query: Query,
    wait_for_kind: bool,
    /// See [`InformerHandle::request_check`](crate::upstream::InformerHandle::request_check).
    pub wants_urgent_checks: bool,
    state: State,
    heartbeat: Option<Pin<Box<Sleep>>>,
    wakes: Arc<Notify>,
    /// Its key in the call's activity.
    activity: usize,
}

#[allow(clippy::large_enum_variant, reason = "a watcher spends its life in the large one")]
enum State {
    Detached(ClientState, Retry),
    Attached(Attached),
}

struct Attached {
    subscriber: Subscriber,
    attachment: Attachment,
    grant_changes: Option<watch::Receiver<()>>,
    /// While the informer is behind the client: when to have it checked against the apiserver.
    check_at: Option<Instant>,
    batching: Batching,
    evaluating: Option<Job<Evaluated>>,
}

impl Watcher {
    /// `entry` is its id in a registrar.
    pub fn new(call: Arc<Call>, subscription: Subscription, entry: Option<Arc<str>>) -> Self {
        let Subscription { query, client, wait_for_kind } = subscription;
        let status = WatcherStatus { entry, kind: query.kind.clone(), position: None };
        let activity = call.activity.lock().watchers.insert(status);
        let state = State::Detached(client, Retry::now());
        Self {
            call,
            query,
            wait_for_kind,
            wants_urgent_checks: false,
            state,
            heartbeat: None,
            wakes: Arc::default(),
            activity,
        }
    }

    /// For a query that has its informer already.
    pub fn attached(call: Arc<Call>, query: Query, attachment: Attachment, start: Start) -> Self {
        let client = ClientState::new(start);
        let subscription = Subscription { query, client: client.clone(), wait_for_kind: false };
        let mut watcher = Self::new(call, subscription, None);
        watcher.subscribe(attachment, client);
        watcher
    }

    pub fn subscriber(&mut self) -> Option<&mut Subscriber> {
        match &mut self.state {
            State::Detached(..) => None,
            State::Attached(attached) => Some(&mut attached.subscriber),
        }
    }

    pub fn cursor(&self) -> &Cursor {
        &self.client().cursor
    }

    pub fn attachment(&self) -> Option<&Attachment> {
        match &self.state {
            State::Detached(..) => None,
            State::Attached(attached) => Some(&attached.attachment),
        }
    }

    pub fn client(&self) -> &ClientState {
        match &self.state {
            State::Detached(client, _) => client,
            State::Attached(attached) => &attached.subscriber.client,
        }
    }

    pub async fn next_or_heartbeat(&mut self) -> Result<Batch, Error> {
        // Moving a timer later is cheaper than making one for each batch.
        let mut heartbeat = self.heartbeat.take().unwrap_or_else(|| Box::pin(sleep(HEARTBEAT)));
        heartbeat.as_mut().reset(Instant::now() + HEARTBEAT);
        let next = tokio::select! {
            biased;
            next = self.next() => Some(next),
            () = &mut heartbeat => None,
        };
        self.heartbeat = Some(heartbeat);
        // Polling once more moves the cursor past the changes that did not match.
        let next = next.or_else(|| self.next().now_or_never());
        next.unwrap_or_else(|| Ok(Batch::new(self.cursor().clone())))
    }

    /// The next batch that has events. Cancel-safe.
    pub async fn next(&mut self) -> Result<Batch, Error> {
        loop {
            let State::Attached(attached) = &mut self.state else {
                // Boxed, so that an idle stream does not carry this future's size.
                match Box::pin(self.attach()).await? {
                    Some(pending) => return Ok(pending),
                    None => continue,
                }
            };
            match attached.next(&self.call, &self.wakes, self.wants_urgent_checks).await {
                Ok(batch) => return Ok(self.counted(batch)),
                Err(why) => self.detach(why)?,
            }
        }
    }

    /// Makes one attempt to attach. If it has to wait, returns the condition that says so.
    async fn attach(&mut self) -> Result<Option<Batch>, Error> {
        let State::Detached(client, retry) = &mut self.state else { return Ok(None) };
        retry.due(&self.call.gateway.discovery).await;
        let mut resolver = Resolver::new(&self.call);
        let resolved = resolver.resolve(&self.query).await;
        match resolved.and_then(|query| query.continuing(&client.cursor).attach(&self.call)) {
            Ok(attachment) => {
                let client = client.clone();
                self.subscribe(attachment, client);
                Ok(None)
            }
            Err(error) if error.reason == Reason::UnknownKind && !self.wait_for_kind => Err(error),
            Err(error) if error.is_transient() => {
                *retry = resolver.retry(&self.query);
                // On this reason the client drops its objects, so it can no longer take a replay.
                client.cursor.exact &= error.reason != Reason::UnknownKind;
                Ok(client.interrupted(error.into()))
            }
            Err(error) => Err(error),
        }
    }

    fn subscribe(&mut self, attachment: Attachment, client: ClientState) {
        let (cache, resource) = (attachment.informer.cache(), attachment.informer.resource());
        let mut selection = attachment.selection.clone();
        if attachment.lacks_body() {
            // The rest of the query applies to the body, once that has been fetched.
            let (fields, extensions) = Default::default();
            selection = Arc::new(Selection { fields, extensions, ..Selection::clone(&selection) });
        }
        let query = QueryHash::of(resource, &selection);
        let owner = self.call.owner(self.wakes.clone(), 0);
        let subscriber = Subscriber::new(cache.clone(), selection.clone(), query, client, owner);
        let (resource, cache, slot) = (resource.clone(), cache.clone(), subscriber.slot());
        self.publish(Some(Position { resource, selection, cache, slot }));
        let (grant_changes, batching) = (self.call.grant_changes(), Batching::default());
        let attached = Attached {
            subscriber,
            attachment,
            grant_changes,
            check_at: None,
            batching,
            evaluating: None,
        };
        self.state = State::Attached(attached);
    }

    /// Leaves the informer, for that reason or with `None` because the grant was revoked.
    fn detach(&mut self, why: Option<Detach>) -> Result<(), Error> {
        let State::Attached(Attached { attachment, .. }) = &self.state else { return Ok(()) };
        let mut client = self.client().clone();
        if why == Some(Detach::Unserved) && client.stage != Stage::Waiting {
            (client.start, client.stage) =
                (Start::Cursor(SnapshotReason::KindReturned), Stage::Waiting);
            self.wait_for_kind = true;
        }
        match why.map(|why| attachment.reattach(why, &self.call)).transpose()?.flatten() {
            Some(attachment) => self.subscribe(attachment, client),
            None => {
                self.publish(None);
                self.state = State::Detached(client, Retry::now());
            }
        }
        Ok(())
    }

    fn publish(&self, position: Option<Position>) {
        self.call.activity.lock().watchers[self.activity].position = position;
    }

    fn counted(&self, batch: Batch) -> Batch {
        let metrics = &self.call.gateway.metrics;
        metrics.events.inc_by(batch.events.len() as u64);
        if let Some(Event::Snapshot(reason)) = batch.events.first() {
            metrics.snapshots(reason.into()).inc();
        }
        for event in &batch.events {
            if let Event::Kept(fingerprints) = event {
                metrics.kept.inc_by(fingerprints.len() as u64);
            }
        }
        batch
    }
}

impl Attached {
    /// The next batch that has events, or the argument for [`Watcher::detach`]. Cancel-safe.
    async fn next(
        &mut self,
        call: &Call,
        wakes: &Notify,
        is_urgent: bool,
    ) -> Result<Batch, Option<Detach>> {
        loop {
            tokio::task::consume_budget().await;
            let mut evaluated = Evaluated::default();
            if let Some(job) = &mut self.evaluating {
                // A long queue of jobs must not put off a revocation.
                let changed = OptionFuture::from(self.grant_changes.as_mut().map(|c| c.changed()));
                tokio::select! {
                    biased;
                    result = job.finished() => {
                        evaluated = result.map_err(|_| Some(Detach::Aborted))?;
                    }
                    Some(Ok(())) = changed => {}
                }
                self.evaluating = None;
            }
            match self.attachment.grant_status() {
                GrantStatus::Allowed => {}
                GrantStatus::Revoked(_) => return Err(None),
                GrantStatus::Suspended(error) => {
                    match error.and_then(|error| self.subscriber.client.interrupted(error)) {
                        Some(stale) => return Ok(stale),
                        None => self.woken(wakes).await,
                    }
                    continue;
                }
            }
            match self.subscriber.step(&evaluated) {
                Step::Send(batch) if !batch.events.is_empty() => {
                    self.batching.sent(batch.fan_out);
                    return Ok(batch);
                }
                // A step that matched nothing may still have gone through many objects.
                Step::Send(_) => tokio::task::yield_now().await,
                Step::Evaluate(evaluation) => self.evaluating = Some(call.evaluate(evaluation)),
                Step::Idle => {
                    self.check_at = None;
                    self.woken(wakes).await;
                    self.batching.delay().await;
                }
                Step::Behind => {
                    let grace = self.attachment.informer.catch_up_grace(is_urgent);
                    let check_at = *self.check_at.get_or_insert(Instant::now() + grace);
                    if timeout_at(check_at, wakes.notified()).await.is_err() {
                        self.check_at = None;
                        self.attachment.informer.request_check(is_urgent);
                    }
                }
                Step::Detach(why) => return Err(Some(why)),
            }
        }
    }

    /// Completes when the cache or one of the caller's grants has changed.
    async fn woken(&mut self, wakes: &Notify) {
        let Some(grant_changes) = &mut self.grant_changes else { return wakes.notified().await };
        tokio::select! {
            biased;
            () = wakes.notified() => {}
            Ok(()) = grant_changes.changed() => {}
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.call.activity.lock().watchers.try_remove(self.activity);
    }
}
