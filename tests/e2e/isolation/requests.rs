//! What a request costs, while it arrives and while it is checked.

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesUnordered};

use super::{http2::*, *};
use crate::{authorization::AUTH, streams::*};

/// The limit on a request's items.
const ITEMS: usize = 120_000;

/// How far the peak of resident memory rises during `work`.
async fn growth(gateway: &Gateway, work: impl Future<Output = ()>) -> usize {
    let (before, _) = (gateway.resident_bytes(), gateway.take_peak_bytes());
    work.await;
    gateway.take_peak_bytes().saturating_sub(before)
}

#[tokio::test]
async fn rejecting_every_item_costs_little_more_than_the_acknowledgement() {
    let (gateway, (_, token)) = (capped(&[AUTH]).await, api().new_account().await);
    let caller = Caller::of(&gateway, &token);
    let (mut track, mut registrar) = (caller.track().await, caller.registrar().await);
    track.replace("o", &[named("a", &resource("ns"))]).await;
    track.expect(&["ack 0:FORBIDDEN"]).await;
    let long = "x".repeat(1024);
    let observer = pb::Observer { namespace: long.clone(), name: long.clone(), kind: long };
    let request = pb::TrackRequest {
        observer: Some(observer),
        references: vec![pb::Query::default(); ITEMS],
        ..Default::default()
    };
    let grown = growth(&gateway, async {
        track.requests.send(request).await.unwrap();
        assert_eq!(track.next_event().await.matches("INVALID_QUERY").count(), ITEMS);
        registrar.replace(&vec![("", pb::Query::default()); ITEMS]).await;
        assert_eq!(registrar.next_event().await.matches("INVALID_QUERY").count(), ITEMS);
    })
    .await;
    assert!(grown < 20 * MIB, "grew by {grown} bytes");
    drop((track, registrar));
    released(&gateway).await;
}

#[tokio::test]
async fn tiny_items_at_any_depth_are_refused_before_they_are_decoded() {
    let gateway = capped(&[]).await;
    let connection = Connection::to(&gateway).await;
    let tiny = |number| field(number, b"").repeat(2 * MIB - 16);
    let (items, query) = (tiny(4), tiny(10));
    let grown = growth(&gateway, async {
        for (method, message, limit) in [
            (TRACK, items.clone(), "120000 items"),
            (REPLACE_WATCHES, items, "120000 items"),
            (TRACK, field(4, &query), "--max-query-bytes"),
            (REPLACE_WATCHES, field(4, &field(2, &query)), "--max-query-bytes"),
            (WATCH, field(1, &query), "--max-query-bytes"),
            // A query that occurs many times is merged into one.
            (GET, field(1, &field(10, b"")).repeat(MIB / 2), "--max-query-bytes"),
            (LIST, field(1, &query), "--max-query-bytes"),
            (LIST_REFERENCES, field(2, &query), "--max-query-bytes"),
        ] {
            connection.call(method, &[], framed(&message)).await.assert_over(limit);
        }
    })
    .await;
    assert!(grown < 24 * MIB, "grew by {grown} bytes");
    for method in [WATCH, GET, LIST, TRACK, REPLACE_WATCHES, GET_STATUS, LIST_REFERENCES] {
        let oversized = prefix(false, 4 * MIB + 1).into();
        connection.call(method, &[], oversized).await.assert_over("--max-request-bytes");
    }
    released(&gateway).await;
}

#[tokio::test]
async fn unfinished_requests_are_charged_and_leave_room_for_other_callers() {
    let gateway = capped(&[AUTH, "--max-total-caller-bytes=32Mi"]).await;
    let (connection, (_, token)) = (Connection::to(&gateway).await, api().new_account().await);
    let bearer = format!("Bearer {token}");
    let start = |body: &Bytes| connection.start(WATCH, &[("authorization", &bearer)], body.clone());

    let promise = Bytes::from(prefix(false, 4 * MIB));
    let promises = Vec::from_iter((0..100).map(|_| start(&promise)));
    eventually(async || gateway.metric("watchgate_streams", &[]).await == 100.0).await;
    assert!(charged_bytes(&gateway).await < 2 * MIB);
    drop(promises);
    released(&gateway).await;

    // Three quarters of the total hold at most 11 of these.
    let half = Bytes::from([&promise, &*vec![0; 2 * MIB]].concat());
    let (senders, mut responses): (Vec<_>, FuturesUnordered<_>) =
        (0..150).map(|_| start(&half)).unzip();
    let grown = growth(&gateway, async {
        while responses.len() > 11 {
            let reply = read(responses.next().await.unwrap()).await.unwrap();
            reply.assert_over("--max-total-caller-bytes");
            assert_eq!(reply.header("watchgate-retry-delay-ms"), "1000");
        }
    })
    .await;
    assert!(grown < 64 * MIB, "grew by {grown} bytes");
    let other = Caller::of(&gateway, &Cluster::shared().admin_token);
    assert!(other.watch_error(resource("ns")).await.is_none());
    drop((senders, responses));
    released(&gateway).await;
}

#[tokio::test]
async fn a_caller_at_its_limit_can_renew_and_remove_references() {
    let gateway = Gateway::start(&["--max-bytes-per-caller=2Mi"]).await;
    let mut track = Caller::of(&gateway, "").track().await;
    let some = Vec::from_iter((0..500).map(|n| named(&format!("n{n}"), &resource("ns"))));
    let mut ack = async |observer: usize, references: &[pb::Query]| {
        track.replace(&format!("o{observer}"), references).await;
        loop {
            match track.next_event().await {
                event if event.starts_with("ack") => return event,
                _ => {}
            }
        }
    };
    let mut observers = 0;
    while ack(observers, &some).await == "ack" {
        observers += 1;
        assert!(observers < 10);
    }
    assert!(observers > 1);
    assert_eq!(ack(0, &some).await, "ack");
    assert_eq!(ack(0, &[]).await, "ack");
    assert_eq!(ack(observers, &some).await, "ack");
}
