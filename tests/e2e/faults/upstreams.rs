//! Apiservers, and proxies in front of them, that differ from the usual.

use super::*;

#[tokio::test]
async fn an_apiserver_without_watch_lists_is_listed_in_pages_without_delay() {
    let (proxy, kind) = (Proxy::http2_to(Cluster::shared()).await, Kind::installed(&api()).await);
    kind.create("a").await;
    // This is the answer where the feature is off.
    proxy.set(|uri| if uri.contains("sendInitial") { Action::Fail(422) } else { Action::Forward });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    gateway.watch(kind.wire()).await.expect(&["snapshot", "added a", "synced"]).await;
    assert_eq!(["sendInitial", "mice?limit"].map(|text| proxy.requests(text).len()), [1, 1]);
}

#[tokio::test]
async fn a_proxy_that_holds_a_watch_s_headers_causes_no_relist() {
    let (api, cluster) = (api(), Cluster::shared());
    let (short, long) = tokio::join!(Proxy::to(cluster), Proxy::http2_to(cluster));
    let through = async |proxy: &Proxy, flags: &[&str]| {
        proxy.set(|_| Action::HoldHeaders);
        let (link, kind) = (Relay::to(proxy.port).await, Kind::installed(&api).await);
        let scheme = if flags.is_empty() { "https" } else { "http" };
        let kubeconfig = cluster.kubeconfig_via(&format!("{scheme}://{}", link.address()));
        let gateway = Gateway::start_with(&kubeconfig, flags).await;
        let mut watch = gateway.synced(kind.wire()).await;
        link.disconnect();
        // Nothing happens to the kind, so a check has to show that it is live.
        watch.expect(&["stale UPSTREAM_UNAVAILABLE", "live LOADED"]).await;
        kind.create("a").await;
        watch.expect(&["added a"]).await;
        assert_eq!(gateway.logged("listed").len(), 1);
    };
    tokio::join!(through(&short, &["--watch-timeout=8s"]), through(&long, &[]));
}

#[tokio::test]
async fn a_server_that_ignores_resource_versions_loses_no_deletion() {
    let (gateway, proxy, link) = proxied(Cluster::shared(), &[]).await;
    // Like porch, it starts every watch by adding the objects that it has.
    proxy.rewrite(|uri| uri.replace("&resourceVersion=", "&resourceVersion=0&ignored="));
    let kind = Kind::installed(&api()).await;
    create_all(&kind, ["gone", "same"]).await;
    let mut watch = gateway.synced(kind.wire()).await;

    link.set(Flow::Refuse);
    watch.expect(&["stale UPSTREAM_UNAVAILABLE"]).await;
    link.set(Flow::Pass);
    watch.expect(&["live LOADED"]).await;
    assert_eq!(gateway.logged("listed").len(), 1);

    link.set(Flow::Refuse);
    watch.expect(&["stale UPSTREAM_UNAVAILABLE"]).await;
    kind.delete("gone").await;
    link.set(Flow::Pass);
    watch.expect(&["inferred gone", "live RELISTED"]).await;

    // A version that the server has not reached costs a probe, and no check.
    let lists = proxy.requests("mice?limit").len();
    let request = pb::ListRequest {
        query: Some(kind.wire()),
        min_resource_version: "9".repeat(15),
        ..Default::default()
    };
    let refused = gateway.stub().list(request).await.unwrap().into_inner().message().await;
    assert_eq!(reason(&refused.unwrap_err()), "Unavailable NOT_CAUGHT_UP");
    assert_eq!(proxy.requests("mice?limit").len(), lists);
}

#[tokio::test]
async fn the_fallback_to_a_namespace_works_while_readyz_is_red() {
    let (api, cluster) = (api(), Cluster::shared());
    let (proxy, kind) = (Proxy::to(cluster).await, Kind::installed(&api).await);
    let cluster_wide = kind.all();
    proxy.set(move |uri| match uri {
        _ if uri.starts_with("/readyz") => Action::Fail(500),
        _ if uri.starts_with(&cluster_wide) => Action::Fail(403),
        _ => Action::Forward,
    });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let mut watch = gateway.watch(pb::Query { namespace: "default".into(), ..kind.wire() }).await;
    watch.expect(&["snapshot", "synced"]).await;
}

#[tokio::test]
async fn the_metadata_of_a_list_equals_that_of_the_whole_objects() {
    let (api, (gateway, kind)) = (api(), setup(&[]).await);
    let owner =
        json!({ "apiVersion": "v1", "kind": "K", "name": "o", "uid": "1", "controller": false });
    let metadata = json!({
        "annotations": { "a": "<é\u{2028}\"\n>", "B": "" }, "labels": { "z": "1", "a": "" },
        "finalizers": ["example.com/b", "example.com/a"], "ownerReferences": [owner],
    });
    kind.create("a").await;
    kind.patch("a", json!({ "metadata": metadata, "spec": { "<": [{ "z": 1.5 }], "é": 1 } })).await;
    kind.delete("a").await;

    for query in [kind.wire(), resource("flowschemas"), resource("crd"), resource("services")] {
        let _loaded = gateway.synced(query.clone()).await;
        // A version that only a check can bring the kind to.
        let later = api.get(&format!("/api/v1/namespaces/{}", api.new_namespace().await)).await;
        let min_resource_version = version_of(&later);
        let request =
            pb::ListRequest { query: Some(query), min_resource_version, ..Default::default() };
        let mut stream = gateway.stub().list(request).await.unwrap().into_inner();
        while soon(stream.message()).await.unwrap().is_some() {}
    }
    assert_eq!(gateway.logged("cannot check"), [] as [Value; 0]);
}

#[tokio::test]
async fn a_gateway_that_may_list_but_not_watch_lists_once_for_all_callers() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    proxy.set(|uri| if uri.contains("mice?watch") { Action::Fail(403) } else { Action::Forward });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let status = gateway.watch_error(watching(kind.wire())).await;
    assert_eq!(reason(&status), "PermissionDenied GATEWAY_FORBIDDEN");
    // The retries back off, so the seventh comes after an informer that is refused at once has gone.
    eventually(async || proxy.requests("mice?watch").len() >= 7).await;
    gateway.watch_error(watching(kind.wire())).await;
    assert_eq!(proxy.requests("mice?limit").len(), 1);
}
