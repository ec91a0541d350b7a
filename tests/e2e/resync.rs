//! A client that moves to a replica with no history is sent only what it lacks.

use std::collections::BTreeMap;

use crate::support::*;

/// A snapshot's fingerprints by name, those that it kept, and the cursor after it.
async fn snapshot(watch: &mut RawWatch) -> (BTreeMap<String, u64>, Vec<u64>, String) {
    let (mut added, mut kept) = (BTreeMap::new(), Vec::new());
    watch.expect(&["snapshot"]).await;
    loop {
        match watch.next().await {
            Case::Added(object) => drop(added.insert(object.name, object.fingerprint)),
            Case::Kept(more) => kept.extend(more.fingerprints),
            Case::Synced(_) => return (added, kept, watch.cursor.clone()),
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn a_cold_replica_sends_only_what_changed_as_each_query_shows_it() {
    let api = api();
    let (warm, cold, namespace) =
        tokio::join!(Gateway::start(&[]), Gateway::start(&[]), api.new_namespace());
    let path = format!("/api/v1/namespaces/{namespace}/configmaps");
    let named =
        |name: &str| json!({ "metadata": { "name": name }, "data": { "a": "1", "b": "1" } });
    for name in ["changed", "gone", "same"] {
        api.create(&path, named(name)).await;
    }
    let whole = pb::Query { namespace, ..resource("cm") };
    let queries = [
        (whole.clone(), true),
        (pb::Query { encoding: pb::Encoding::Protobuf.into(), ..whole.clone() }, true),
        (pb::Query { fields: vec!["data.a".into()], ..whole.clone() }, true),
        (pb::Query { fields: vec!["data.b".into()], ..whole }, false),
    ];
    let mut before = Vec::new();
    for (query, _) in &queries {
        before.push(snapshot(&mut warm.watch(query.clone()).await).await);
    }
    api.patch(&format!("{path}/changed"), json!({ "data": { "a": "2" } })).await;
    api.delete(&format!("{path}/gone")).await;
    api.create(&path, named("new")).await;

    for ((query, shows_change), (had, _, cursor)) in queries.into_iter().zip(before) {
        // Enough to be sorted on a worker, with one that is repeated.
        let held = had.values().copied().chain([had["same"]]).chain(0..20_000).collect();
        let request = pb::WatchRequest { cursor, held, ..watching(query) };
        let (added, kept, _) = snapshot(&mut cold.try_watch(request).await.unwrap()).await;
        let (sent, unsent): (&[_], &[_]) = match shows_change {
            true => (&["changed", "new"], &["same"]),
            false => (&["new"], &["changed", "same"]),
        };
        assert_eq!(Vec::from_iter(added.keys()), sent);
        assert_eq!(kept, Vec::from_iter(unsent.iter().map(|name| had[*name])));
    }
    assert_eq!(cold.metric("watchgate_kept_total", &[]).await, 5.0);
}

#[tokio::test]
async fn a_cursor_whose_own_objects_are_unchanged_needs_no_snapshot() {
    let api = api();
    let (warm, cold, namespace) =
        tokio::join!(Gateway::start(&[]), Gateway::start(&[]), api.new_namespace());
    let path = format!("/api/v1/namespaces/{namespace}/configmaps");
    api.create(&path, json!({ "metadata": { "name": "a", "labels": { "mine": "" } } })).await;
    let query = pb::Query { namespace, label_selector: "mine".into(), ..resource("cm") };
    let cursor = warm.synced(query.clone()).await.cursor;
    api.create(&path, json!({ "metadata": { "name": "other" } })).await;

    let mut watch = cold.resume(query, &cursor).await;
    watch.expect(&["live RELISTED", "synced"]).await;
    api.delete(&format!("{path}/a")).await;
    watch.expect(&["deleted a"]).await;
}

#[tokio::test]
async fn fingerprints_are_refused_where_no_snapshot_can_come() {
    let request = pb::WatchRequest {
        held: vec![1],
        resource_version: "1".into(),
        ..watching(resource("ns"))
    };
    let error = Gateway::start(&[]).await.watch_error(request).await;
    assert_eq!(error.message(), "held: cannot be combined with resource_version");
}
