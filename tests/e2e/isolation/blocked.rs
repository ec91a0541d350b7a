//! Streams whose client has stopped reading.

use futures::future::join_all;
use prost::Message;

use super::{http2::*, *};
use crate::{
    authorization::{AUTH, in_default, watcher_of},
    streams::*,
};

/// Each is larger than a stream's window.
async fn create_large(kind: &Kind, names: &[&str]) {
    for name in names {
        kind.create_with(name, json!({}), json!({ "text": "x".repeat(MIB / 4) })).await;
    }
}

async fn assert_reset(response: http::Response<hyper::body::Incoming>) {
    let error = read(response).await.err().expect("the stream was not reset");
    assert!(format!("{error:?}").contains("CANCEL, Remote"), "{error:?}");
}

#[tokio::test]
async fn a_blocked_stream_is_reset_when_its_permission_is_revoked() {
    let (gateway, kind) = setup(&[AUTH, "--auth-recheck=1s"]).await;
    create_large(&kind, &["a", "b", "c"]).await;
    let ((_, token, binding), connection) =
        (watcher_of(&kind).await, Connection::to(&gateway).await);
    let (all, bearer) = (in_default(&kind), format!("Bearer {token}"));
    let entry = pb::NamedWatch { query: Some(all.clone()), ..Default::default() };
    let references = Vec::from_iter((0..4000).map(|n| named(&format!("n{n}"), &all)));
    let mut blocked = Vec::new();
    for (method, request) in [
        (WATCH, watching(all.clone()).encode_to_vec()),
        // All of this one's messages fit in the connection's buffer.
        (WATCH, watching(named("a", &all)).encode_to_vec()),
        (REPLACE_WATCHES, field(4, &entry.encode_to_vec())),
        (TRACK, tracking("o", pb::Mode::Add, &references).encode_to_vec()),
    ] {
        blocked
            .push(connection.open(method, &[("authorization", &bearer)], framed(&request)).await);
    }
    eventually(async || gateway.metric("watchgate_references", &[]).await == 4000.0).await;
    eventually(async || gateway.metric("watchgate_events_total", &[]).await >= 7.0).await;
    api().delete(&binding).await;
    released(&gateway).await;
    join_all(blocked.into_iter().map(assert_reset)).await;
}

#[tokio::test]
async fn a_blocked_stream_is_reset_at_its_deadline_or_its_maximum_age() {
    let ((plain, kind), aging) = tokio::join!(setup(&[]), Gateway::start(&["--max-stream-age=3s"]));
    create_large(&kind, &["a", "b", "c"]).await;
    let request = framed(&watching(kind.wire()).encode_to_vec());
    let check = async |gateway: &Gateway, headers| {
        drop(gateway.synced(kind.wire()).await);
        let connection = Connection::to(gateway).await;
        let blocked = connection.open(WATCH, headers, request.clone()).await;
        released(gateway).await;
        assert_reset(blocked).await;
    };
    tokio::join!(check(&plain, &[("grpc-timeout", "2S")][..]), check(&aging, &[]));
}

#[tokio::test]
async fn unread_responses_are_charged_and_wait_for_room() {
    let (gateway, kind) =
        (capped(&["--max-bytes-per-caller=16Mi"]).await, Kind::installed(&api()).await);
    kind.create_with("a", json!({}), json!({ "text": "x".repeat(MIB) })).await;
    let query = Some(named("a", &in_default(&kind)));
    let request = framed(&pb::GetRequest { query, ..Default::default() }.encode_to_vec());
    let (connection, mut unread) = (Connection::to(&gateway).await, Vec::new());
    for _ in 0..300 {
        unread.push(connection.open(GET, &[], request.clone()).await);
    }
    assert!((12 * MIB..=16 * MIB).contains(&charged_bytes(&gateway).await));
    let waiting = unread.split_off(280);
    drop(unread);
    for reply in join_all(waiting.into_iter().map(read)).await {
        assert!(reply.unwrap().body.len() > MIB);
    }
    released(&gateway).await;
}
