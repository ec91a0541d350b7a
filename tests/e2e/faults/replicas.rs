//! Clients that move from one gateway to another.

use rustix::process::Signal;

use super::{clients::*, *};

const NAMED: [&str; 2] = ["edited", "gone"];

/// Leaves versions between the first state and the last, which only a replay has.
async fn change(kind: &Kind) -> [&'static str; 5] {
    kind.edit("edited").await;
    kind.create("brief").await;
    kind.delete("brief").await;
    kind.delete("gone").await;
    kind.edit("edited").await;
    ["modified edited", "added brief", "deleted brief", "deleted gone", "modified edited"]
}

/// The clients' first gateway ends, and the second is out of their reach.
async fn lose_the_first(signal: Signal) -> (Kind, Clients, Gateway, Relay, RawWatch) {
    let ((first, kind), second) = tokio::join!(setup(&[]), Gateway::start(&[]));
    Clients::prepare(&kind, &NAMED).await;
    let (keeps_it_warm, downstream) =
        (second.synced(kind.wire()).await, Relay::to(second.port()).await);
    downstream.set(Flow::Refuse);
    let mut clients = Clients::via(&[&first.address, &downstream.address()], &kind, &NAMED).await;
    clients.expect(&api(), &[]).await;

    first.signal(signal);
    let reason = if signal == Signal::TERM { "DRAINING" } else { "" };
    let has_reason = |event: &String| event.contains(reason) && !event.starts_with("failed");
    clients.until_all(|received| received.events.first().is_some_and(has_reason)).await;
    (kind, clients, second, downstream, keeps_it_warm)
}

#[tokio::test]
async fn a_warm_replica_takes_over_with_an_exact_replay() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (kind, mut clients, _second, downstream, mut observer) = lose_the_first(signal).await;
        let missed = change(&kind).await;
        observer.until("deleted gone").await;
        downstream.set(Flow::Pass);
        clients.expect(&api(), &missed).await;
    }
}

#[tokio::test]
async fn a_cold_replica_takes_over_with_a_snapshot() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (kind, mut clients, _second, downstream, _) = lose_the_first(signal).await;
        change(&kind).await;
        let cold = Gateway::start(&[]).await;
        downstream.retarget(cold.port());
        downstream.set(Flow::Pass);
        for received in clients.converge(&api(), &NAMED).await {
            match (received.tracked, received.client_type.sdk) {
                (Some(_), _) => assert!(received.has("catch-up"), "{received:?}"),
                (None, false) => {
                    assert!(received.has("snapshot") && received.has("kept fence"), "{received:?}");
                    assert_eq!(received.changes(), ["added edited"]);
                }
                (None, true) => {
                    assert_eq!(received.changes(), ["modified edited", "missing gone"]);
                    assert!(received.has("live RESYNCED"), "{received:?}");
                }
            }
        }
        clients.assert_all(robustness::checks::ordered);
    }
}

#[tokio::test]
async fn a_lagging_replica_never_takes_a_client_back_in_time() {
    for lag in [Flow::Pause, Flow::Refuse] {
        let (api, (mut first, kind)) = (api(), setup(&[]).await);
        let (lagging, upstream) = relayed(Cluster::shared(), &[]).await;
        Clients::prepare(&kind, &NAMED).await;
        let _keeps_it_warm = lagging.synced(kind.wire()).await;
        let mut clients = Clients::via(&[&first.address, &lagging.address], &kind, &NAMED).await;
        upstream.set(lag);
        let seen = change(&kind).await;
        clients.expect(&api, &seen).await;

        first.kill();
        clients.until_all(|received| received.client_type.sdk || received.has("connected")).await;
        // This takes the five seconds in which the replica could have sent what it has.
        let min_resource_version = version_of(&api.get(&kind.path("edited")).await);
        let query = pb::Query { namespace: "default".into(), name: "edited".into(), ..kind.wire() };
        let read = lagging
            .stub()
            .get(pb::GetRequest { query: Some(query), min_resource_version, ..Default::default() })
            .await;
        assert_eq!(reason(&read.unwrap_err()), "Unavailable NOT_CAUGHT_UP");
        let watchers: Vec<_> =
            clients.received().into_iter().filter(|h| h.tracked.is_none()).collect();
        assert_not_received(&watchers, &["snapshot", "added", "modified", "synced", "live"]);

        upstream.set(Flow::Pass);
        kind.edit("edited").await;
        clients.converge(&api, &["edited"]).await;
        clients.assert_all(robustness::checks::ordered);
    }
}

#[tokio::test]
async fn the_sdk_admits_a_snapshot_that_it_took_from_a_stale_replica() {
    let (api, (mut first, kind)) = (api(), setup(&[]).await);
    Clients::prepare(&kind, &NAMED).await;
    let downstream = Relay::to(first.port()).await;
    let mut watch = Client::new(&downstream.address()).unwrap().watch(kind.query());
    until(&mut watch, "synced").await;
    first.kill();
    change(&kind).await;

    let (healthy, (stale, upstream)) =
        (Gateway::start(&[]).await, relayed(Cluster::shared(), &[]).await);
    let _keeps_it_warm = healthy.synced(kind.wire()).await;
    let mut observer = stale.synced(kind.wire()).await;
    upstream.set(Flow::Refuse);
    observer.until("stale").await;
    downstream.retarget(stale.port());
    until(&mut watch, "missing gone").await;

    // The next replica has nothing to replay, and no relist of its own to report.
    downstream.retarget(healthy.port());
    downstream.disconnect();
    api.delete(&kind.path("edited")).await;
    let events = until(&mut watch, "deleted edited").await;
    kind.create("last").await;
    let events = [events, until(&mut watch, "added last").await].concat();
    assert!(events.contains(&"live RESYNCED".into()), "{events:?}");
}

#[tokio::test]
async fn max_stream_age_moves_clients_to_another_replica_without_a_gap() {
    let ((aging, kind), fresh) = tokio::join!(setup(&["--max-stream-age=2s"]), Gateway::start(&[]));
    Clients::prepare(&kind, &NAMED).await;
    let (_keeps_it_warm, downstream) =
        (fresh.synced(kind.wire()).await, Relay::to(fresh.port()).await);
    let mut clients = Clients::via(&[&aging.address, &downstream.address()], &kind, &NAMED).await;

    let mut edits = Vec::new();
    eventually(async || {
        kind.edit("edited").await;
        edits.push("modified edited");
        downstream.accepted() >= robustness::ClientType::all().count()
    })
    .await;
    clients.expect(&api(), &edits).await;

    let status = aging.synced(kind.wire()).await.error().await;
    assert_eq!(reason(&status), "Unavailable DRAINING");
    assert!(aging.is_ready().await);
}
