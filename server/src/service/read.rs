//! Get and List: a watch that ends at its first `synced`.

use std::{sync::Arc, time::Duration};

use futures::Stream;
use tokio::time::{Instant, timeout_at};

use super::{
    Call, ReadRequest,
    attachment::{ResolvedQuery, Resolver},
    watcher::Watcher,
};
use crate::{
    cache::{Batch, Condition, Event, Start},
    error::{Error, Quoted, Reason},
    model::{Object, ResourceVersion},
    query::{Etag, Selection},
};

pub(super) const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

struct Reading {
    watcher: Watcher,
    /// Until the snapshot starts: the version that it must reach, and the deadline for that.
    awaited: Option<(ResourceVersion, Instant)>,
    /// Of the objects so far.
    etag: Etag,
    synced: bool,
}

pub(crate) async fn list(
    call: Arc<Call>,
    request: &ReadRequest,
) -> Result<impl Stream<Item = Result<Batch, Error>> + Send + use<>, Error> {
    let reading = Reading::new(call, request).await?;
    Ok(futures::stream::try_unfold(Box::new(reading), |mut reading| async move {
        Ok(if reading.synced { None } else { Some((reading.next().await?, reading)) })
    }))
}

impl Reading {
    async fn new(call: Arc<Call>, request: &ReadRequest) -> Result<Self, Error> {
        let subscription = request.check(&call).await?;
        let awaited = match &subscription.client.start {
            Start::AtLeast(version) => Some((version.clone(), Instant::now() + CATCH_UP_TIMEOUT)),
            _ => None,
        };
        let watcher = Watcher::new(call, subscription, None);
        Ok(Self { watcher, awaited, etag: Etag::default(), synced: false })
    }

    async fn next(&mut self) -> Result<Batch, Error> {
        let next = self.watcher.next_or_heartbeat();
        let mut batch = match &self.awaited {
            None => next.await?,
            Some((version, deadline)) => timeout_at(*deadline, next).await.map_err(|_| {
                let version = Quoted(version.as_str());
                let message =
                    format!("the cache has not reached resourceVersion {version}; try again");
                Error::new(Reason::NotCaughtUp, message)
            })??,
        };
        let selection = self.watcher.attachment().map(|attachment| &attachment.selection);
        for event in &batch.events {
            match event {
                Event::Snapshot(_) => (self.awaited, self.etag) = Default::default(),
                Event::Added(view) => selection.iter().for_each(|it| self.etag.add(it, view)),
                Event::Synced(_) => self.synced = true,
                Event::Condition(Condition::Pending(error))
                    if error.reason == Reason::UnknownKind =>
                {
                    return Err(Error::clone(error));
                }
                Event::Condition(Condition::Pending(error)) => {
                    return Err(Error::new(Reason::UpstreamUnavailable, &*error.message));
                }
                _ => {}
            }
        }
        // A read ends at its `synced`, so it cannot wait for what a stream is sent after that.
        if let Some(selection) = selection.filter(|_| self.synced) {
            let conditions = self.watcher.client().condition.filter_failure(selection);
            let synced = batch.events.pop();
            batch.events.extend(conditions.into_iter().map(Event::Condition).chain(synced));
        }
        batch.etag = self.synced.then_some(self.etag);
        Ok(batch)
    }
}

pub(crate) struct Found {
    pub object: Option<Arc<Object>>,
    pub stale: bool,
    pub etag: Etag,
    pub filter_failure: Option<Arc<String>>,
}

pub(crate) async fn get(call: Arc<Call>, request: &ReadRequest) -> Result<Found, Error> {
    match get_cached(&call, request).await {
        Err(refusal) if refusal.reason == Reason::GatewayForbidden => {
            Box::pin(get_uncached(&call, request, refusal)).await
        }
        found => found,
    }
}

/// A gateway that may not run an informer for an object may still have the verb `get` for it.
async fn get_uncached(call: &Call, request: &ReadRequest, refusal: Error) -> Result<Found, Error> {
    let query = request.check(call).await?.query;
    let ResolvedQuery { resource, selection, .. } = Resolver::new(call).resolve(&query).await?;
    if selection.namespaces.is_some() {
        return Err(refusal);
    }
    let body = call.gateway.getter.get(resource, &selection, call.user.clone(), refusal).await?;
    view(call, selection, body, false).await
}

async fn get_cached(call: &Arc<Call>, request: &ReadRequest) -> Result<Found, Error> {
    let mut reading = Box::new(Reading::new(call.clone(), request).await?);
    let (mut object, mut condition, mut filter_failure) = (None, None, None);
    while !reading.synced {
        for event in reading.next().await?.events {
            match event {
                Event::Snapshot(_) => object = None,
                Event::Added(_) if object.is_some() => {
                    let problem = "matches in several namespaces; use List, or name one";
                    return Err(Error::invalid("query.name", problem));
                }
                Event::Added(added) => object = Some(added),
                Event::Condition(Condition::FilterFailed(why)) => filter_failure = Some(why),
                Event::Condition(now) => condition = Some(now),
                _ => {}
            }
        }
    }
    let stale = matches!(condition, Some(Condition::Stale(_)));
    let (metadata, attachment) = match (object, reading.watcher.attachment(), condition) {
        // It may be in one of the namespaces that are left out.
        (None, _, Some(Condition::Partial(error))) => return Err(Arc::unwrap_or_clone(error)),
        (Some(metadata), Some(attachment), _) if attachment.lacks_body() => (metadata, attachment),
        (object, ..) => return Ok(Found { object, stale, etag: reading.etag, filter_failure }),
    };
    let (informer, selection) = (attachment.informer.clone(), attachment.selection.clone());
    drop(reading);
    let informers = &call.gateway.informers;
    let body = informers.body(informer, metadata, selection.encoding, call.user.clone()).await?;
    view(call, selection, body, stale).await
}

/// Applies the selection to a body that no informer has matched.
async fn view(
    call: &Call,
    selection: Arc<Selection>,
    body: Option<Arc<Object>>,
    stale: bool,
) -> Result<Found, Error> {
    let is_expensive = selection.is_expensive();
    let view = move || {
        let (object, mut etag) = (body.and_then(|it| selection.view(&it, &it)), Etag::default());
        object.iter().for_each(|view| etag.add(&selection, view));
        Found { object, stale, etag, filter_failure: selection.take_filter_failure() }
    };
    if is_expensive { call.spawn(view).finished().await } else { Ok(view()) }
}
