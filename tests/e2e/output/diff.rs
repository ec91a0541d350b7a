//! `watch -o diff` and `--watch-only`.

use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Judge, words};
use crate::support::*;

/// Starts a watch, and waits until it has passed the objects that exist.
async fn synced(judge: &Judge, line: &str) -> Running {
    let mut watch = Running::start(judge.watchgate(line));
    let mut notices = BufReader::new(watch.child.stderr.take().unwrap()).lines();
    let notice = soon(notices.next_line()).await.unwrap().unwrap();
    assert!(notice.starts_with("Watching for changes"), "{notice}");
    watch
}

#[tokio::test]
async fn a_diff_says_what_changed_when_and_by_whom() {
    let judge = Judge::start().await;
    let kubectl = async |line: &str| {
        let output = judge.kubectl(line).await;
        assert_eq!(output.code, Some(0), "{output:?}");
    };
    let apply_secret = async |password: &str| {
        let annotations = json!({ "example.com/copy": format!("a\n{password}") });
        let secret = json!({
            "apiVersion": "v1", "kind": "Secret", "stringData": { "password": password },
            "metadata": { "name": "s", "annotations": annotations },
        });
        let file = judge.cache.write("secret.json", secret.to_string());
        kubectl(&format!("apply --validate=false -f {file}")).await;
    };
    tokio::join!(kubectl("create deploy web --image web:1"), apply_secret("hunter2"));
    let (mut diff, mut changes) = tokio::join!(
        synced(&judge, "watch deploy,secrets -o diff"),
        synced(&judge, "watch deploy,secrets --watch-only")
    );
    let mut expect = async |heading: &str, fields: &[&str]| {
        let line = diff.line().await.replace(&judge.namespace, "NS");
        let (time, rest) = line.split_once(' ').unwrap();
        assert!(humantime::parse_rfc3339(time).unwrap().elapsed().unwrap().as_secs() < 60);
        assert_eq!(rest, heading);
        for field in fields {
            assert_eq!(diff.line().await.trim_start(), *field);
        }
    };

    kubectl("scale deploy/web --replicas 3").await;
    let replicas = ["- .spec.replicas: 1", "+ .spec.replicas: 3"];
    expect("MODIFIED deployment.apps/web in NS by kubectl (scale)", &replicas).await;
    assert_eq!(words(&changes.line().await)[..3], ["EVENT", "NAME", "READY"]);
    assert_eq!(words(&changes.line().await)[..3], ["MODIFIED", "deployment.apps/web", "0/3"]);

    kubectl("set image deploy/web web=web:2").await;
    let image = r#".spec.template.spec.containers[?(@.name=="web")].image"#;
    let images = [&*format!(r#"- {image}: "web:1""#), &format!(r#"+ {image}: "web:2""#)];
    expect("MODIFIED deployment.apps/web in NS by kubectl-set", &images).await;

    // These come within one second, so the times in managedFields do not tell them apart.
    let path = format!("/apis/apps/v1/namespaces/{}/deployments/web", judge.namespace);
    let writes = [
        ("ann", json!({ "a": "1" })),
        ("bob", json!({ "b": "1" })),
        ("ann", json!({ "a": "2" })),
        ("eve", json!({ "b": null })),
    ];
    for (manager, labels) in writes {
        let patch = json!({ "metadata": { "labels": labels } });
        api().patch(&format!("{path}?fieldManager={manager}"), patch).await;
    }
    let heading = "MODIFIED deployment.apps/web in NS";
    expect(&format!("{heading} by ann"), &[r#"+ .metadata.labels.a: "1""#]).await;
    expect(&format!("{heading} by bob"), &[r#"+ .metadata.labels.b: "1""#]).await;
    let replaced = [r#"- .metadata.labels.a: "1""#, r#"+ .metadata.labels.a: "2""#];
    expect(&format!("{heading} by ann"), &replaced).await;
    expect(heading, &[r#"- .metadata.labels.b: "1""#]).await;

    apply_secret("swordfish").await;
    let masked = [
        r"- .metadata.annotations.example\.com/copy: ***",
        r"+ .metadata.annotations.example\.com/copy: ***",
        "- .data.password: ***",
        "+ .data.password: ***",
    ];
    expect("MODIFIED secret/s in NS by kubectl-client-side-apply", &masked).await;
    api().delete(&format!("/api/v1/namespaces/{}/secrets/s", judge.namespace)).await;
    expect("DELETED secret/s in NS", &[]).await;
    apply_secret("again").await;
    expect("ADDED secret/s in NS by kubectl-client-side-apply", &[]).await;
    apply_secret("last").await;
    expect("MODIFIED secret/s in NS by kubectl-client-side-apply", &masked).await;

    // The history gives the same, and the watch goes on from there.
    let mut late =
        Running::start(judge.watchgate("watch deploy,secrets -n kube-public -o diff --since 1h"));
    let mut notices = BufReader::new(late.child.stderr.take().unwrap()).lines();
    let notice = soon(notices.next_line()).await.unwrap().unwrap();
    assert!(notice.starts_with("The gateway's history starts at 20"), "{notice}");
    let mut lines = vec![late.line().await];
    kubectl("scale deploy/web --replicas 4").await;
    while !lines[lines.len() - 1].ends_with("replicas: 4") {
        lines.push(late.line().await);
    }
    let events = lines.iter().filter_map(|line| line.split(' ').nth(1).filter(|it| !it.is_empty()));
    let expected = [&["MODIFIED"; 7][..], &["DELETED", "ADDED", "MODIFIED", "MODIFIED"]].concat();
    assert_eq!(Vec::from_iter(events), expected, "{lines:#?}");
    let added = lines.iter().position(|line| line.contains("ADDED")).unwrap();
    assert!(lines[added + 1].contains("MODIFIED"), "{lines:#?}");
    assert_eq!(lines[1..3], replicas.map(|field| format!("  {field}")));
    assert!(lines[lines.len() - 2].ends_with("replicas: 3") && !lines.concat().contains("c3dvcm"));
}
