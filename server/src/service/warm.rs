//! Loads kinds before the gateway reports ready, and keeps them loaded.

use std::{convert::Infallible, str::FromStr, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{Call, Gateway, request::Subscription, watcher::Watcher};
use crate::{
    cache::{ClientState, Condition, Event},
    error::{Error, Quoted, Violations},
    model::names,
    query::RawQuery,
};

const RETRY: Duration = Duration::from_secs(5);

/// One item of `--warm`: `[NAMESPACE/]KIND[:metadata|:protobuf]`.
pub(crate) struct Warm {
    text: String,
    query: RawQuery,
}

impl FromStr for Warm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (rest, view, encoding) = match text.rsplit_once(':') {
            Some((rest, "metadata")) => (rest, RawQuery::VIEW_METADATA, 0),
            Some((rest, "protobuf")) => (rest, 0, RawQuery::ENCODING_PROTOBUF),
            _ => (text, 0, 0),
        };
        let (namespace, kind) = rest.split_once('/').map_or((None, rest), |(a, b)| (Some(a), b));
        if kind.is_empty()
            || kind.contains(['/', ':'])
            || !namespace.is_none_or(names::is_dns_label)
        {
            return Err(format!(
                "cannot warm {}: write [NAMESPACE/]KIND[:metadata|:protobuf], as in pods, \
                 shop/pods or secrets:metadata",
                Quoted(text)
            ));
        }
        let (resource, namespace) = (kind.into(), namespace.unwrap_or_default().into());
        let query = RawQuery { resource, namespace, view, encoding, ..RawQuery::default() };
        Ok(Self { text: text.into(), query })
    }
}

/// Runs `ready` once the apiserver has answered and every kind is loaded. Never returns.
pub(crate) async fn keep_warm(
    gateway: Arc<Gateway>,
    items: Vec<Warm>,
    ready: impl Future<Output = ()>,
) {
    let (mut keepers, mut loads) = (JoinSet::new(), Vec::new());
    for item in items {
        let loaded = CancellationToken::new();
        keepers.spawn(keep(gateway.clone(), item, loaded.clone()));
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

async fn keep(gateway: Arc<Gateway>, item: Warm, loaded: CancellationToken) {
    loop {
        let Err(error) = follow(Call::internal(&gateway), &item, &loaded).await;
        tracing::warn!(%error, "cannot warm {}", item.text);
        sleep(RETRY).await;
    }
}

async fn follow(
    call: Arc<Call>,
    item: &Warm,
    loaded: &CancellationToken,
) -> Result<Infallible, Error> {
    let mut violations = Violations::default();
    let mut query = call.parse(Some(&item.query), &mut violations);
    query.match_nothing();
    let subscription =
        Subscription { query, client: ClientState::resuming(""), wait_for_kind: true };
    let mut watcher = Watcher::new(call, violations.finish(subscription)?, None);
    loop {
        match watcher.next().await?.events.last() {
            Some(Event::Synced(_)) => loaded.cancel(),
            Some(Event::Condition(Condition::Pending(error))) => {
                tracing::warn!(%error, "waiting to warm {}", item.text);
            }
            _ => {}
        }
    }
}
