//! The built-in kinds.

use std::collections::BTreeMap;

use futures::future::join_all;
use tokio::time::Instant;

use super::{Judge, hours_ago, words};
use crate::{
    authorization::{AUTH, rule},
    support::*,
};

async fn create_objects(namespace: &str) {
    let mut text = include_str!("objects.yaml").replace("RUN", namespace);
    for hours in [100_000, 20_000, 300, 50, 40, 30, 9] {
        text = text.replace(&format!("AGO_{hours}"), &format!("{:?}", hours_ago(hours)));
    }
    let kinds: BTreeMap<String, Vec<Value>> = serde_saphyr::from_str(&text).unwrap();
    let create = async |(kind, mut object): (&String, Value)| {
        let path = format!("/{}", kind.replace("NS", &format!("namespaces/{namespace}")));
        let status = object["status"].clone();
        if kind.ends_with("pods") && object["spec"].is_null() {
            let containers = |statuses: &str| {
                let named = status[statuses].as_array()?.iter();
                Some(Value::from_iter(named.map(|it| json!({ "name": it["name"], "image": "i" }))))
            };
            let main =
                containers("containerStatuses").unwrap_or(json!([{ "name": "a", "image": "i" }]));
            object["spec"] = json!({ "containers": main, "initContainers": containers("initContainerStatuses") });
        }
        let name = key_of(&object);
        api().create(&path, object).await;
        if !status.is_null() {
            api().patch(&format!("{path}/{name}/status"), json!({ "status": status })).await;
        }
    };
    let objects = kinds.iter().flat_map(|(kind, all)| all.iter().map(move |it| (kind, it.clone())));
    join_all(objects.map(create)).await;
    api().delete(&format!("/api/v1/namespaces/{namespace}/pods/deleted")).await;
}

#[tokio::test]
async fn built_in_kinds_print_as_in_kubectl() {
    let judge = Judge::start().await;
    let namespace = &judge.namespace;
    create_objects(namespace).await;
    let file = judge.cache.write("columns", "NAME  KIND\nmetadata.name  {.kind}\n");
    let template = judge.cache.write("template", "{.metadata.name}\n");
    judge
        .assert_same(&[
            "get all",
            "get all -o wide",
            "get all -o name -l app=web",
            "get pvc,events,cm,secrets",
            "get pvc,events -o wide --no-headers",
            "get events.events.k8s.io -o wide",
            &format!("get nodes -l run={namespace}"),
            &format!("get nodes -l run={namespace} -o wide"),
            &format!("get ns/{namespace} pod/new svc/alias"),
            "get pods --show-labels -L app,example.com/tier -L absent",
            "get pods -o json --show-labels",
            "get pods,svc --sort-by {.metadata.name} -o name",
            "get pods -l app=web --sort-by .status.containerStatuses[0].restartCount",
            "get pods -l app=web --sort-by spec.containers[0].resources.requests.memory",
            "get events --sort-by .lastTimestamp",
            "get pods --sort-by .spec",
            "get pods -o custom-columns=N:.metadata.name,Images:spec.containers[*].image,L:{.metadata.labels},X:.x",
            "get events -o custom-columns=A:.firstTimestamp,B:.count --no-headers",
            "get pods -l absent -o custom-columns=NAME:.metadata.name",
            "get pods -o custom-columns=NAME",
            &format!("get pod/new svc/alias -o custom-columns-file={file}"),
            r#"get pods -o jsonpath={range~.items[*]}{.metadata.name}{"\t"}{.status.podIP}{"\n"}{end}"#,
            "get pod new -o=jsonpath={.metadata.labels}",
            "get pods -l absent -o jsonpath={.items}",
            "get pod new -o jsonpath={.spec.containers[5]}",
            "get pod new -o jsonpath=",
            "get pods -l app=web -o jsonpath-as-json={.items[*].spec.containers}",
            &format!("get pod new -o jsonpath-file={template}"),
        ])
        .await;

    // kubectl fails on the first, and reports no objects for the second.
    let sorted = run(judge.watchgate("get sts,deploy --sort-by .status.replicas")).await.out;
    let names = Vec::from_iter(sorted.lines().filter_map(|line| line.split(' ').next()));
    let deployments = ["deployment.apps/down", "deployment.apps/web"];
    assert_eq!(names, [&["NAME", "statefulset.apps/web", "", "NAME"][..], &deployments].concat());
    assert!(run(judge.watchgate("get pods --sort-by .absent")).await.err.contains("no object has"));

    let mut rows = Running::start(judge.watchgate("watch deploy/down pod/web-10 -L app"));
    let mut lines = Vec::new();
    for _ in 0..5 {
        lines.push(words(&rows.line().await).into_iter().take(4).collect::<Vec<_>>().join(" "));
    }
    lines.sort();
    let expected = [
        "",
        "ADDED deployment.apps/down 0/1 0",
        "ADDED pod/web-10 1/2 CrashLoopBackOff",
        "EVENT NAME READY STATUS",
        "EVENT NAME READY UP-TO-DATE",
    ];
    assert_eq!(lines, expected);
    let partial = run(judge.watchgate("get deploy/web --view metadata")).await.out;
    assert!(!partial.contains("READY"), "without a status it would be 0/0: {partial}");
    for node in ["new", "ready", "lost"] {
        api().delete(&format!("/api/v1/nodes/{namespace}-{node}")).await;
    }
}

#[tokio::test]
async fn the_verb_get_is_enough_for_the_caller_and_for_the_gateway() {
    let (api, cluster) = (api(), Cluster::shared());
    let (namespace, (account, token)) = tokio::join!(api.new_namespace(), api.new_account());
    let secret = json!({ "metadata": { "name": "s1" }, "stringData": { "a": "b" } });
    api.create(&format!("/api/v1/namespaces/{namespace}/secrets"), secret).await;
    let mut only_get = rule("", "secrets", &["get"]);
    only_get["resourceNames"] = json!(["s1", "absent", "a b+?"]);
    api.grant(&account, &namespace, only_get).await;
    let kubeconfig = cluster.kubeconfig_with(&cluster.url(), json!({ "token": token }), "");
    let (shared, own) =
        tokio::join!(Gateway::start(&[AUTH]), Gateway::start_with(&kubeconfig, &[]));

    for gateway in [&shared, &own] {
        let get = async |line: &str| {
            let mut command = cli(gateway, &format!("get -n {namespace} {line}"));
            command.env("WATCHGATE_TOKEN", &token);
            run(command).await
        };
        assert_eq!(words(&get("secret s1 --no-headers").await.out)[..3], ["s1", "Opaque", "1"]);
        for line in ["secret absent", "secret s1 -l x=y"] {
            assert!(get(line).await.err.contains("not found"), "{line}");
        }
        let partly = get("secret s1 s2 -o name").await;
        assert!(
            partly.code == Some(1) && partly.out == "secret/s1\n" && partly.err.contains("may not"),
            "{partly:?}"
        );
    }

    // Such reads reach the apiserver, so a caller gets only six of them in 200 ms.
    let (client, began) = (own.sdk(), Instant::now());
    let odd = Query::resource("secrets").namespace(&namespace).name("a b+?");
    let answers = join_all((0..19).map(|_| client.get::<RawObject>(odd.clone()))).await;
    assert!(answers.into_iter().all(|answer| answer.unwrap().object.is_none()));
    assert!(began.elapsed().as_millis() >= 600);
}
