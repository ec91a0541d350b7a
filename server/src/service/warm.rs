//! Loads kinds before the gateway reports ready, and keeps them loaded.

use std::{sync::Arc, time::Duration};

use tokio::{sync::oneshot, task::JoinSet, time::sleep};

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
    let mut keepers = JoinSet::new();
    let mut loads = Vec::new();
    for kind in kinds {
        let (loaded, load) = oneshot::channel();
        keepers.spawn(keep(gateway.clone(), ResourceRef::Kubectl(kind.into()), loaded));
        loads.push(load);
    }
    let mut answer = gateway.discovery.fresh().await;
    while answer.mapper().is_none() {
        answer = gateway.discovery.change_from(&answer).await;
    }
    futures::future::join_all(loads).await;
    ready.await;
    std::future::pending().await
}

async fn keep(gateway: Arc<Gateway>, kind: ResourceRef, loaded: oneshot::Sender<()>) {
    let mut loaded = Some(loaded);
    loop {
        let (query, client) = (Query::nothing(kind.clone()), ClientState::resuming(""));
        let subscription = Subscription { query, client, wait_for_kind: true };
        let mut watcher = Watcher::new(Call::internal(&gateway), subscription, None);
        let error = loop {
            match watcher.next().await {
                Ok(batch) => batch.events.iter().for_each(|event| match event {
                    Event::Synced(_) => drop(loaded.take().map(|loaded| loaded.send(()))),
                    Event::Condition(Condition::Pending(error)) => {
                        tracing::warn!(%error, "waiting to warm {kind}");
                    }
                    _ => {}
                }),
                Err(error) => break error,
            }
        };
        tracing::warn!(%error, "cannot warm {kind}");
        sleep(RETRY).await;
    }
}
