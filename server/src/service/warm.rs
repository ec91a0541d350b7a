//! Loads kinds before the gateway reports ready, and keeps them loaded.

use std::{sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{Call, Gateway, request::Subscription, watcher::Watcher};
use crate::{
    cache::{ClientState, Condition, Event},
    model::ResourceRef,
    query::Query,
};

const RETRY: Duration = Duration::from_secs(5);

/// Runs `ready` once the apiserver has answered and every kind is loaded. Never returns.
pub(crate) async fn keep_warm(
    gateway: Arc<Gateway>,
    kinds: &[String],
    ready: impl Future<Output = ()>,
) {
    let (mut keepers, mut loads) = (JoinSet::new(), Vec::new());
    for kind in kinds {
        let loaded = CancellationToken::new();
        keepers.spawn(keep(gateway.clone(), ResourceRef::Kubectl(kind.into()), loaded.clone()));
        loads.push(loaded.cancelled_owned());
    }
    let mut answer = gateway.discovery.fresh().await;
    while answer.mapper().is_none() {
        answer = gateway.discovery.change_from(&answer).await;
    }
    futures::future::join_all(loads).await;
    ready.await;
    std::future::pending().await
}

async fn keep(gateway: Arc<Gateway>, kind: ResourceRef, loaded: CancellationToken) {
    loop {
        let (query, client) = (Query::nothing(kind.clone()), ClientState::resuming(""));
        let subscription = Subscription { query, client, wait_for_kind: true };
        let mut watcher = Watcher::new(Call::internal(&gateway), subscription, None);
        let cannot_warm = |error: &_| tracing::warn!(%error, "cannot warm {kind}");
        while let Ok(batch) = watcher.next().await.inspect_err(cannot_warm) {
            match batch.events.last() {
                Some(Event::Synced(_)) => loaded.cancel(),
                Some(Event::Condition(Condition::Pending(error))) => {
                    tracing::warn!(%error, "waiting to warm {kind}");
                }
                _ => {}
            }
        }
        sleep(RETRY).await;
    }
}
