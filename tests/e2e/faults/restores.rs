//! etcd is restored from a backup, which takes objects back in time and reuses their versions.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::Signal;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{clients::*, *};

const FLAGS: [&str; 1] = ["--watch-timeout=2s"];
const NAMED: [&str; 3] = ["edited", "gone", "newborn"];
/// The watch timeout, the five seconds that a watch may be late, and some more.
const LONG_PAUSE: Duration = Duration::from_secs(9);

#[tokio::test]
async fn clients_converge_while_versions_are_behind_the_old_ones() {
    restore_and_converge(false).await;
}

#[tokio::test]
async fn clients_converge_once_new_writes_have_passed_the_old_versions() {
    restore_and_converge(true).await;
}

async fn restore_and_converge(passes: bool) {
    let mut cluster = Cluster::start().await;
    let api = cluster.api();
    // The restore undoes changes to the first two, and only the first is written to afterwards.
    let kinds = join_all([(); 3].map(|()| Kind::installed(&api))).await;
    let [busy, quiet, _untouched] = &kinds[..] else { unreachable!() };
    join_all(kinds.iter().map(|kind| Clients::prepare(kind, &NAMED[..2]))).await;
    let backup = cluster.back_up();
    for kind in [busy, quiet] {
        kind.edit("edited").await;
        kind.delete("gone").await;
        kind.create("newborn").await;
    }
    let mut old_version = 0;
    for _ in 0..100 {
        old_version = edit(busy).await;
    }

    // Each gateway's old connection ends in another way.
    let (reset, reset_link) = relayed(&cluster, &FLAGS).await;
    let (silent, silent_link) = relayed(&cluster, &FLAGS).await;
    let (paused, _paused_link) = relayed(&cluster, &FLAGS).await;
    let (balanced, balancer, _balanced_link) = proxied(&cluster, &FLAGS).await;
    let to_warm = Relay::to(reset.port()).await;
    let to_cold = Relay::to(reset.port()).await;
    let connected = [&reset, &silent, &paused, &balanced].map(|gateway| gateway.address.clone());
    let addresses = [&connected[..], &[to_warm.address(), to_cold.address()]].concat();
    let mut audiences = Vec::new();
    for address in &addresses {
        let address = [address.as_str()];
        audiences.push(join_all(kinds.iter().map(|k| Clients::via(&address, k, &NAMED))).await);
    }

    // This one's watches end cleanly, and a load balancer holds the next until the cluster is back.
    let gate = hold_watches(&balancer, kinds.len()).await;
    // This one's watches end cleanly too, but it learns that only after the restore.
    paused.signal(Signal::STOP);
    let paused_at = Instant::now();
    silent_link.set(Flow::Blackhole);
    [&reset_link, &to_warm, &to_cold].iter().for_each(|relay| relay.set(Flow::Refuse));
    for kind in &kinds {
        eventually(async || kind.upstream_watches().await == 0).await;
    }

    cluster.restore(&backup).await;
    join_all(kinds.iter().map(|kind| until_served(&api, kind))).await;
    let mut version = edit(busy).await;
    assert!(version < old_version);
    while passes && version <= old_version + 10 {
        version = edit(busy).await;
    }

    sleep_until(paused_at + LONG_PAUSE).await;
    paused.signal(Signal::CONT);
    gate.cancel();
    let cold = Gateway::start_with(&cluster.kubeconfig(), &FLAGS).await;
    to_cold.retarget(cold.port());
    [&reset_link, &silent_link, &to_warm, &to_cold].iter().for_each(|relay| relay.set(Flow::Pass));

    for clients in audiences.iter_mut().flat_map(|by_kind| &mut by_kind[..2]) {
        clients.converge(&api, &NAMED).await;
    }
    // Unless they have passed, these writes have versions that the clients have seen before.
    join_all(kinds.iter().map(|kind| kind.edit("edited"))).await;
    for clients in audiences.iter_mut().flatten() {
        clients.converge(&api, &["edited"]).await;
    }
}

#[tokio::test]
async fn a_restore_between_a_list_and_its_first_watch_is_noticed() {
    let mut cluster = Cluster::start().await;
    let (api, (gateway, balancer, _upstream)) = (cluster.api(), proxied(&cluster, &[]).await);
    let kind = Kind::installed(&api).await;
    Clients::prepare(&kind, &["edited"]).await;
    let backup = cluster.back_up();
    kind.create("newborn").await;

    let restoring = async {
        let gate = hold_watches(&balancer, 1).await;
        cluster.restore(&backup).await;
        until_served(&api, &kind).await;
        gate.cancel();
    };
    let ((), mut clients) = tokio::join!(biased; restoring, Clients::of(&gateway, &kind, &[]));
    clients.converge(&api, &[]).await;
}

async fn edit(kind: &Kind) -> u64 {
    version_of(&kind.edit("edited").await).parse().unwrap()
}

/// Returns once this many requests for a watch are waiting for the gate.
async fn hold_watches(balancer: &Proxy, count: usize) -> CancellationToken {
    let (gate, before) = (CancellationToken::new(), balancer.requests("watch=true").len());
    let held = gate.clone();
    balancer.set(move |uri| match uri.contains("watch=true") {
        true => Action::ForwardAfter(held.clone()),
        false => Action::Forward,
    });
    eventually(async || balancer.requests("watch=true").len() >= before + count).await;
    gate
}

/// Until then the apiserver refuses watches, which would give the restore away.
async fn until_served(api: &Api, kind: &Kind) {
    let path = format!("{}?resourceVersion=0", kind.all());
    eventually(async || api.request("GET", &path, None).await.0 == 200).await;
}
