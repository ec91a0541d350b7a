//! `watchgate get`, `watch` and `wait`.

use crate::support::*;

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

#[tokio::test]
async fn get_has_kubectl_s_habits() {
    let ((gateway, kind), namespace) = (setup(&[]).await, api().new_namespace().await);
    let tricky = json!({ "texts": ["true", "007", "on", "1e3", "", "a: b", "two\nlines\n\n"], "big": i64::MAX });
    let a = kind.create_with("a", json!({ "app": "web" }), tricky).await;
    kind.create(&format!("{namespace}/b")).await;
    let get = async |line: &str| {
        run(cli(&gateway, &format!("get {}", line.replace("MICE", &kind.resource())))).await
    };
    let (name_a, name_b) =
        (format!("mouse.{}/a\n", kind.group), format!("mouse.{}/b\n", kind.group));

    let cluster = Cluster::shared();
    let in_context = cluster.kubeconfig_with(&cluster.url(), json!({}), &namespace);
    assert_eq!(get("MICE -o name").await.out, name_a);
    assert_eq!(get(&format!("MICE -oname --kubeconfig {in_context}")).await.out, name_b);
    assert_eq!(get(&format!("MICE b -o name -n {namespace}")).await.out, name_b);
    assert_eq!(get("MICE -A -l app=web -o name").await.out, name_a);
    let table = get("MICE -A").await.out;
    assert_eq!(
        words(table.lines().next().unwrap()),
        ["NAMESPACE", "NAME", "STATUS", "AGE", "VERSION"]
    );
    assert_eq!(table.lines().count(), 3);

    let parse = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    assert_eq!(parse(get("MICE/a -o json").await.out), a);
    assert_eq!(parse(get("MICE -o json").await.out)["items"], json!([a]));
    let (scratch, mut kubectl) = (Scratch::default(), command(tool("kubectl")));
    let yaml = scratch.write("a.yaml", get("MICE/a -o yaml").await.out);
    kubectl.args([
        "--kubeconfig",
        &in_context,
        "patch",
        "--local",
        "--type=merge",
        "-p={}",
        "-ojson",
        "-f",
        &yaml,
    ]);
    assert_eq!(parse(run(kubectl).await.out)["spec"], a["spec"]);

    let missing = get("MICE/nobody").await;
    assert!(
        missing.code == Some(1)
            && missing.out.is_empty()
            && missing.err.contains("\"nobody\" not found")
    );
}

#[tokio::test]
async fn names_cannot_steer_the_terminal() {
    let (gateway, label) = (Gateway::start(&[]).await, unique("l"));
    let role =
        json!({ "metadata": { "name": format!("\u{1b}[2J{label}"), "labels": { &label: "" } } });
    api().create("/apis/rbac.authorization.k8s.io/v1/clusterroles", role).await;
    for format in ["table", "name", "json", "yaml"] {
        let out = run(cli(&gateway, &format!("get clusterroles -l {label} -o {format}"))).await.out;
        assert!(out.contains("[2J") && !out.contains('\u{1b}'), "{out}");
    }
}

#[tokio::test]
async fn watch_prints_live_and_ends_quietly_when_its_pipe_closes() {
    let (gateway, kind) = setup(&[]).await;
    kind.create("a").await;
    let mut table = Running::start(cli(&gateway, &format!("watch {}", kind.resource())));
    let mut json = Running::start(cli(&gateway, &format!("watch {}/a -o json", kind.resource())));
    assert_eq!(words(&table.line().await)[..2], ["EVENT", "NAME"]);
    assert_eq!(words(&table.line().await)[..2], ["ADDED", "a"]);
    assert_eq!(json.document().await["type"], "ADDED");
    let edited = kind.edit("a").await;
    assert_eq!(words(&table.line().await)[..2], ["MODIFIED", "a"]);
    assert_eq!(json.document().await, json!({ "type": "MODIFIED", "object": edited }));

    drop(table.lines);
    let output = soon(table.child.wait_with_output()).await.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[tokio::test]
async fn watch_exits_non_zero_when_it_gives_up() {
    let mut gateway = Gateway::start(&[]).await;
    let unknown = run(cli(&gateway, "watch podz")).await;
    assert!(unknown.code == Some(1) && unknown.err.contains("did you mean pods"), "{unknown:?}");

    let mut abandoned = Running::start(cli(&gateway, "watch ns/default --retry-timeout 1s"));
    abandoned.line().await;
    gateway.kill();
    let output = soon(abandoned.child.wait_with_output()).await.unwrap();
    assert!(
        output.status.code() == Some(1)
            && String::from_utf8_lossy(&output.stderr).contains("gave up")
    );
}

#[tokio::test]
async fn wait_ends_on_its_goal_or_its_timeout() {
    let (gateway, namespace) = (Gateway::start(&[]).await, api().new_namespace().await);
    let wait = async |line: &str| run(cli(&gateway, &format!("wait -n {namespace} {line}"))).await;
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    assert_eq!(wait("pod/a --for delete --timeout 0").await.code, Some(0));
    let late = wait("pod/a --for create --timeout 100ms").await;
    assert!(late.code == Some(1) && late.err.contains("timed out"), "{late:?}");

    let (ready, ()) = tokio::join!(wait("pod a --for=condition=ready"), async {
        let spec = json!({ "containers": [{ "name": "c", "image": "i" }] });
        api()
            .create(
                &pods,
                json!({ "metadata": { "name": "a", "labels": { "x": "y" } }, "spec": spec }),
            )
            .await;
        let status =
            json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
        api().patch(&format!("{pods}/a/status"), json!({ "status": status })).await;
    });
    assert_eq!(ready.out, "pod/a condition met\n");
    assert_eq!(wait("pods -l x=y --for jsonpath={.status.phase}=Running").await.code, Some(0));
    assert_eq!(wait("pods -l x=y --for delete --timeout 100ms").await.code, Some(1));
    let (api, path) = (api(), format!("{pods}/a"));
    assert_eq!(tokio::join!(wait("pod/a --for delete"), api.delete(&path)).0.code, Some(0));
}
