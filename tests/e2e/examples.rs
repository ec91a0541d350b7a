//! The Rust SDK's runnable examples.

use std::{path::Path, process::Command};

use crate::support::*;

fn example(name: &str, gateway: &Gateway) -> Command {
    let mut example =
        command(Path::new(watchgate().get_program()).with_file_name("examples").join(name));
    example
        .env("WATCHGATE_SERVER", &gateway.address)
        .env("KUBECONFIG", Cluster::shared().kubeconfig());
    example
}

#[tokio::test]
async fn the_reloader_restamps_a_deployment_when_its_sources_change() {
    let (gateway, api, namespace) = (Gateway::start(&[]).await, api(), api().new_namespace().await);
    let (core, deployments) = (
        format!("/api/v1/namespaces/{namespace}"),
        format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
    );
    let container = json!({ "name": "c", "image": "i", "envFrom": [{ "configMapRef": { "name": "settings" } }] });
    let pod = json!({ "containers": [container], "volumes": [{ "name": "v", "secret": { "secretName": "tls" } }] });
    let labels = json!({ "app": "web" });
    let spec = json!({ "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": pod } });
    api.create(
        &deployments,
        json!({ "metadata": { "name": "web", "labels": { "reload": "true" } }, "spec": spec }),
    )
    .await;
    let _reloader = Running::start(example("reloader", &gateway));

    let mut stamp = Value::Null;
    let mut restamped = async || {
        let current = async || {
            api.get(&format!("{deployments}/web")).await["spec"]["template"]["metadata"]["annotations"]["config-hash"].clone()
        };
        eventually(async || current().await != stamp).await;
        stamp = current().await;
    };
    restamped().await;
    api.create(
        &format!("{core}/configmaps"),
        json!({ "metadata": { "name": "settings" }, "data": { "k": "1" } }),
    )
    .await;
    restamped().await;
    api.create(
        &format!("{core}/secrets"),
        json!({ "metadata": { "name": "tls" }, "stringData": { "k": "1" } }),
    )
    .await;
    restamped().await;
    api.patch(&format!("{core}/configmaps/settings"), json!({ "data": { "k": "2" } })).await;
    restamped().await;
}

#[test]
fn the_reloader_has_at_most_fifteen_lines_of_wiring() {
    let source = include_str!("../../client/examples/reloader.rs");
    let wiring =
        source.split_once("// Wiring.").unwrap().1.split_once("// Business logic.").unwrap().0;
    assert!(wiring.lines().filter(|line| !line.is_empty()).count() <= 15, "{wiring}");
}

#[tokio::test]
async fn the_syncer_follows_the_kinds_in_its_config() {
    let (api, namespace) = (api(), api().new_namespace().await);
    let ((gateway, first), second) = tokio::join!(setup(&[]), Kind::installed(&api));
    tokio::join!(first.create("a"), first.create("b"), second.create("c"));
    let configs = format!("/api/v1/namespaces/{namespace}/configmaps");
    api.create(
        &configs,
        json!({ "metadata": { "name": "sync" }, "data": { "kinds": first.resource() } }),
    )
    .await;
    let mut syncer = example("syncer", &gateway);
    let probe = format!("127.0.0.1:{}", free_port());
    syncer.args([&namespace, "sync"]).env("PROBE_ADDRESS", &probe);
    let mut syncer = Running::start(syncer);
    let mut counts = async |kind: &Kind, count: usize| {
        while syncer.line().await != format!("{{{:?}: {count}}}", kind.resource()) {}
    };
    counts(&first, 2).await;
    first.delete("a").await;
    counts(&first, 1).await;
    api.patch(&format!("{configs}/sync"), json!({ "data": { "kinds": second.resource() } })).await;
    counts(&second, 1).await;

    let mut config = kube::Config::new(format!("http://{probe}").parse().unwrap());
    config.default_retry = false;
    let probe = Api(config.try_into().unwrap());
    eventually(async || probe.request("GET", "/", None).await.0 == 200).await;
    drop(gateway);
    eventually(async || probe.request("GET", "/", None).await.0 == 503).await;
}
