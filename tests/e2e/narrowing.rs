//! Filters, fields, views and shards.

use futures::future::join_all;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;
use watchgate_client::View;

use crate::{streams::*, support::*};

fn wire(query: Query) -> pb::Query {
    query.as_proto().clone()
}

#[tokio::test]
async fn one_annotation_of_a_node_ignores_a_hundred_status_updates() {
    let (gateway, api, name) = (Gateway::start(&[]).await, api(), unique("node"));
    let path = format!("/api/v1/nodes/{name}");
    api.create("/api/v1/nodes", json!({ "metadata": { "name": name } })).await;
    let mut watch = gateway
        .synced(wire(
            Query::resource("nodes").name(&name).fields(["metadata.annotations['a.b/c']"]),
        ))
        .await;
    for n in 0..100 {
        api.patch(
            &format!("{path}/status"),
            json!({ "status": { "capacity": { "pods": n.to_string() } } }),
        )
        .await;
    }
    let edited = api
        .patch(&path, json!({ "metadata": { "annotations": { "a.b/c": "1", "other": "2" } } }))
        .await;
    let Case::Modified(object) = watch.next().await else { panic!("expected the edit") };
    let metadata = json!({ "name": name, "uid": object.uid, "resourceVersion": version_of(&edited), "annotations": { "a.b/c": "1" } });
    assert_eq!(
        serde_json::from_str::<Value>(&object.json).unwrap(),
        json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata })
    );
    api.delete(&path).await;
    api.create("/api/v1/nodes", json!({ "metadata": { "name": name } })).await;
    watch.expect(&[&format!("deleted {name}"), &format!("added {name}")]).await;
}

#[tokio::test]
async fn a_reference_fires_only_for_its_fields_or_its_filter() {
    let (gateway, api, namespace) = (Gateway::start(&[]).await, api(), api().new_namespace().await);
    let (mut track, maps) = (
        Caller::of(&gateway, "").track().await,
        format!("/api/v1/namespaces/{namespace}/configmaps"),
    );
    api.create(&maps, json!({ "metadata": { "name": "a" } })).await;
    track
        .replace(
            &format!("{namespace}/fields"),
            &[wire(Query::resource("cm").name("a").fields(["data"]))],
        )
        .await;
    track.expect(&["ack", "fields catch_up a"]).await;
    track
        .replace(
            &format!("{namespace}/filter"),
            &[wire(Query::resource("cm").filter("object.data.k == '2'"))],
        )
        .await;
    track.expect(&["ack", "filter catch_up"]).await;
    for n in 0..40 {
        api.patch(
            &format!("{maps}/a"),
            json!({ "metadata": { "labels": { "n": n.to_string() } } }),
        )
        .await;
    }
    track.expect(&["filter live FILTER_FAILED"]).await;
    for (value, expected) in [
        ("1", &["fields modified a"][..]),
        ("2", &["fields modified a", "filter added a"]),
        ("3", &["fields modified a", "filter deleted a"]),
    ] {
        api.patch(&format!("{maps}/a"), json!({ "data": { "k": value } })).await;
        track.expect_in_any_order(expected).await;
    }
}

