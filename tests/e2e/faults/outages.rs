//! The apiserver is down, or asks to be left alone.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::{clients::*, *};

const OUTAGE: Duration = Duration::from_secs(20);
/// The informer and discovery each back off from 50 ms at the least, which makes 11 in 20 s.
const MAX_ATTEMPTS: usize = 30;

#[tokio::test]
async fn an_outage_under_200_clients_is_met_with_backoff_and_stale_reads() {
    let mut cluster = Cluster::start().await;
    let (api, (gateway, upstream)) = (cluster.api(), relayed(&cluster, &[]).await);
    let kind = Kind::installed(&api).await;
    Clients::prepare(&kind, &["a"]).await;
    let mut clients = Clients::of(&gateway, &kind, &["a"]).await;
    let mut watches: Vec<_> = (0..200).map(|_| gateway.sdk().watch(kind.query())).collect();
    join_all(watches.iter_mut().map(|watch| until(watch, "synced"))).await;

    let (attempts, began) = (upstream.accepted(), Instant::now());
    cluster.kill_apiserver();
    clients.until("stale UPSTREAM_UNAVAILABLE").await;
    join_all(watches.iter_mut().map(|watch| until(watch, "stale UPSTREAM_UNAVAILABLE"))).await;
    let mut late = Gateway::start_with(&cluster.kubeconfig(), &[]).await;
    let mut waiting = late.watch(kind.wire()).await;
    waiting.expect(&["pending UPSTREAM_UNAVAILABLE"]).await;

    // Clients keep coming, also for what the gateway would have to ask the apiserver about.
    let (client, a) = (gateway.sdk(), kind.query().namespace("default").name("a"));
    while began.elapsed() < OUTAGE {
        let found = client.get::<RawObject>(a.clone()).await.unwrap();
        assert!(found.stale && found.object.is_some());
        let listed = client.list::<RawObject>(kind.query()).await.unwrap();
        assert!(listed.stale && listed.items.len() == 2);
        let before_synced = gateway.watch(kind.wire()).await.until("synced").await;
        assert_eq!(before_synced.last().unwrap(), "stale UPSTREAM_UNAVAILABLE");
        gateway
            .watch(resource(&unique("kind")))
            .await
            .expect(&["pending UPSTREAM_UNAVAILABLE"])
            .await;
        assert!(!late.is_ready().await);
        sleep(Duration::from_millis(100)).await;
    }
    let attempts = upstream.accepted() - attempts;
    assert!((3..=MAX_ATTEMPTS).contains(&attempts), "{attempts} attempts");
    late.assert_running();

    cluster.start_apiserver().await;
    let unchanged = join_all(watches.iter_mut().map(|watch| until(watch, "live"))).await;
    assert!(unchanged.into_iter().all(|events| changes(events).is_empty()));
    assert_not_received(&clients.expect(&api, &[]).await, &RECONNECT);
    assert_eq!(changes(waiting.until("synced").await), ["snapshot", "added a", "added fence"]);
    eventually(async || late.is_ready().await).await;
}

#[tokio::test]
async fn retry_after_is_honoured_however_many_clients_wait() {
    let (api, (gateway, proxy, upstream)) = (api(), proxied(Cluster::shared(), &[]).await);
    let kind = Kind::installed(&api).await;
    Clients::prepare(&kind, &[]).await;
    let mut clients = Clients::of(&gateway, &kind, &[]).await;

    let paths = ["mice?", "/readyz"];
    let before = paths.map(|path| proxy.requests(path).len());
    proxy.set(|_| Action::Throttle(2));
    upstream.disconnect();
    clients.until("stale").await;
    let client = gateway.sdk();
    let query = |n| if n % 2 == 0 { kind.query() } else { Query::resource(unique("kind")) };
    let _waiting: Vec<_> = (0..200).map(|n| client.watch::<RawObject>(query(n))).collect();
    for (path, before) in paths.into_iter().zip(before) {
        eventually(async || proxy.requests(path).len() >= before + 3).await;
        let times = &proxy.requests(path)[before..];
        let gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert!(gaps.iter().all(|gap| *gap >= Duration::from_secs(2)), "{path}: {gaps:?}");
    }

    proxy.set(|_| Action::Forward);
    clients.until("live LOADED").await;
    clients.expect(&api, &[]).await;
}
