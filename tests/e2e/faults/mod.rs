//! One test per fault that the promises must survive.

mod clients;
mod credentials;
mod gentle;
mod old_etcd;
mod outages;
mod relists;
mod replicas;
mod restores;
mod shutdown;
mod silence;
mod slow_readers;
mod upstreams;

use crate::support::*;

/// A gateway whose link to the apiserver can be broken.
async fn relayed(cluster: &Cluster, flags: &[&str]) -> (Gateway, Relay) {
    let upstream = Relay::to(cluster.port).await;
    (Gateway::start_with(&cluster.kubeconfig_via(&upstream.https()), flags).await, upstream)
}

/// A gateway whose requests can be failed one by one, and whose link can be broken.
async fn proxied(cluster: &Cluster, flags: &[&str]) -> (Gateway, Proxy, Relay) {
    let proxy = Proxy::to(cluster).await;
    let upstream = Relay::to(proxy.port).await;
    let url = format!("http://{}", upstream.address());
    (
        Gateway::start_with(&cluster.kubeconfig_with(&url, json!({}), ""), flags).await,
        proxy,
        upstream,
    )
}

async fn create_all(kind: &Kind, names: impl IntoIterator<Item = impl AsRef<str>>) {
    use futures::StreamExt;
    let create = async |name: String| drop(kind.create(&name).await);
    let names = names.into_iter().map(|name| name.as_ref().to_owned());
    futures::stream::iter(names).for_each_concurrent(8, create).await;
}
