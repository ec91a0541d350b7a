//! The Watch RPC, through a stock client.

use std::collections::BTreeMap;

use futures::StreamExt;
use tonic_types::StatusExt;

use crate::support::*;

/// An event as the apiserver would write it.
fn as_kubernetes(event: Case) -> Option<Value> {
    let (kind, object) = match event {
        Case::Added(object) => ("ADDED", object),
        Case::Modified(object) => ("MODIFIED", object),
        Case::Deleted(deletion) => ("DELETED", deletion.object?),
        _ => return None,
    };
    let body: Value = serde_json::from_str(&object.json).unwrap();
    assert_eq!(version_of(&body), object.resource_version);
    Some(json!({ "type": kind, "object": body }))
}

async fn events_before_last(watch: &mut RawWatch) -> Vec<Value> {
    let mut events = Vec::new();
    loop {
        match as_kubernetes(watch.next().await) {
            Some(event) if event["object"]["metadata"]["name"] == "z-last" => return events,
            event => events.extend(event),
        }
    }
}

#[tokio::test]
async fn subscribers_converge_on_one_upstream_watch_and_see_what_the_apiserver_sends() {
    let (gateway, kind) = setup(&[]).await;
    let selected = pb::Query { label_selector: "tier!=0".into(), ..kind.wire() };
    let start = version_of(&api().get(&kind.all()).await);
    let mut first = gateway.synced(selected.clone()).await;

    let mut rng = fastrand::Rng::with_seed(2);
    let (mut exists, mut latecomers) = ([false; 8], Vec::new());
    for _ in 0..200 {
        let index = rng.usize(..exists.len());
        let (name, labels) = (format!("m{index}"), json!({ "tier": rng.u8(..3).to_string() }));
        match rng.u8(..5) {
            _ if !exists[index] => {
                kind.create_with(&name, labels, json!({})).await;
                exists[index] = true;
            }
            0 => {
                kind.delete(&name).await;
                exists[index] = false;
            }
            1 | 2 => drop(kind.label(&name, labels).await),
            _ => drop(kind.edit(&name).await),
        }
        if rng.u8(..10) == 0 {
            latecomers.push(gateway.watch(selected.clone()).await);
        }
    }
    let expected =
        truth(&api(), &with_parameters(&kind.all(), &[("labelSelector", "tier!=0")])).await;
    assert_eq!(kind.upstream_watches().await, 1);
    kind.create("z-last").await;

    for mut latecomer in latecomers {
        let mut held = BTreeMap::new();
        for event in events_before_last(&mut latecomer).await {
            let old = match event["type"] == "DELETED" {
                true => held.remove(&key_of(&event["object"])),
                false => held.insert(key_of(&event["object"]), event["object"].clone()),
            };
            assert_eq!(old.is_none(), event["type"] == "ADDED");
        }
        assert_eq!(held, expected);
    }
    let ours = events_before_last(&mut first).await;
    let direct = [("watch", "true"), ("resourceVersion", &start), ("labelSelector", "tier!=0")];
    let mut direct = api().watch(&with_parameters(&kind.all(), &direct)).await;
    assert_eq!(ours, soon(direct.by_ref().take(ours.len()).collect::<Vec<_>>()).await);
    assert_eq!(soon(direct.next()).await.unwrap()["object"]["metadata"]["name"], "z-last");
}

#[tokio::test]
async fn a_built_in_object_has_the_same_bytes_by_list_and_by_watch() {
    let namespace = api().new_namespace().await;
    let query = pb::Query { namespace: namespace.clone(), ..resource("cm") };
    let mut watching = Gateway::start(&[]).await;
    let mut by_watch = watching.synced(query.clone()).await;
    let object = json!({ "metadata": { "name": "a" }, "data": { "text": "<é😀\u{2028}" } });
    api().create(&format!("/api/v1/namespaces/{namespace}/configmaps"), object).await;
    let watched = by_watch.next().await;
    watching.kill();

    let listing = Gateway::start(&[]).await;
    let mut by_list = listing.watch(query).await;
    by_list.expect(&["snapshot"]).await;
    assert_eq!(by_list.next().await, watched);
}

