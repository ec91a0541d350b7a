//! Kubernetes' own programs, unmodified. Helm, Go and Python have their tests in `deploy/` and `sdk/`.

use std::process::Command;

use super::*;

/// Runs `watchgate kubeconfig` on this one, and returns the path of what it prints.
async fn kubeconfig_for(cluster: &Cluster, gateway: &Gateway, own: &str) -> String {
    let mut print = watchgate();
    print.args([
        "kubeconfig",
        "--server",
        &gateway.kube_url(),
        "--ca",
        &cluster.scratch.path("ca.crt"),
    ]);
    print.args(["--kubeconfig", own]);
    cluster.scratch.write(&unique("kubeconfig"), run(print).await.out)
}

fn program(name: &str, kubeconfig: &str, arguments: &str) -> Command {
    let mut program = command(tool(name));
    program.args(["--kubeconfig", kubeconfig]).args(arguments.split(' '));
    program
}

#[tokio::test]
async fn the_control_plane_runs_a_deployment_and_a_second_manager_costs_no_watch() {
    let cluster = Cluster::start().await;
    let (api, gateway) =
        (cluster.api(), Gateway::start_kube(&cluster, &cluster.kubeconfig(), &[]).await);
    let kubeconfig = kubeconfig_for(&cluster, &gateway, &cluster.kubeconfig()).await;
    let start = |name, flags: &str| {
        let mut component =
            program(name, &kubeconfig, &format!("--secure-port=0 --leader-elect=false {flags}"));
        Process::spawn(&mut component, cluster.scratch.path(&unique(name)))
    };
    let manager =
        format!("--kube-api-qps=200 --flex-volume-plugin-dir={}", cluster.scratch.path("plugins"));
    let _running = [start("kube-controller-manager", &manager), start("kube-scheduler", "--v=1")];

    let status = json!({ "allocatable": { "pods": "10" } });
    api.create("/api/v1/nodes", json!({ "metadata": { "name": "node" }, "status": status })).await;
    // No kubelet reports the Node ready, or stops a Pod.
    let pod = json!({ "containers": [{ "name": "web", "image": "web" }], "tolerations": [{ "operator": "Exists" }], "terminationGracePeriodSeconds": 0 });
    let labels = json!({ "app": "web" });
    let spec = json!({ "replicas": 2, "selector": { "matchLabels": labels }, "template": { "metadata": { "labels": labels }, "spec": pod } });
    let deployments = "/apis/apps/v1/namespaces/default/deployments";
    api.create(deployments, json!({ "metadata": { "name": "web" }, "spec": spec })).await;
    eventually(async || {
        truth(&api, "/api/v1/pods?fieldSelector=spec.nodeName%3Dnode").await.len() == 2
    })
    .await;
    api.delete(&format!("{deployments}/web")).await;
    for all in ["/apis/apps/v1/replicasets", "/api/v1/pods"] {
        eventually(async || truth(&api, all).await.is_empty()).await;
    }

    let watches =
        async |rpc: &str| gateway.metric("watchgate_streams", &[&format!("rpc=\"{rpc}\"")]).await;
    let upstream = async || api.metric("apiserver_longrunning_requests", &["verb=\"WATCH\""]).await;
    let (with_one, upstream_with_one) = (watches("RestWatch").await, upstream().await);
    let second = start("kube-controller-manager", &manager);
    let is_synced =
        |line: &str| line.contains("Caches are synced") && line.contains("garbage collector");
    eventually(async || second.log().lines().filter(|line| is_synced(line)).count() >= 2).await;
    eventually(async || {
        watches("RestWatch").await >= with_one + 50.0 && watches("RestPass").await == 0.0
    })
    .await;
    eventually(async || upstream().await == upstream_with_one).await;
    let bodies = ["body=\"protobuf\"", "resource=\"v1/pods\""];
    assert_eq!(gateway.metric("watchgate_informers", &bodies).await, 1.0);
}