#[tokio::test]
async fn a_filter_on_restarts_skips_pods_without_a_status_and_counts_them() {
    let (gateway, api, namespace) = (Gateway::start(&[]).await, api(), api().new_namespace().await);
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    for name in ["crashing", "new"] {
        api.create(&pods, json!({ "metadata": { "name": name }, "spec": { "containers": [{ "name": "c", "image": "i" }] } })).await;
    }
    let filter = "object.status.containerStatuses.exists(c, c.restartCount > 3)";
    let mut watch = gateway
        .watch(wire(
            Query::resource("pods").namespace(&namespace).filter(filter).view(View::Metadata),
        ))
        .await;
    watch.expect(&["snapshot", "synced", "live FILTER_FAILED"]).await;
    for restarts in [3, 4, 5, 0] {
        let status = json!({ "name": "c", "image": "i", "imageID": "", "ready": false, "restartCount": restarts });
        api.patch(
            &format!("{pods}/crashing/status"),
            json!({ "status": { "containerStatuses": [status] } }),
        )
        .await;
    }
    watch.expect(&["added crashing"]).await;
    watch.until("unselected crashing").await;
    assert_eq!(gateway.metric("watchgate_filter_errors_total", &[]).await, 2.0);
    let failing = gateway.sdk().status().await.unwrap().failing_filters;
    assert_eq!(
        (&*failing[0].filter, &*failing[0].last_error),
        (filter, r#"no such key: "containerStatuses""#)
    );
}

#[tokio::test]
async fn subscribers_share_the_work_and_the_others_pay_none() {
    let (gateway, kind) = setup(&[]).await;
    let work = async || {
        [
            gateway.metric("watchgate_filter_evaluations_total", &[]).await,
            gateway.metric("watchgate_projections_total", &[]).await,
        ]
    };
    let mut plain = gateway.synced(kind.wire()).await;
    kind.create("a").await;
    plain.until("added a").await;
    assert_eq!(work().await, [0.0, 0.0]);
    let spelled = |n: usize| {
        wire(kind.query().filter("has(object.spec)").fields([["spec", ".spec", "{.spec}"][n % 3]]))
    };
    let mut watches = join_all((0..30).map(|n| gateway.synced(spelled(n)))).await;
    kind.edit("a").await;
    join_all(watches.iter_mut().map(|watch| watch.expect(&["modified a"]))).await;
    assert_eq!(work().await, [2.0, 2.0]);
}

#[tokio::test]
async fn views_decode_and_shards_part_the_objects_in_every_rpc() {
    let (gateway, kind) = setup(&[]).await;
    let (client, default) = (gateway.sdk(), Query::new().name("default"));
    let partial = client
        .get::<PartialObjectMeta<Namespace>>(default.clone().view(View::Metadata))
        .await
        .unwrap()
        .object
        .unwrap();
    assert!(partial.metadata.managed_fields.is_some());
    let lean =
        client.get::<Namespace>(default.view(View::NoManagedFields)).await.unwrap().object.unwrap();
    assert!(lean.metadata.managed_fields.is_none() && lean.status.is_some());

    let names: Vec<_> = (10..70).map(|n| format!("m{n}")).collect();
    join_all(names.iter().map(|name| kind.create(name))).await;
    let (mut registrar, mut all) = (Caller::of(&gateway, "").registrar().await, Vec::new());
    for index in 0..3 {
        let listed = client.list::<RawObject>(kind.query().shard(index, 3)).await.unwrap().items;
        registrar.replace(&[("s", wire(kind.query().shard(index, 3)))]).await;
        assert_eq!(
            registrar.until("s synced").await[2..],
            Vec::from_iter(listed.iter().map(|o| format!("s added {}", o.name())))
        );
        assert!(!listed.is_empty());
        all.extend(listed.iter().map(|object| object.name().to_owned()));
    }
    all.sort();
    assert_eq!(all, names);
}

#[tokio::test]
async fn a_new_snapshot_shows_an_sdk_only_the_changes_that_it_asked_for() {
    let (gateway, kind) = setup(&[]).await;
    tokio::join!(kind.create("edited"), kind.create("labelled"));
    let relay = Relay::to(gateway.port()).await;
    let mut watch =
        Client::new(&relay.address()).unwrap().watch::<RawObject>(kind.query().fields(["spec"]));
    until(&mut watch, "synced").await;
    relay.set(Flow::Refuse);
    until(&mut watch, "stale").await;
    tokio::join!(kind.edit("edited"), kind.label("labelled", json!({ "x": "1" })));
    let cold = Gateway::start(&[]).await;
    relay.retarget(cold.port());
    relay.set(Flow::Pass);
    assert_eq!(until(&mut watch, "live RESYNCED").await, ["modified edited"]);
}

#[tokio::test]
async fn bad_narrowing_is_reported_at_once_and_a_field_selector_suggests_its_filter() {
    let gateway = Gateway::start(&[]).await;
    let bad = pb::Query {
        view: 9,
        ..wire(Query::resource("pods").filter("object.a ==").fields(["a["]).shard(3, 3))
    };
    let status = gateway.watch_error(watching(bad)).await;
    assert_eq!(reason(&status), "InvalidArgument INVALID_QUERY");
    for part in
        ["query.fields:", "query.filter: at line 1, column 12", "query.shard:", "query.view:"]
    {
        assert!(status.message().contains(part), "{}", status.message());
    }
    let status = gateway
        .watch_error(watching(wire(Query::resource("deploy").field_selector("spec.replicas=3"))))
        .await;
    assert!(
        status.message().ends_with(r#"use the filter string(object.spec.replicas) == "3""#),
        "{}",
        status.message()
    );
}