#[tokio::test]
async fn a_cursor_replays_what_was_missed_or_else_yields_a_snapshot() {
    let (gateway, kind) = setup(&[]).await;
    kind.create("a").await;
    let mut observer = gateway.synced(kind.wire()).await;
    let cursor = observer.cursor.clone();
    kind.edit("a").await;
    kind.create("b").await;
    kind.delete("a").await;
    observer.until("deleted a").await;

    let respelled = resource(&format!("ms.{}", kind.group));
    gateway
        .resume(respelled, &cursor)
        .await
        .expect(&["modified a", "added b", "deleted a", "synced"])
        .await;
    let other_query = pb::Query { namespace: "default".into(), ..kind.wire() };
    for (query, cursor) in
        [(other_query, &*cursor), (kind.wire(), "nonsense"), (kind.wire(), &cursor[..20])]
    {
        gateway.resume(query, cursor).await.expect(&["snapshot", "added b", "synced"]).await;
    }
}

#[tokio::test]
async fn a_resource_version_resumes_or_expires() {
    let (gateway, kind) = setup(&["--history-bytes", "4Ki"]).await;
    let before_informer = version_of(&kind.create("a").await);
    kind.edit("a").await;
    let listed = gateway.sdk().list::<RawObject>(kind.query()).await.unwrap().resource_version;
    let after = |version: &str| pb::WatchRequest {
        resource_version: version.into(),
        ..watching(kind.wire())
    };

    let mut resumed = gateway.try_watch(after(&listed)).await.unwrap();
    resumed.expect(&["synced"]).await;
    let edited = version_of(&kind.edit("a").await);
    assert_eq!(soon(resumed.stream.message()).await.unwrap().unwrap().resource_version, edited);
    gateway.try_watch(after("0")).await.unwrap().expect(&["snapshot", "added a", "synced"]).await;
    assert_eq!(reason(&gateway.watch_error(after(&before_informer)).await), "OutOfRange EXPIRED");
    assert_eq!(reason(&gateway.watch_error(after("abc")).await), "InvalidArgument INVALID_QUERY");

    for _ in 0..10 {
        kind.edit("a").await;
        resumed.expect(&["modified a"]).await;
    }
    assert_eq!(reason(&gateway.watch_error(after(&listed)).await), "OutOfRange EXPIRED");
}

#[tokio::test]
async fn an_idle_stream_gets_heartbeats_with_a_fresh_cursor() {
    let (gateway, kind) = setup(&[]).await;
    let mut idle =
        gateway.synced(pb::Query { label_selector: "absent".into(), ..kind.wire() }).await;
    let unrelated: u64 = version_of(&kind.create("other").await).parse().unwrap();
    let heartbeat = soon(idle.stream.message()).await.unwrap().unwrap();
    assert!(heartbeat.events.is_empty() && heartbeat.cursor != idle.cursor);
    assert!(heartbeat.resource_version.parse::<u64>().unwrap() >= unrelated);
}

#[tokio::test]
async fn every_bad_field_is_reported_at_once_in_order() {
    let gateway = Gateway::start(&[]).await;
    let query = pb::Query {
        kind: "Pod".into(),
        namespace: "../x".into(),
        name: "a/b".into(),
        label_selector: "a b".into(),
        field_selector: "\u{1b}".repeat(50_000),
        ..Default::default()
    };
    let request =
        pb::WatchRequest { cursor: "c".into(), resource_version: "1".into(), ..watching(query) };
    let status = gateway.watch_error(request).await;
    assert_eq!(reason(&status), "InvalidArgument INVALID_QUERY");
    assert!(!status.message().contains('\u{1b}'));
    let violations = status.get_details_bad_request().unwrap().field_violations;
    assert_eq!(
        violations.iter().map(|v| v.field.trim_start_matches("query.")).collect::<Vec<_>>(),
        [
            "api_version",
            "field_selector",
            "label_selector",
            "name",
            "namespace",
            "resource_version"
        ]
    );

    let empty = gateway.watch_error(pb::WatchRequest::default()).await;
    assert_eq!(reason(&empty), "InvalidArgument INVALID_QUERY");
}

#[tokio::test]
async fn grpcurl_receives_a_million_angle_brackets_with_default_limits() {
    let (gateway, query) = (Gateway::start(&[]).await, huge_config_map(&api()).await);
    let request = json!({ "query": { "resource": "configmaps", "namespace": query.namespace } });
    let mut grpcurl = Running::start(grpcurl(&gateway, &request.to_string(), "Watch"));
    let mut joined = String::new();
    loop {
        let event = &grpcurl.document().await["events"][0];
        joined += event["fragment"]["json"].as_str().unwrap_or_default();
        if event["added"]["name"] == "huge" {
            break;
        }
    }
    assert!(
        serde_json::from_str::<Value>(&joined).unwrap()["data"]["text"] == "<".repeat(1_000_000)
    );
}
