//! Clients that stop reading.

use super::{clients::*, *};

const MIB: usize = 1 << 20;
const CHANGES: usize = 200;
const CHANGE_BYTES: usize = MIB / 2;
const HISTORY_BYTES: usize = 8 * MIB;
/// What a blocked stream holds: a message that is being written, and one that waits.
const STREAM_BYTES: usize = 2 * CHANGE_BYTES;
const STREAMS: usize = 16;
/// For reading the upstream, and for what the allocator keeps.
const SLACK_BYTES: usize = 16 * MIB;

#[tokio::test]
async fn a_stalled_client_costs_the_others_nothing_and_converges_when_it_reads_again() {
    let (api, (gateway, kind)) = (api(), setup(&["--history-bytes=8Mi"]).await);
    Clients::prepare(&kind, &["big", "gone", "small"]).await;
    let mut reading = Clients::of(&gateway, &kind, &["big", "gone"]).await;
    let mut stalled = Clients::of(&gateway, &kind, &["big", "gone"]).await;

    // On each of these two connections, one stream is read and one is not.
    let (client, mut stub) = (gateway.sdk(), gateway.stub());
    let small = pb::Query { name: "small".into(), ..kind.wire() };
    let mut sdk_pair = [small.clone(), kind.wire()].map(|query| client.watch(query.into()));
    let mut raw_pair = Vec::new();
    for (query, sdk_watch) in [small, kind.wire()].into_iter().zip(&mut sdk_pair) {
        let mut watch = RawWatch::from(stub.watch(watching(query)).await.unwrap().into_inner());
        tokio::join!(watch.until("synced"), until(sdk_watch, "synced"));
        raw_pair.push(watch);
    }

    stalled.stall();
    let (before, _) = (gateway.resident_bytes(), gateway.take_peak_bytes());
    for count in 1..=CHANGES {
        let spec = json!({ "count": count, "filler": "x".repeat(CHANGE_BYTES) });
        kind.patch("big", json!({ "spec": spec })).await;
        if count % 8 == 0 {
            // The test's own readers must not be the slow ones.
            reading
                .until_all(|received| received.tracked.is_some() || received.events.len() >= count)
                .await;
        }
    }
    kind.delete("gone").await;
    kind.edit("small").await;
    let all = [vec!["modified big"; CHANGES], vec!["deleted gone", "modified small"]].concat();
    assert_not_received(&reading.expect(&api, &all).await, &["disconnected", "stale"]);
    raw_pair[0].expect(&["modified small"]).await;
    assert!(until(&mut sdk_pair[0], "modified small").await.is_empty());
    let grown = gateway.take_peak_bytes() - before;
    assert!(grown <= HISTORY_BYTES + STREAMS * STREAM_BYTES + SLACK_BYTES, "grew by {grown} bytes");

    stalled.release();
    for received in stalled.converge(&api, &["big", "gone"]).await {
        let fell_behind = received.has("snapshot") || received.has("live RESYNCED");
        assert!(fell_behind || received.tracked.is_some(), "{received:?}");
    }
    stalled.assert_all(robustness::checks::ordered);
    raw_pair[1].until("snapshot").await;
    raw_pair[1].expect(&["added big", "added fence", "added small", "synced"]).await;
    assert!(until(&mut sdk_pair[1], "live RESYNCED").await.contains(&"missing gone".into()));
}
