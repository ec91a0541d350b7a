//! When the gateway lists again, and what its subscribers then get.

use tokio_util::sync::CancellationToken;

use super::{clients::*, *};

#[tokio::test]
async fn a_relist_after_a_restart_yields_exactly_the_differences_on_the_same_stream() {
    let mut cluster = Cluster::start().await;
    let (api, (gateway, upstream)) = (cluster.api(), relayed(&cluster, &[]).await);
    let (kind, named) = (Kind::installed(&api).await, ["edited", "gone", "reborn", "same"]);
    Clients::prepare(&kind, &named).await;
    create_all(&kind, (0..95).map(|n| format!("m{n}"))).await;
    let mut clients = Clients::of(&gateway, &kind, &named).await;

    upstream.set(Flow::Refuse);
    kind.edit("edited").await;
    kind.delete("gone").await;
    kind.delete("reborn").await;
    kind.create("reborn").await;
    cluster.kill_apiserver();
    // The gateway also meets the apiserver while that is starting.
    upstream.set(Flow::Pass);
    cluster.start_apiserver().await;

    clients.until("live RELISTED").await;
    let four = ["inferred gone", "modified edited", "inferred reborn", "added reborn"];
    assert_not_received(
        &clients.expect(&api, &four).await,
        &[RECONNECT[0], RECONNECT[1], "pending"],
    );
}

#[tokio::test]
async fn an_interrupted_relist_neither_loses_nor_invents_a_deletion() {
    let (api, (gateway, proxy, upstream)) = (api(), proxied(Cluster::shared(), &[]).await);
    // A page has 500 objects, so those named "z" are on the second.
    let (kind, named) = (Kind::installed(&api).await, ["a-early", "a-late", "z-early", "z-same"]);
    Clients::prepare(&kind, &named).await;
    create_all(&kind, (0..500).map(|n| format!("m{n}"))).await;
    let mut clients = Clients::of(&gateway, &kind, &named).await;

    upstream.set(Flow::Refuse);
    kind.delete("a-early").await;
    kind.delete("z-early").await;
    let gate = CancellationToken::new();
    let held = Action::ForwardAfter(gate.clone());
    let mut second_pages =
        [Action::Fail(410), Action::Truncate, Action::Fail(500), held].into_iter();
    let mut expired = Some(Action::Fail(410));
    proxy.set(move |uri| {
        let action = match uri {
            _ if uri.contains("continue=") => second_pages.next(),
            _ if uri.contains("mice?watch") => expired.take(),
            _ => None,
        };
        action.unwrap_or(Action::Forward)
    });
    let before = proxy.requests("continue=").len();
    upstream.set(Flow::Pass);
    eventually(async || proxy.requests("continue=").len() == before + 4).await;

    // The first page of the attempt that is under way still has this one.
    kind.delete("a-late").await;
    assert_not_received(&clients.received(), &["inferred", "deleted", "triggered", "live"]);
    upstream.disconnect();
    clients.until("live RELISTED").await;
    clients.expect(&api, &["inferred a-early", "inferred a-late", "inferred z-early"]).await;
}

#[tokio::test]
async fn a_relist_expires_a_watch_by_version_only_if_it_finds_a_difference() {
    let (gateway, proxy, upstream) = proxied(Cluster::shared(), &[]).await;
    let kind = Kind::installed(&api()).await;
    let _loaded = gateway.synced(kind.wire()).await;
    let resource_version = version_of(&kind.create("a").await);
    let request = pb::WatchRequest { resource_version, ..watching(kind.wire()) };
    let mut watch = gateway.try_watch(request).await.unwrap();
    watch.until("synced").await;
    kind.edit("a").await;
    watch.expect(&["modified a"]).await;

    for edits in [false, true] {
        upstream.set(Flow::Refuse);
        watch.until("stale").await;
        if edits {
            kind.edit("a").await;
        }
        let mut has_listed = false;
        proxy.set(move |uri| {
            has_listed |= uri.contains("mice?limit") || uri.contains("sendInitialEvents");
            if has_listed || !uri.contains("mice?watch") {
                Action::Forward
            } else {
                Action::Fail(410)
            }
        });
        upstream.set(Flow::Pass);
        if !edits {
            watch.until("live RELISTED").await;
        }
    }
    let error = loop {
        match watch.try_next().await {
            Ok(event) => assert!(describe(&event).starts_with("stale"), "{event:?}"),
            Err(error) => break error,
        }
    };
    assert_eq!(reason(&error), "OutOfRange EXPIRED");
    assert_eq!(gateway.metric("watchgate_relists_total", &[&kind.group]).await, 2.0);
}

