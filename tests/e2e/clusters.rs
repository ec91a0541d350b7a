//! A client command reads the cluster that its user means, or says that it may not.

use std::process::Command;

use futures::future::join_all;

use crate::{
    authorization::{AUTH, rule},
    kubeconfigs::second_cluster,
    support::*,
};

async fn uid(cluster: &Cluster) -> String {
    let namespace = cluster.api().get("/api/v1/namespaces/kube-system").await;
    namespace["metadata"]["uid"].as_str().unwrap().into()
}

/// A kubeconfig with a cluster, a user and a context for each name. The first is the current one.
fn kubeconfig(contexts: &[(&str, &Cluster, &str, &str)]) -> String {
    let (mut clusters, mut users, mut named) = (Vec::new(), Vec::new(), Vec::new());
    for (name, cluster, url, token) in contexts {
        let ca = cluster.scratch.path("ca.crt");
        let cluster = json!({ "server": url, "certificate-authority": ca });
        clusters.push(json!({ "name": name, "cluster": cluster }));
        users.push(json!({ "name": name, "user": { "token": token } }));
        named.push(json!({ "name": name, "context": { "cluster": name, "user": name } }));
    }
    let file = json!({
        "clusters": clusters, "users": users, "contexts": named, "current-context": contexts[0].0,
    });
    Cluster::shared().scratch.write(&unique("kubeconfig"), file.to_string())
}

fn with_kubeconfig(kubeconfig: &str, line: &str) -> Command {
    let mut command = watchgate();
    command.args(line.split(' ')).env("KUBECONFIG", kubeconfig);
    command
}

