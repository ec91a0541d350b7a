//! The Gentle promise: what the gateway asks of an apiserver that is idle, slow or hard to reach.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::*;

/// Built-in kinds cost the test no CRDs.
const KINDS: &str = "pods services endpoints limitranges namespaces nodes persistentvolumes \
    persistentvolumeclaims podtemplates replicationcontrollers resourcequotas daemonsets deployments \
    replicasets statefulsets controllerrevisions cronjobs jobs ingresses ingressclasses \
    networkpolicies runtimeclasses poddisruptionbudgets priorityclasses csidrivers csinodes \
    storageclasses volumeattachments endpointslices horizontalpodautoscalers";

async fn watch_30_kinds(gateway: &Gateway) -> Vec<RawWatch> {
    join_all(KINDS.split(' ').map(|kind| gateway.synced(resource(kind)))).await
}

#[tokio::test]
async fn broken_connections_are_resumed_and_no_body_is_listed_again() {
    let (api, proxy) = (api(), Proxy::http2_to(Cluster::shared()).await);
    let link = Relay::to(proxy.port).await;
    let gateway = Gateway::start_with(&Cluster::shared().kubeconfig_via(&link.https()), &[]).await;
    let (busy, quiet) = tokio::join!(Kind::installed(&api), Kind::installed(&api));
    let bulk = json!({ "text": "x".repeat(500_000) });
    for kind in [&busy, &quiet] {
        kind.create_with("bulk", json!({}), bulk.clone()).await;
    }
    busy.create("a").await;
    let mut watches = join_all([&busy, &quiet].map(|kind| gateway.synced(kind.wire()))).await;
    busy.edit("a").await;
    watches[0].expect(&["modified a"]).await;
    let lists = |kind: &Kind| proxy.requests(&format!("{}?limit", kind.all())).len();
    let first_lists = [&busy, &quiet].map(lists);

    for _ in 0..5 {
        link.set(Flow::Refuse);
        busy.edit("a").await;
        join_all(watches.iter_mut().map(|watch| watch.expect(&["stale UPSTREAM_UNAVAILABLE"])))
            .await;
        link.set(Flow::Pass);
        watches[0].expect(&["modified a", "live LOADED"]).await;
        watches[1].expect(&["live LOADED"]).await;
    }
    // The busy kind's watch repeats its last event, which spares it even a list of metadata.
    eventually(async || lists(&quiet) > first_lists[1]).await;
    assert_eq!(lists(&busy), first_lists[0]);
    assert!(proxy.bytes("mice") < 1_100_000, "{} bytes", proxy.bytes("mice"));
    assert_eq!(gateway.metric("watchgate_relists_total", &[]).await, 0.0);
}

