//! Get and List: a watch that ends at its first `synced`.

use std::{sync::Arc, time::Duration};

use futures::{Stream, TryStreamExt};
use tokio::time::{Instant, timeout_at};

use super::{Call, ReadRequest, watcher::Watcher};
use crate::{
    cache::{Batch, Condition, Event, Start},
    error::{Error, Quoted, Reason},
    model::{Object, ResourceVersion},
};

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

struct Listing {
    watcher: Watcher,
    /// Until the snapshot starts: the version that it must reach, and the deadline for that.
    awaited: Option<(ResourceVersion, Instant)>,
    synced: bool,
}

pub(crate) fn list(
    call: Arc<Call>,
    request: &ReadRequest,
) -> Result<impl Stream<Item = Result<Batch, Error>> + Send + use<>, Error> {
    let subscription = request.check(&call)?;
    let awaited = match &subscription.client.start {
        Start::AtLeast(version) => Some((version.clone(), Instant::now() + CATCH_UP_TIMEOUT)),
        _ => None,
    };
    let listing =
        Listing { watcher: Watcher::new(call, subscription, None), awaited, synced: false };
    Ok(futures::stream::try_unfold(Box::new(listing), |mut listing| async move {
        Ok(if listing.synced { None } else { Some((listing.next().await?, listing)) })
    }))
}

impl Listing {
    async fn next(&mut self) -> Result<Batch, Error> {
        let next = self.watcher.next_or_heartbeat();
        let batch = match &self.awaited {
            None => next.await?,
            Some((version, deadline)) => timeout_at(*deadline, next).await.map_err(|_| {
                let version = Quoted(version.as_str());
                let message =
                    format!("the cache has not reached resourceVersion {version}; try again");
                Error::new(Reason::NotCaughtUp, message)
            })??,
        };
        for event in &batch.events {
            match event {
                Event::Snapshot(_) => self.awaited = None,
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
        Ok(batch)
    }
}

#[derive(Default)]
pub(crate) struct Found {
    pub object: Option<Arc<Object>>,
    pub stale: bool,
}

pub(crate) async fn get(call: Arc<Call>, request: &ReadRequest) -> Result<Found, Error> {
    let mut found = Found::default();
    let mut batches = std::pin::pin!(list(call, request)?);
    while let Some(batch) = batches.try_next().await? {
        for event in batch.events {
            match event {
                Event::Added(object) => found.object = Some(object),
                Event::Condition(condition) => {
                    found.stale = matches!(condition, Condition::Stale(_))
                }
                _ => {}
            }
        }
    }
    Ok(found)
}