#[tokio::test]
async fn every_command_works_with_no_gateway() {
    let (staging, prod, api) = (Cluster::shared(), second_cluster(), second_cluster().api());
    let (account, token) = api.new_account().await;
    api.grant(&account, "default", rule("", "configmaps", &["list", "watch"])).await;
    let path = "/api/v1/namespaces/default/configmaps";
    api.create(path, json!({ "metadata": { "name": "only-in-prod" } })).await;
    let file = kubeconfig(&[
        ("staging", staging, &staging.url(), &staging.admin_token),
        ("prod", prod, &prod.url(), &token),
        ("down", prod, &format!("https://127.0.0.1:{}", free_port()), &token),
    ]);
    let command = |line: &str| with_kubeconfig(&file, line);

    for line in ["get cm/only-in-prod", "wait cm/only-in-prod --for create"] {
        let output = run(command(&format!("{line} --context prod"))).await;
        assert!(output.code == Some(0) && output.out.contains("only-in-prod"), "{output:?}");
    }
    for line in ["watch cm -o name --context prod", "track cm/only-in-prod --context prod"] {
        assert!(Running::start(command(line)).line().await.contains("only-in-prod"));
    }

    // The flag outranks the variable.
    let mut status = command("status --direct -o json");
    status.env("WATCHGATE_SERVER", format!("127.0.0.1:{}", free_port()));
    let status: Value = serde_json::from_str(&run(status).await.out).unwrap();
    assert_eq!(status["cluster"], "staging");
    assert_eq!(status["apiserver"], staging.url());
    assert_eq!(status["clusterUid"], uid(staging).await);

    let failures = [
        ("get cm/only-in-prod --direct", 1, "not found"),
        ("get cm --context typo", 1, r#"no context "typo""#),
        ("get cm --context down", 1, "Connection refused"),
        ("watch cm --context down", 1, "Connection refused"),
        ("get secrets --context prod", 1, "secrets"),
        ("get cm --direct --server 127.0.0.1:1", 2, "cannot go with --server"),
        ("get cm --direct --token a", 2, "cannot go with --token"),
    ];
    let outputs = join_all(failures.map(|(line, ..)| run(command(line)))).await;
    for ((line, code, cause), output) in failures.into_iter().zip(outputs) {
        assert!(output.code == Some(code) && output.err.contains(cause), "{line}: {output:?}");
    }
}

#[tokio::test]
async fn a_context_beside_a_server_warns_unless_they_are_one_cluster() {
    let (staging, prod) = (Cluster::shared(), second_cluster());
    let (account, token) = api().new_account().await;
    api().grant(&account, "default", rule("", "configmaps", &["list", "watch"])).await;
    let alias = format!("https://localhost:{}", staging.port);
    let file = kubeconfig(&[
        ("staging", staging, &staging.url(), &staging.admin_token),
        ("alias", staging, &alias, &staging.admin_token),
        ("tenant", staging, &staging.url(), &token),
        ("tenant-alias", staging, &alias, &token),
        ("prod", prod, &prod.url(), &prod.admin_token),
    ]);
    let gateway = Gateway::start_with(&file, &[AUTH]).await;
    let get = async |token: &str, context: &str| {
        let line = format!("get cm -n default -o name --token {token} --context {context}");
        run(with_kubeconfig(&file, &format!("{line} --server {}", gateway.address))).await
    };
    // The account may not read the status, nor the namespace kube-system.
    for (token, context, warning) in [
        (&token, "alias", ""),
        (&token, "tenant", ""),
        (&token, "tenant-alias", "cannot tell whether"),
        (&token, "prod", r#"serves another cluster, not the cluster of the context "prod""#),
        (&staging.admin_token, "prod", r#"serves "staging", not"#),
    ] {
        let Output { code, err, .. } = get(token, context).await;
        assert_eq!((code, err.is_empty()), (Some(0), warning.is_empty()), "{context}: {err}");
        assert!(err.contains(warning), "{context}: {err}");
    }
    let typo = get(&token, "typo").await;
    assert!(typo.code == Some(1) && typo.err.contains("no context"), "{typo:?}");
}

#[tokio::test]
async fn replicas_must_serve_one_cluster() {
    let prod = second_cluster().kubeconfig();
    let (a, b, other) = tokio::join!(
        Gateway::start(&[]),
        Gateway::start(&[]),
        Gateway::start_with(&prod, &["--cluster-name=prod"]),
    );
    let get = async |second: &str| {
        run(cli(&a, &format!("get ns/default --server {} --server {second}", a.address))).await
    };
    for second in [&b.address, &format!("127.0.0.1:{}", free_port())] {
        let output = get(second).await;
        assert!(output.code == Some(0) && output.err.is_empty(), "{output:?}");
    }
    let mixed = get(&other.address).await;
    let named = format!("{} serves prod (UID {})", other.address, uid(second_cluster()).await);
    assert!(
        mixed.code == Some(1) && mixed.out.is_empty() && mixed.err.contains(&named),
        "{mixed:?}"
    );

    // The other replica is down at the start, and up when the first one goes.
    let late = Relay::to(free_port()).await;
    let line = format!("watch ns/default -o name --server {},{}", a.address, late.address());
    let mut watch = Running::start(cli(&a, &line));
    watch.line().await;
    late.retarget(other.port());
    drop(a);
    let ended = soon(watch.child.wait_with_output()).await.unwrap();
    let error = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.code() == Some(1) && error.contains("different clusters"), "{error}");
}

#[tokio::test]
async fn a_slow_apiserver_neither_holds_up_the_status_nor_is_asked_twice() {
    let proxy = Proxy::http2_to(Cluster::shared()).await;
    let answer = tokio_util::sync::CancellationToken::new();
    let held = answer.clone();
    proxy.set(move |path| match path.contains("kube-system") {
        true => Action::ForwardAfter(held.clone()),
        false => Action::Forward,
    });
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let client = gateway.sdk();
    let reported = async || client.status().await.unwrap().cluster.unwrap().uid;
    assert_eq!(join_all((0..10).map(|_| reported())).await, [""; 10]);
    assert_eq!(proxy.requests("kube-system").len(), 1);
    answer.cancel();
    let uid = uid(Cluster::shared()).await;
    eventually(async || reported().await == uid).await;
}