#[tokio::test]
async fn lists_take_turns_and_a_throttled_or_slow_reopening_causes_none() {
    const LIST_TIME: Duration = Duration::from_millis(50);
    let proxy = Proxy::http2_to(Cluster::shared()).await;
    proxy
        .set(|uri| if uri.contains("?limit") { Action::Delay(LIST_TIME) } else { Action::Forward });
    let flags = ["--watch-timeout=1s", "--max-concurrent-lists=2"];
    let gateway = Gateway::start_with(&proxy.kubeconfig, &flags).await;
    let _watches = watch_30_kinds(&gateway).await;
    let lists = proxy.requests("?limit");
    assert!(lists.windows(3).all(|three| three[2] - three[0] >= LIST_TIME));

    // Each kind is throttled once, and from then on every reopening is slow.
    let mut throttled = HashSet::new();
    proxy.set(move |uri| match uri.split_once("?watch=true") {
        Some((path, _)) if throttled.insert(path.to_owned()) => Action::Throttle(1),
        Some(_) => Action::Delay(Duration::from_millis(2500)),
        None => Action::Delay(LIST_TIME),
    });
    let (watches, began) = (proxy.requests("?watch").len(), Instant::now());
    eventually(async || proxy.requests("?watch").len() >= watches + 30 * 5).await;
    assert_eq!(gateway.logged("listed").len(), 30);
    // What remains are checks of metadata, one at a time and each followed by a pause as long.
    let checks = Vec::from_iter(proxy.requests("?limit").into_iter().filter(|at| *at > began));
    assert!(checks.len() > 1 && checks.windows(2).all(|two| two[1] - two[0] >= 2 * LIST_TIME));
    assert_eq!(gateway.metric("watchgate_informers", &[r#"state="live""#]).await, 30.0);
}

#[tokio::test]
async fn a_kind_of_many_pages_starves_no_other_and_a_429_drops_no_page() {
    let (proxy, huge) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    create_all(&huge, ["a", "b", "c"]).await;
    let (first_page, second_page) = (CancellationToken::new(), CancellationToken::new());
    let mut pages = [
        Action::ForwardAfter(first_page.clone()),
        Action::ForwardAfter(second_page.clone()),
        Action::Throttle(1),
    ]
    .into_iter();
    proxy.rewrite(|uri| uri.replace("mice?limit=500", "mice?limit=1"));
    proxy.set(move |uri| {
        uri.contains("mice?limit").then(|| pages.next()).flatten().unwrap_or(Action::Forward)
    });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &["--max-concurrent-lists=1"]).await;
    let mut slow = gateway.watch(huge.wire()).await;
    eventually(async || proxy.requests("mice?limit").len() == 1).await;
    let mut small = gateway.watch(resource("nodes")).await;
    eventually(async || gateway.logged("starting").len() == 2).await;
    assert!(proxy.requests("nodes").is_empty());

    first_page.cancel();
    small.until("synced").await;
    second_page.cancel();
    assert_eq!(changes(slow.until("synced").await), ["snapshot", "added a", "added b", "added c"]);
    assert_eq!(proxy.requests("mice?limit").len(), 4);
}

#[tokio::test]
async fn over_http2_a_kind_costs_one_request_for_5_to_10_minutes() {
    let (proxy, seen) =
        (Proxy::http2_to(Cluster::shared()).await, Arc::new(Mutex::new(Vec::new())));
    let timeouts = seen.clone();
    proxy.set(move |uri| {
        let seconds = uri.split(['&', '?']).find_map(|it| it.strip_prefix("timeoutSeconds="));
        timeouts.lock().extend(seconds.map(|seconds| seconds.parse::<u64>().unwrap()));
        Action::Forward
    });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    for kind in KINDS.split(' ') {
        gateway.synced(resource(kind)).await;
    }
    assert_eq!([proxy.requests("?").len(), proxy.requests("sendInitialEvents").len()], [30, 30]);
    assert!(seen.lock().iter().all(|seconds| (300..=600).contains(seconds)), "{seen:?}");
}

#[tokio::test]
async fn a_version_that_the_cluster_never_had_costs_a_probe_and_no_list() {
    let (api, cluster) = (api(), Cluster::shared());
    let (proxy, kind) = (Proxy::to(cluster).await, Kind::installed(&api).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let query = pb::Query { namespace: "default".into(), name: "a".into(), ..kind.wire() };
    let _watch = gateway.synced(kind.wire()).await;

    let request = pb::GetRequest {
        query: Some(query),
        min_resource_version: "9".repeat(15),
        ..Default::default()
    };
    for _ in 0..4 {
        let refusal = soon(gateway.stub().get(request.clone())).await.unwrap_err();
        assert_eq!(reason(&refusal), "Unavailable NOT_CAUGHT_UP");
    }
    assert_eq!(proxy.requests("mice?limit").len(), 1);
    assert!((4..=8).contains(&proxy.requests("namespaces/default/mice?fieldSelector").len()));
}

#[tokio::test]
async fn a_caller_cannot_turn_a_lagging_watch_into_a_relist() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    // The watch opens, and then delivers nothing.
    proxy.rewrite(|uri| uri.replace("mice?watch", "mice?labelSelector=none&watch"));
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let _watch = gateway.synced(kind.wire()).await;
    let query = pb::Query { namespace: "default".into(), name: "a".into(), ..kind.wire() };
    let min_resource_version = version_of(&kind.create("a").await);

    let read = gateway
        .stub()
        .get(pb::GetRequest { query: Some(query), min_resource_version, ..Default::default() })
        .await;
    assert_eq!(reason(&read.unwrap_err()), "Unavailable NOT_CAUGHT_UP");
    eventually(async || !gateway.logged("cannot check").is_empty()).await;
    assert_eq!(gateway.logged("listed").len(), 1);
}

/// These need a cluster in which no other test installs CRDs or lists ConfigMaps.
#[tokio::test]
async fn an_awaited_kind_is_polled_ever_more_rarely_and_a_large_page_is_fetched_once() {
    let cluster = Cluster::start().await;
    let (api, proxy) = (cluster.api(), Proxy::to(&cluster).await);
    let (gateway, kind) = (Gateway::start_with(&proxy.kubeconfig, &[]).await, Kind::new(&api));
    let request = pb::WatchRequest { wait_for_kind: true, ..watching(kind.wire()) };
    let mut waiting = gateway.try_watch(request).await.unwrap();
    waiting.expect(&["pending UNKNOWN_KIND"]).await;

    // Each is 6 MB of JSON.
    join_all((0..12).map(|_| huge_config_map(&api))).await;
    gateway.synced(pb::Query { label_selector: "none".into(), ..resource("cm") }).await;
    assert_eq!(proxy.requests("configmaps?limit").len(), 1);
    assert!(proxy.bytes("configmaps?limit") > 64 << 20);

    // The intervals only grow, so only the watch of CRDs can bring a poll sooner than the last.
    let polls = || proxy.requests("/readyz");
    let interval_before = |n: usize| polls()[n] - polls()[n - 1];
    let mut last = polls().len();
    loop {
        eventually(async || polls().len() > last).await;
        if interval_before(last) > Duration::from_secs(5) {
            break;
        }
        last += 1;
    }
    kind.install().await;
    waiting.until("synced").await;
    assert!(interval_before(last + 1) < interval_before(last));
}
