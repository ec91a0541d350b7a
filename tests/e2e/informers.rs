//! When informers start and stop, and what they cover.

use tokio_util::sync::CancellationToken;

use crate::support::*;

#[tokio::test]
async fn many_first_callers_share_one_list_and_the_informer_ends_after_the_last() {
    let (gateway, kind) = setup(&["--linger=300ms"]).await;
    let lists = kind.upstream_lists().await;
    let mut watches = futures::future::join_all((0..40).map(|_| gateway.synced(kind.wire()))).await;
    eventually(async || kind.upstream_watches().await == 1).await;
    assert_eq!(gateway.logged("listed").len(), 1);
    assert!(kind.upstream_lists().await - lists <= 1);

    watches.truncate(1);
    kind.create("a").await;
    watches[0].expect(&["added a"]).await;
    watches.clear();
    eventually(async || kind.upstream_watches().await == 0).await;
}

#[tokio::test]
async fn a_lingering_informer_serves_the_next_caller() {
    let (gateway, kind) = setup(&[]).await;
    for _ in 0..3 {
        gateway.sdk().list::<RawObject>(kind.query()).await.unwrap();
    }
    assert_eq!(gateway.logged("listed").len(), 1);
}

#[tokio::test]
async fn warm_kinds_load_before_ready_and_stay() {
    let (warm, cold) = (Kind::new(&api()), Kind::installed(&api()).await);
    let gateway =
        Gateway::start(&["--linger=0s", "--warm", &format!("pods, {}", warm.resource())]).await;
    eventually(async || !gateway.logged("waiting to warm").is_empty()).await;
    assert!(!gateway.is_ready().await);
    warm.install().await;
    eventually(async || gateway.is_ready().await).await;

    drop((gateway.synced(warm.wire()).await, gateway.synced(cold.wire()).await));
    eventually(async || {
        !gateway.logged("stopping").is_empty() && cold.upstream_watches().await == 0
    })
    .await;
    eventually(async || warm.upstream_watches().await == 1).await;
    assert_eq!(gateway.logged("stopping").len(), 1);
}

#[tokio::test]
async fn a_slow_first_list_blocks_no_other_kind() {
    let (proxy, gate) = (Proxy::to(Cluster::shared()).await, CancellationToken::new());
    let held = gate.clone();
    proxy.set(move |uri| {
        if uri.contains("secrets") { Action::ForwardAfter(held.clone()) } else { Action::Forward }
    });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let mut slow = gateway.watch(resource("secrets")).await;
    eventually(async || !proxy.requests("secrets").is_empty()).await;

    gateway.synced(resource("namespaces")).await;
    gate.cancel();
    slow.until("synced").await;
}

#[tokio::test]
async fn a_gateway_with_permission_for_some_namespaces_serves_those() {
    let (api, cluster) = (api(), Cluster::shared());
    let (kind, (account, token)) = (Kind::installed(&api).await, api.new_account().await);
    let (allowed, list_only) = (api.new_namespace().await, api.new_namespace().await);
    let rule = |verbs| json!({ "apiGroups": [kind.group], "resources": ["mice"], "verbs": verbs });
    api.grant(&account, &allowed, rule(json!(["list", "watch"]))).await;
    api.grant(&account, &list_only, rule(json!(["list"]))).await;
    let kubeconfig = cluster.kubeconfig_with(&cluster.url(), json!({ "token": token }), "");
    let gateway = Gateway::start_with(&kubeconfig, &[]).await;
    let within = |namespace: &str| pb::Query { namespace: namespace.into(), ..kind.wire() };

    let mut watch = gateway.watch(within(&allowed)).await;
    watch.expect(&["snapshot", "synced"]).await;
    kind.create(&format!("{allowed}/a")).await;
    watch.expect(&["added a"]).await;

    let missing = format!(
        r#"{{apiGroups: ["{}"], resources: ["mice"], verbs: ["list", "watch"]}}"#,
        kind.group
    );
    for (namespace, place) in
        [("", "across the cluster"), ("default", "namespace default"), (&list_only, &list_only)]
    {
        let status = gateway.watch_error(watching(within(namespace))).await;
        assert_eq!(reason(&status), "PermissionDenied GATEWAY_FORBIDDEN");
        assert!(
            status.message().contains(&missing) && status.message().contains(place),
            "{status}"
        );
    }
}