#[tokio::test]
async fn routine_watch_expiry_causes_no_event_and_no_relist() {
    let (api, flags) = (api(), ["--watch-timeout=1s"]);
    let (gateway, proxy, _upstream) = proxied(Cluster::shared(), &flags).await;
    let kind = Kind::installed(&api).await;
    Clients::prepare(&kind, &["a"]).await;
    let mut clients = Clients::of(&gateway, &kind, &["a"]).await;
    let lists = proxy.requests("mice?limit").len();

    for _ in 0..2 {
        let watches = proxy.requests("mice?watch").len();
        eventually(async || proxy.requests("mice?watch").len() >= watches + 2).await;
        assert_not_received(&clients.received(), &[""]);
        kind.edit("a").await;
        assert_not_received(&clients.expect(&api, &["modified a"]).await, &["stale", "live"]);
    }
    assert_eq!(proxy.requests("mice?limit").len(), lists);
}

#[tokio::test]
async fn a_new_schema_default_arrives_though_no_version_changed() {
    let (api, (gateway, kind)) = (api(), setup(&[]).await);
    Clients::prepare(&kind, &["bare"]).await;
    kind.create_with("dressed", json!({}), json!({ "coat": "white" })).await;
    let mut clients = Clients::of(&gateway, &kind, &["bare", "dressed"]).await;
    let before = api.get(&kind.path("bare")).await;

    let coat = json!({ "coat": { "type": "string", "default": "grey" } });
    kind.set_versions(json!([Kind::version("v1", coat)])).await;
    clients.until("live RELISTED").await;
    let after = api.get(&kind.path("bare")).await;
    assert!(after["spec"]["coat"] == "grey" && version_of(&after) == version_of(&before));
    clients.expect(&api, &["modified bare"]).await;
}

#[tokio::test]
async fn a_version_that_is_no_longer_served_empties_its_streams_until_it_returns() {
    let (api, (gateway, kind)) = (api(), setup(&[]).await);
    let serve_v2 = async |served: bool| {
        let mut v2 = Kind::version("v2", json!({}));
        v2["served"] = served.into();
        kind.set_versions(json!([Kind::version("v1", json!({})), v2])).await;
    };
    Clients::prepare(&kind, &["a"]).await;
    serve_v2(true).await;
    let v2 = pb::Query { api_version: format!("{}/v2", kind.group), ..kind.wire() };
    eventually(async || gateway.sdk().list::<RawObject>(v2.clone().into()).await.is_ok()).await;
    let mut on_v1 = Clients::of(&gateway, &kind, &["a"]).await;
    let mut on_v2 = Clients::with_query(&[&gateway.address], &kind, &v2, &["a"]).await;

    serve_v2(false).await;
    on_v2.until("pending UNKNOWN_KIND").await;
    on_v2
        .until_all(|received| received.has("triggered") || received.changes() == ["unserved a"])
        .await;
    assert_not_received(&on_v2.drain(), &["deleted", "inferred", "missing", "failed"]);
    assert_not_received(&on_v1.expect(&api, &[]).await, &["pending"]);

    serve_v2(true).await;
    on_v2.until_all(|received| received.has("catch-up") || received.changes() == ["added a"]).await;
    on_v2.until_live().await;
}
