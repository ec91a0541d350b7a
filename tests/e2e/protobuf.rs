//! `ENCODING_PROTOBUF`, with the apiserver's own bytes and selectors as the judge.

use std::collections::BTreeSet;

use futures::future::join_all;
use http::{Request, header::ACCEPT};

use crate::support::*;

/// An object of each built-in kind that a new cluster lacks, with every selectable field set.
const OBJECTS: &str = include_str!("../data/built-in-objects.yaml");

fn in_protobuf(query: pb::Query) -> pb::Query {
    pb::Query { encoding: pb::Encoding::Protobuf.into(), ..query }
}

async fn list(gateway: &Gateway, query: pb::Query) -> Vec<pb::KubeObject> {
    let (mut watch, mut objects) = (gateway.watch(query).await, Vec::new());
    loop {
        match watch.next().await {
            Case::Added(object) => objects.push(object),
            Case::Synced(_) => return objects,
            _ => {}
        }
    }
}

async fn protobuf_at(api: &Api, path: &str) -> Vec<u8> {
    let request = Request::get(path).header(ACCEPT, "application/vnd.kubernetes.protobuf");
    let response = api.0.send(request.body(Vec::new().into()).unwrap()).await.unwrap();
    response.into_body().collect_bytes().await.unwrap().into()
}

/// The path of each group version, with each of its kinds that can be watched.
async fn kinds(api: &Api) -> Vec<(String, Value)> {
    let groups = api.get("/apis").await["groups"].as_array().unwrap().clone();
    let versions = groups.iter().flat_map(|group| group["versions"].as_array().unwrap());
    let roots = versions.map(|it| format!("/apis/{}", it["groupVersion"].as_str().unwrap()));
    let mut kinds = Vec::new();
    for root in roots.chain(["/api/v1".into()]) {
        let served = api.get(&root).await["resources"].as_array().unwrap().clone();
        let can_watch = |kind: &Value| kind["verbs"].as_array().unwrap().contains(&json!("watch"));
        kinds.extend(served.into_iter().filter(can_watch).map(|kind| (root.clone(), kind)));
    }
    kinds
}

fn api_version(root: &str) -> &str {
    root.splitn(3, '/').last().unwrap()
}

fn collection(root: &str, kind: &Value, namespace: &str) -> String {
    let plural = kind["name"].as_str().unwrap();
    match kind["namespaced"] == true && !namespace.is_empty() {
        true => format!("{root}/namespaces/{namespace}/{plural}"),
        false => format!("{root}/{plural}"),
    }
}

async fn create_objects(api: &Api, kinds: &[(String, Value)]) {
    for mut object in serde_saphyr::from_str::<Vec<Value>>(OBJECTS).unwrap() {
        let is_its = |(root, kind): &&(String, Value)| {
            object["apiVersion"] == api_version(root) && object["kind"] == kind["kind"]
        };
        let (root, kind) = kinds.iter().find(is_its).unwrap_or_else(|| panic!("{object}"));
        let name = object["metadata"]["name"].as_str().unwrap_or("sample").to_owned();
        object["metadata"]["name"] = json!(name);
        let (path, status) = (collection(root, kind, "default"), object["status"].clone());
        api.create(&path, object).await;
        if !status.is_null() {
            api.patch(&format!("{path}/{name}/status"), json!({ "status": status })).await;
        }
    }
}

/// Compares one kind's objects and selectors, and returns how many selectors it read from protobuf.
async fn compare(api: &Api, gateway: &Gateway, root: &str, kind: &Value) -> usize {
    let (api_version, name) = (api_version(root).into(), kind["kind"].as_str().unwrap());
    let query = in_protobuf(pb::Query { api_version, kind: name.into(), ..Default::default() });
    let objects = list(gateway, query.clone()).await;
    assert!(!objects.is_empty(), "add a {name} to built-in-objects.yaml");
    for object in objects.iter().take(3) {
        let path = format!("{}/{}", collection(root, kind, &object.namespace), object.name);
        // The apiserver goes on writing some objects.
        eventually(async || {
            let (namespace, name) = (object.namespace.clone(), object.name.clone());
            let now = list(gateway, pb::Query { namespace, name, ..query.clone() }).await;
            now[0].json.is_empty() && now[0].protobuf == protobuf_at(api, &path).await
        })
        .await;
    }

    let selecting =
        |field_selector: &str| pb::Query { field_selector: field_selector.into(), ..query.clone() };
    let refusal = gateway.watch_error(watching(selecting("absent=x"))).await;
    let fields = refusal.message().split_once("only on ").unwrap().1.split(';').next().unwrap();
    let (all, mut read) = (collection(root, kind, ""), 0);
    for field in fields.split(", ").filter(|field| !field.starts_with("metadata.")) {
        let stored = match field {
            "spec.host" => "spec.nodeName",
            "status.successful" => "status.succeeded",
            other => other,
        };
        let pointer = format!("/{}", stored.replace('.', "/"));
        let found =
            truth(api, &all).await.into_values().filter_map(|it| it.pointer(&pointer).cloned());
        let values = found.filter(|value| !value.is_object() && !value.is_array());
        let values =
            BTreeSet::from_iter(values.map(|it| it.as_str().map_or(it.to_string(), Into::into)));
        assert!(!values.is_empty() || ["source", "status.podIPs"].contains(&field), "set {field}");
        for value in values.iter().map(String::as_str).chain(["", "0", "false"]) {
            let selector = format!("{field}={value}");
            let expected =
                truth(api, &with_parameters(&all, &[("fieldSelector", &selector)])).await;
            let matched = list(gateway, selecting(&selector)).await;
            let uids = expected.values().map(|it| it["metadata"]["uid"].as_str().unwrap());
            assert!(uids.eq(matched.iter().map(|it| &*it.uid)), "{name} {selector}");
            assert!(matched.iter().all(|it| it.protobuf.is_empty() == (field == "source")));
        }
        read += usize::from(field != "source");
    }
    read
}

