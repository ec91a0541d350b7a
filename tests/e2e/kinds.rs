//! How kinds are named, and what happens as they come and go.

use crate::support::*;

#[tokio::test]
async fn every_resource_name_that_kubectl_takes_resolves_as_it_does() {
    let (gateway, kind) = setup(&[]).await;
    let namespace = api().new_namespace().await;
    kind.create(&format!("{namespace}/a")).await;
    let containers = json!([{ "name": "c", "image": "i" }]);
    let template =
        json!({ "metadata": { "labels": { "a": "b" } }, "spec": { "containers": containers } });
    for (path, mut object) in [
        ("/api/v1/namespaces/NS/pods", json!({ "spec": { "containers": containers } })),
        ("/api/v1/namespaces/NS/events", json!({ "involvedObject": { "namespace": namespace } })),
        (
            "/apis/apps/v1/namespaces/NS/deployments",
            json!({ "spec": { "selector": { "matchLabels": { "a": "b" } }, "template": template } }),
        ),
    ] {
        object["metadata"] = json!({ "name": "a" });
        api().create(&path.replace("NS", &namespace), object).await;
    }

    let (kubeconfig, cache) = (Cluster::shared().kubeconfig(), Scratch::default());
    let names = "pods pod Pod PODS po pods.v1. pods. pods.v1 deploy Deployment deployments.apps \
        deployments.app deploy.apps deployments.v1.apps Deployment.v1.apps Deployment.apps deployments.v2.apps \
        events ev events.events.k8s.io events.v1.events.k8s.io mice.GROUP Mouse.v1.GROUP ms.GROUP mouses.GROUP";
    for typed in names.replace("GROUP", &kind.group).split_whitespace() {
        let mut kubectl = command(tool("kubectl"));
        kubectl.args([
            "--kubeconfig",
            &kubeconfig,
            "--cache-dir",
            &cache.path("c"),
            "get",
            typed,
            "a",
        ]);
        kubectl.args(["-n", &namespace, "-o", "jsonpath={.apiVersion} {.kind}"]);
        let ours = match gateway
            .sdk()
            .get::<RawObject>(Query::resource(typed).namespace(&namespace).name("a"))
            .await
        {
            Ok(found) => {
                let object: Value = found.object.unwrap().decode().unwrap();
                format!(
                    "{} {}",
                    object["apiVersion"].as_str().unwrap(),
                    object["kind"].as_str().unwrap()
                )
            }
            Err(error) if error.reason() == Reason::UnknownKind => String::new(),
            Err(error) => panic!("{typed}: {error}"),
        };
        assert_eq!(ours, run(kubectl).await.out, "{typed}");
    }
}

#[tokio::test]
async fn every_watchable_built_in_kind_syncs() {
    let gateway = Gateway::start(&[]).await;
    let (mut kubectl, cache) = (command(tool("kubectl")), Scratch::default());
    kubectl.args([
        "--kubeconfig",
        &Cluster::shared().kubeconfig(),
        "--cache-dir",
        &cache.path("c"),
    ]);
    kubectl.args(["api-resources", "--verbs=list,watch", "-o", "name"]);
    let names = run(kubectl).await.out;
    let built_in: Vec<_> = names.lines().filter(|name| !name.ends_with("example.com")).collect();
    assert!(built_in.len() > 50, "{built_in:?}");
    for name in built_in {
        assert_eq!(
            gateway.watch(resource(name)).await.until("synced").await[0],
            "snapshot",
            "{name}"
        );
    }
}

#[tokio::test]
async fn an_unknown_kind_comes_with_suggestions() {
    let gateway = Gateway::start(&[]).await;
    let misplaced =
        pb::Query { api_version: "v1".into(), kind: "Deployment".into(), ..Default::default() };
    for (query, hint) in [
        (resource("deplyoments"), "did you mean deployments.apps?"),
        (misplaced, "did you mean apps/v1 Deployment?"),
        (resource("componentstatuses"), "cannot list and watch"),
    ] {
        let status = gateway.watch_error(watching(query)).await;
        assert_eq!(reason(&status), "NotFound UNKNOWN_KIND");
        assert!(status.message().contains(hint), "{}", status.message());
    }
}

#[tokio::test]
async fn a_watch_waits_for_a_kind_and_outlasts_it() {
    let (gateway, kind) = (Gateway::start(&[]).await, Kind::new(&api()));
    let request = pb::WatchRequest { wait_for_kind: true, ..watching(kind.wire()) };
    let mut waiting = gateway.try_watch(request).await.unwrap();
    waiting.expect(&["pending UNKNOWN_KIND"]).await;
    kind.install().await;
    waiting.expect(&["snapshot", "live LOADED", "synced"]).await;
    let mut plain = gateway.synced(kind.wire()).await;
    kind.create("a").await;
    plain.expect(&["added a"]).await;

    kind.uninstall().await;
    assert_eq!(changes(plain.until("pending UNKNOWN_KIND").await), ["deleted a"]);
    assert_eq!(reason(&gateway.watch_error(watching(kind.wire())).await), "NotFound UNKNOWN_KIND");
    kind.install().await;
    plain.expect(&["snapshot", "live LOADED", "synced"]).await;
}

#[tokio::test]
async fn a_dead_aggregated_api_affects_only_its_own_group() {
    let cluster = Cluster::start().await;
    // The Service does not exist, so the apiserver dials nothing.
    let spec = json!({
        "group": "dead.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "insecureSkipTLSVerify": true, "service": { "namespace": "default", "name": "absent" },
    });
    let service = json!({ "metadata": { "name": "v1.dead.example.com" }, "spec": spec });
    cluster.api().create("/apis/apiregistration.k8s.io/v1/apiservices", service).await;
    let gateway = Gateway::start_with(&cluster.kubeconfig(), &[]).await;

    let rejection = async |name| {
        gateway.sdk().list::<RawObject>(Query::resource(name)).await.unwrap_err().reason()
    };
    eventually(async || rejection("things.dead.example.com").await == Reason::UpstreamUnavailable)
        .await;
    gateway
        .watch(resource("things.dead.example.com"))
        .await
        .expect(&["pending UPSTREAM_UNAVAILABLE"])
        .await;
    gateway.watch(resource("deploy")).await.expect(&["snapshot", "synced"]).await;
    assert_eq!(rejection("things.absent.example.com").await, Reason::UnknownKind);
}

#[tokio::test]
async fn a_failed_discovery_is_not_a_kind_going_away() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    kind.create("a").await;
    let gateway = Gateway::start_with(&proxy.kubeconfig, &["--watch-timeout=1s"]).await;
    let mut watch = gateway.synced(kind.wire()).await;

    proxy.set(|uri| Action::Fail(if uri.contains("mice") { 404 } else { 500 }));
    let watches = proxy.requests("mice?watch").len();
    eventually(async || proxy.requests("mice?watch").len() > watches + 2).await;
    proxy.set(|_| Action::Forward);
    watch.expect(&["stale UPSTREAM_UNAVAILABLE", "live LOADED"]).await;
}