#[tokio::test]
async fn kubectl_applies_gets_watches_waits_and_asks() {
    let (cluster, (gateway, ..)) = (Cluster::shared(), start(&[]).await);
    let (namespace, (account, token)) = (api().new_namespace().await, api().new_account().await);
    api()
        .grant(
            &account,
            &namespace,
            json!({ "apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"] }),
        )
        .await;
    let own = cluster.kubeconfig_with(&cluster.url(), json!({ "token": token }), &namespace);
    let (kubeconfig, home) = (kubeconfig_for(cluster, &gateway, &own).await, Scratch::default());
    let kubectl = |line: &str| {
        program("kubectl", &kubeconfig, &format!("{line} --cache-dir={}", home.path("cache")))
    };
    let apply = async |value: &str| {
        let object = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "a" }, "data": { "v": value } });
        run(kubectl(&format!(
            "apply --validate=false -f {}",
            home.write("a.json", object.to_string())
        )))
        .await
        .out
    };
    assert_eq!(apply("1").await, "configmap/a created\n");
    assert!(run(kubectl("get cm")).await.out.starts_with("NAME   DATA   AGE\na "));
    let mut table = Running::start(kubectl("get cm --watch --no-headers --output-watch-events"));
    let mut values = Running::start(kubectl(r#"get cm --watch -o jsonpath={.data.v}{"\n"}"#));
    assert!(table.line().await.starts_with("ADDED") && values.line().await == "1");

    let waiting = run(kubectl("wait cm/a --for=jsonpath={.data.v}=2"));
    let (waited, applied) = tokio::join!(waiting, async {
        eventually(async || {
            gateway.metric("watchgate_streams", &["rpc=\"RestWatch\""]).await == 2.0
        })
        .await;
        apply("2").await
    });
    assert_eq!([waited.out, applied], ["configmap/a condition met\n", "configmap/a configured\n"]);
    assert!(table.line().await.starts_with("MODIFIED") && values.line().await == "2");
    for (resource, answer) in [("configmaps", "yes\n"), ("secrets", "no\n")] {
        assert_eq!(run(kubectl(&format!("auth can-i list {resource}"))).await.out, answer);
    }

    let mut status = cli(
        &gateway,
        &format!("status --ca {} --token {}", cluster.scratch.path("ca.crt"), cluster.admin_token),
    );
    status.args(["--kubeconfig", &cluster.kubeconfig()]);
    let status = run(status).await.out;
    let rows = Vec::from_iter(
        status.split("Kubernetes API requests:\n").nth(1).unwrap().split_whitespace(),
    );
    assert!(
        rows.starts_with(&["RESULT", "REASON", "COUNT", "hit", "-"])
            && rows.contains(&"MEDIA_TYPE"),
        "{status}"
    );
}

#[tokio::test]
async fn a_kubeconfig_is_printed_only_if_it_can_work() {
    let (cluster, scratch) = (Cluster::shared(), Scratch::default());
    let Identity { certificate, key } = cluster.authority.client("admin", "system:masters");
    let user = json!({ "client-certificate": scratch.write("crt", &certificate), "client-key": scratch.write("key", &key) });
    let own = cluster.kubeconfig_with(&cluster.url(), user, "");
    let print = async |flags: &str| {
        let mut print = watchgate();
        print.arg("kubeconfig").args(flags.split(' ')).env("KUBECONFIG", &own);
        run(print).await
    };
    let printed: Value =
        serde_saphyr::from_str(&print("-s [::1]:6443 --service-account -n on").await.out).unwrap();
    assert_eq!(printed["clusters"][0]["cluster"], json!({ "server": "https://[::1]:6443" }));
    assert_eq!(printed["contexts"][0]["context"]["namespace"], "on");
    assert_eq!(
        printed["users"][0]["user"],
        json!({ "tokenFile": "/var/run/secrets/kubernetes.io/serviceaccount/token" })
    );
    for (flags, cause) in [
        ("-s localhost:1".into(), "has no token"),
        ("-s http://localhost:1".into(), "expected HOST:PORT"),
        ("-s localhost".into(), "expected HOST:PORT"),
        ("-s :1".into(), "expected HOST:PORT"),
        ("-s localhost:99999".into(), "expected HOST:PORT"),
        (format!("-s localhost:1 --service-account --ca {own}"), "holds no certificate"),
        (
            format!(
                "-s localhost:1 --service-account --ca {}",
                scratch.write("both", certificate + &key)
            ),
            "holds a private key",
        ),
    ] {
        let output = print(&flags).await;
        assert!(output.out.is_empty() && output.err.contains(cause), "{flags}: {output:?}");
    }
}
