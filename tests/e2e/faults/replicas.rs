//! Clients that move from one gateway to another.

use rustix::process::Signal;

use super::{audience::*, *};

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
async fn lose_the_first(signal: Signal) -> (Kind, Audience, Gateway, Relay, RawWatch) {
    let ((first, kind), second) = tokio::join!(setup(&[]), Gateway::start(&[]));
    Audience::prepare(&kind, &NAMED).await;
    let (keeps_it_warm, front) = (second.synced(kind.wire()).await, Relay::to(second.port()).await);
    front.set(Flow::Refuse);
    let mut audience = Audience::via(&[&first.address, &front.address()], &kind, &NAMED).await;
    audience.expect(&api(), &[]).await;

    first.signal(signal);
    let reason = if signal == Signal::TERM { "DRAINING" } else { "" };
    let is_told = |word: &String| word.contains(reason) && !word.starts_with("failed");
    audience.until_all(|heard| heard.words.first().is_some_and(is_told)).await;
    (kind, audience, second, front, keeps_it_warm)
}

#[tokio::test]
async fn a_warm_replica_takes_over_with_an_exact_replay() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (kind, mut audience, _second, front, mut witness) = lose_the_first(signal).await;
        let missed = change(&kind).await;
        witness.until("deleted gone").await;
        front.set(Flow::Pass);
        audience.expect(&api(), &missed).await;
    }
}

#[tokio::test]
async fn a_cold_replica_takes_over_with_a_snapshot() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (kind, mut audience, _second, front, _) = lose_the_first(signal).await;
        change(&kind).await;
        let cold = Gateway::start(&[]).await;
        front.retarget(cold.port());
        front.set(Flow::Pass);
        for heard in audience.converge(&api(), &NAMED).await {
            match (heard.tracked, heard.sort.sdk) {
                (Some(_), _) => assert!(heard.has("catch-up"), "{heard:?}"),
                (None, false) => assert!(heard.has("snapshot"), "{heard:?}"),
                (None, true) => {
                    assert_eq!(heard.changes(), ["modified edited", "missing gone"]);
                    assert!(heard.has("live RESYNCED"), "{heard:?}");
                }
            }
        }
        audience.assert_all(robustness::checks::ordered);
    }
}

#[tokio::test]
async fn a_lagging_replica_never_takes_a_client_back_in_time() {
    for lag in [Flow::Hold, Flow::Refuse] {
        let (api, (mut first, kind)) = (api(), setup(&[]).await);
        let (lagging, upstream) = relayed(Cluster::shared(), &[]).await;
        Audience::prepare(&kind, &NAMED).await;
        let _keeps_it_warm = lagging.synced(kind.wire()).await;
        let mut audience = Audience::via(&[&first.address, &lagging.address], &kind, &NAMED).await;
        upstream.set(lag);
        let seen = change(&kind).await;
        audience.expect(&api, &seen).await;

        first.kill();
        audience.until_all(|heard| heard.sort.sdk || heard.has("connected")).await;
        // This takes the five seconds in which the replica could have sent what it has.
        let min_resource_version = version_of(&api.get(&kind.path("edited")).await);
        let query = pb::Query { namespace: "default".into(), name: "edited".into(), ..kind.wire() };
        let read =
            lagging.stub().get(pb::GetRequest { query: Some(query), min_resource_version }).await;
        assert_eq!(reason(&read.unwrap_err()), "Unavailable NOT_CAUGHT_UP");
        let watchers: Vec<_> =
            audience.heard().into_iter().filter(|h| h.tracked.is_none()).collect();
        assert_unheard(&watchers, &["snapshot", "added", "modified", "synced", "live"]);

        upstream.set(Flow::Pass);
        kind.edit("edited").await;
        audience.converge(&api, &["edited"]).await;
        audience.assert_all(robustness::checks::ordered);
    }
}

#[tokio::test]
async fn the_sdk_admits_a_snapshot_that_it_took_from_a_stale_replica() {
    let (api, (mut first, kind)) = (api(), setup(&[]).await);
    Audience::prepare(&kind, &NAMED).await;
    let front = Relay::to(first.port()).await;
    let mut watch = Client::new(&front.address()).unwrap().watch(kind.query());
    until(&mut watch, "synced").await;
    first.kill();
    change(&kind).await;

    let (healthy, (stale, upstream)) =
        (Gateway::start(&[]).await, relayed(Cluster::shared(), &[]).await);
    let _keeps_it_warm = healthy.synced(kind.wire()).await;
    let mut witness = stale.synced(kind.wire()).await;
    upstream.set(Flow::Refuse);
    witness.until("stale").await;
    front.retarget(stale.port());
    until(&mut watch, "missing gone").await;

    // The next replica has nothing to replay, and no relist of its own to report.
    front.retarget(healthy.port());
    front.cut();
    api.delete(&kind.path("edited")).await;
    let words = until(&mut watch, "deleted edited").await;
    kind.create("last").await;
    let words = [words, until(&mut watch, "added last").await].concat();
    assert!(words.contains(&"live RESYNCED".into()), "{words:?}");
}

#[tokio::test]
async fn max_stream_age_moves_clients_to_another_replica_without_a_gap() {
    let ((aging, kind), fresh) = tokio::join!(setup(&["--max-stream-age=2s"]), Gateway::start(&[]));
    Audience::prepare(&kind, &NAMED).await;
    let (_keeps_it_warm, front) = (fresh.synced(kind.wire()).await, Relay::to(fresh.port()).await);
    let mut audience = Audience::via(&[&aging.address, &front.address()], &kind, &NAMED).await;

    let mut edits = Vec::new();
    eventually(async || {
        kind.edit("edited").await;
        edits.push("modified edited");
        front.accepted() >= robustness::Sort::all().count()
    })
    .await;
    audience.expect(&api(), &edits).await;

    let status = aging.synced(kind.wire()).await.error().await;
    assert_eq!(reason(&status), "Unavailable DRAINING");
    assert!(aging.is_ready().await);
}