#[tokio::test]
async fn every_built_in_kind_has_the_apiserver_s_bytes_and_selectors_by_watch_list_and_in_pages() {
    let cluster = Cluster::start().await;
    let (api, kubeconfig) = (cluster.api(), cluster.kubeconfig());
    let kinds = kinds(&api).await;
    create_objects(&api, &kinds).await;
    assert!(kinds.len() > 55, "{}", kinds.len());
    // Short watches leave no room for a watch-list.
    for flag in ["--watch-timeout=10m", "--watch-timeout=20s"] {
        let gateway = Gateway::start_with(&kubeconfig, &[flag, "--widen-after=0"]).await;
        let compared = kinds.iter().map(|(root, kind)| compare(&api, &gateway, root, kind));
        assert_eq!(join_all(compared).await.into_iter().sum::<usize>(), 40);
    }
}

#[tokio::test]
async fn changes_reads_and_checks_keep_to_protobuf() {
    let (api, gateway) = (api(), Gateway::start(&[]).await);
    let namespace = api.new_namespace().await;
    let all = format!("/api/v1/namespaces/{namespace}/configmaps");
    let (path, labelled) =
        (format!("{all}/a"), |value| json!({ "name": "a", "labels": { "k": value } }));
    api.create(&all, json!({ "metadata": labelled("in") })).await;
    let json = pb::Query { namespace, label_selector: "k=in".into(), ..resource("cm") };
    let query = in_protobuf(json.clone());
    let get = async |min_resource_version: String| {
        let query = Some(pb::Query { name: "a".into(), ..query.clone() });
        let request = pb::GetRequest { query, min_resource_version, ..Default::default() };
        gateway.stub().get(request).await.unwrap().into_inner().object.unwrap().protobuf
    };

    // The first Get finds only an informer of JSON. The second needs a check of the other one.
    let json_cursor = gateway.synced(json).await.cursor;
    assert_eq!(get(String::new()).await, protobuf_at(&api, &path).await);
    let mut watch = gateway.synced(query.clone()).await;
    let later =
        version_of(&api.get(&format!("/api/v1/namespaces/{}", api.new_namespace().await)).await);
    assert_eq!(get(later).await, protobuf_at(&api, &path).await);

    api.patch(&path, json!({ "data": { "x": "y" } })).await;
    let (Case::Modified(object), before) = (watch.next().await, protobuf_at(&api, &path).await)
    else {
        panic!("not modified");
    };
    assert_eq!(object.protobuf, before);
    let Case::Modified(replayed) = gateway.resume(query, &json_cursor).await.next().await else {
        panic!("a cursor of JSON was not replayed");
    };
    assert!(replayed.protobuf.is_empty() && replayed.json.contains(r#""x":"y""#));

    let version = version_of(&api.patch(&path, json!({ "metadata": labelled("out") })).await);
    let Case::Deleted(pb::Deletion { object: Some(last), .. }) = watch.next().await else {
        panic!("not deleted");
    };
    let has = |text: &str| memchr::memmem::find(&last.protobuf, text.as_bytes()).is_some();
    assert!(has(&version) && has("\x01k\x12\x02in") && last.fingerprint == 0);
}

#[tokio::test]
async fn json_comes_where_protobuf_cannot_and_an_unknown_encoding_is_refused() {
    let (gateway, kind) = setup(&[]).await;
    kind.create("default/a").await;
    let default = pb::Query { name: "default".into(), ..resource("ns") };
    for query in [
        kind.wire(),
        pb::Query { filter: "has(object.spec)".into(), ..default.clone() },
        pb::Query { fields: vec!["spec".into()], ..default.clone() },
        pb::Query { view: pb::View::Metadata.into(), ..default.clone() },
    ] {
        let objects = list(&gateway, in_protobuf(query)).await;
        assert!(matches!(&objects[..], [it] if it.json.starts_with('{') && it.protobuf.is_empty()));
    }
    let error = gateway.watch_error(watching(pb::Query { encoding: 3, ..default })).await;
    assert_eq!(error.message(), "query.encoding: 3 is unknown to this gateway");
}
