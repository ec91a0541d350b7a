//! `watchgate wait`: its goals with kubectl as the judge, and what it does beyond kubectl.

use futures::{StreamExt, stream};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

const MET: &[&str] = &[
    "create",
    "condition=ready",
    "condition=Failed=false",
    "condition=ÉTÉ",
    r"jsonpath={.spec.tags['a\.io/b']}=x",
    r"jsonpath=spec.tags.a\.io/b='x'",
    "jsonpath={spec['tags.c']}=y",
    "jsonpath={.spec.hosts[].ip}=x",
    "jsonpath={.spec.hosts[-1].ip}=[::1]",
    r#"jsonpath={.spec.hosts[?(@.ip=="x")].disk}=disk[0]"#,
    "jsonpath={..disk}=disk[0]",
    "jsonpath={.spec.braces}={a}",
    "jsonpath={.spec.base64}=YQ==",
    "jsonpath={.spec.padded}=p",
    "jsonpath={.spec.large}=1.2345675e+06",
    "jsonpath={.spec.on}=true",
    "jsonpath={.spec.null}=<nil>",
    "jsonpath={.spec.null}",
    "jsonpath={.spec.hosts}",
];

const UNMET: &[&str] = &[
    "delete",
    "condition=Failed",
    "condition=Old",
    "condition=Absent=false",
    "jsonpath={.spec.hosts[].ip}=[::1]",
    "jsonpath={.spec.hosts[*].ip}=x",
    "jsonpath={.spec.hosts[2].ip}",
    r"jsonpath={.spec.tags\.c}=y",
    "jsonpath={.spec.on}=True",
    "jsonpath={.spec.absent}",
];

#[tokio::test]
async fn goals_are_met_when_kubectl_says_so() {
    let (gateway, kind) = setup(&[]).await;
    let mut version = Kind::version("v1", json!({}));
    version["schema"]["openAPIV3Schema"]["x-kubernetes-preserve-unknown-fields"] = true.into();
    kind.set_versions(json!([version])).await;
    let spec = json!({
        "tags": { "a.io/b": "x", "c": "y" },
        "hosts": [{ "ip": "x", "disk": "disk[0]" }, { "ip": "[::1]" }],
        "braces": "{a}", "base64": "YQ==", "padded": " p\n", "large": 1234567.5,
        "on": true, "null": null,
    });
    kind.create_with("a", json!({}), spec).await;
    let status = json!({ "status": { "conditions": [
        { "type": "Ready", "status": "True" },
        { "type": "Failed", "status": "False" },
        { "type": "été", "status": "True" },
        { "type": "Old", "status": "True", "observedGeneration": 0 },
    ]}});
    // The apiserver drops the status until it has taken up the new schema.
    eventually(async || kind.patch("a", status.clone()).await["status"].is_object()).await;

    let line = format!("wait {}/a -n default --timeout 0 --for", kind.resource());
    let kubeconfig = Cluster::shared().kubeconfig();
    let compare = async |goal: &&str| {
        let (mut ours, mut kubectl) = (cli(&gateway, &line), command(tool("kubectl")));
        // Given no time, kubectl does not even look for an object that is to be created.
        let timeout = if *goal == "create" { "--timeout=-1s" } else { "--timeout=0" };
        kubectl.args(["--kubeconfig", &kubeconfig]).args(line.split(' ')).args([goal, timeout]);
        ours.arg(goal);
        let (ours, judged) = tokio::join!(run(ours), run(kubectl));
        assert_eq!(judged.code == Some(0), MET.contains(goal), "{goal}: {judged:?}");
        assert_eq!((ours.code, &ours.out), (judged.code, &judged.out), "{goal}: {ours:?}");
    };
    stream::iter(MET.iter().chain(UNMET)).for_each_concurrent(4, compare).await;
}

#[tokio::test]
async fn a_selector_follows_a_kind_and_objects_that_come_later_or_are_replaced() {
    let (gateway, kind) = (Gateway::start(&[]).await, Kind::new(&api()));
    let wait = |flags: &str| cli(&gateway, &format!("wait {} -l app {flags}", kind.resource()));
    let goals = "--for jsonpath={.spec.up}=true --for jsonpath={.spec.v}!=1";
    let create = async |name: &str, up: bool, v: u8| {
        kind.create_with(name, json!({ "app": "web" }), json!({ "up": up, "v": v })).await
    };
    let met = |name: &str| format!("mouse.{}/{name} condition met", kind.group);

    assert_eq!(run(wait("--for delete")).await.code, Some(1));
    let mut waiting = Running::start(wait(&format!("{goals} --timeout -1s")));
    let mut notices = BufReader::new(waiting.child.stderr.take().unwrap()).lines();
    assert!(soon(notices.next_line()).await.unwrap().unwrap().contains(&kind.resource()));
    kind.install().await;
    eventually(async || kind.upstream_watches().await == 1).await;
    let none = run(wait(&format!("{goals} --timeout 0"))).await;
    assert!(none.code == Some(1) && none.err.contains("no objects match"), "{none:?}");

    create("b", false, 1).await;
    eventually(async || {
        let unmet = run(wait(&format!("{goals} --timeout 0"))).await;
        unmet.err.ends_with("/b (.spec.up is false; .spec.v is 1)\n")
    })
    .await;
    create("a", true, 2).await;
    assert_eq!(waiting.line().await, met("a"));

    // As a StatefulSet does it: the replacement comes after the deletion.
    kind.delete("b").await;
    create("c", false, 2).await;
    create("a2", true, 2).await;
    assert_eq!(waiting.line().await, met("a2"));

    // An object that only leaves the selector is still waited for, as kubectl does.
    kind.label("c", json!({ "app": null })).await;
    create("d", false, 2).await;
    kind.patch("c", json!({ "spec": { "up": true } })).await;
    assert_eq!(waiting.line().await, met("c"));

    kind.delete("d").await;
    assert!(soon(waiting.child.wait()).await.unwrap().success());
}
