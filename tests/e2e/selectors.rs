//! Selectors against the apiserver: its recorded answers, and its live ones.

use tokio::sync::OnceCell;

use crate::support::*;

/// Answers recorded from kube-apiserver 1.34.3, with the objects that they are about.
fn recorded() -> Value {
    serde_json::from_str(include_str!("../data/selector-cases.json")).unwrap()
}

/// Creates the recorded objects in the shared cluster, once.
async fn load_fixtures() {
    static LOADED: OnceCell<()> = OnceCell::const_new();
    LOADED.get_or_init(create_fixtures).await;
}

async fn create_fixtures() {
    let api = api();
    for object in recorded()["objects"].as_array().unwrap() {
        let api_version = object["apiVersion"].as_str().unwrap();
        let root =
            if api_version == "v1" { "/api/v1".into() } else { format!("/apis/{api_version}") };
        let within = object["metadata"]["namespace"]
            .as_str()
            .map_or(String::new(), |n| format!("/namespaces/{n}"));
        let path = format!("{root}{within}/{}s", object["kind"].as_str().unwrap().to_lowercase());
        eventually(async || {
            let (code, answer) = api.request("POST", &path, Some(object)).await;
            assert!([201, 404].contains(&code), "{answer}");
            code == 201
        })
        .await;
        if ["Pod", "Job", "ReplicaSet", "ReplicationController"]
            .iter()
            .any(|kind| object["kind"] == *kind)
        {
            let status = format!("{path}/{}/status", object["metadata"]["name"].as_str().unwrap());
            api.patch(&status, json!({ "status": object["status"] })).await;
        }
    }
}

/// The sorted keys that a query selects, or `None` if it is invalid.
async fn selected(client: &Client, query: Query) -> Option<Vec<String>> {
    match client.list::<RawObject>(query).await {
        Ok(list) => Some(list.items.iter().map(|item| key_of(&item.decode().unwrap())).collect()),
        Err(error) if error.reason() == Reason::InvalidQuery => None,
        Err(error) => panic!("{error}"),
    }
}

#[tokio::test]
async fn recorded_answers_are_reproduced() {
    load_fixtures().await;
    let (gateway, recorded) = (Gateway::start(&[]).await, recorded());
    let fixtures: Vec<String> =
        recorded["objects"].as_array().unwrap().iter().map(key_of).collect();
    let client = gateway.sdk();
    for case in recorded["cases"].as_array().unwrap() {
        let text = |name: &str| case[name].as_str().unwrap();
        let query = Query::kind(text("apiVersion"), text("kind"))
            .namespace(text("namespace"))
            .label_selector(text("labelSelector"))
            .field_selector(text("fieldSelector"));
        let expected = match case["expect"]["error"].as_u64() {
            // Where the apiserver has no such URL, the gateway ignores the namespace as kubectl does.
            Some(404) => json!(["node-a", "node-b"]),
            _ => case["expect"]["names"].clone(),
        };
        let mut ours = selected(&client, query).await;
        ours.iter_mut().for_each(|keys| keys.retain(|key| fixtures.contains(key)));
        assert_eq!(json!(ours), expected, "{case}");
    }
}

async fn assert_agrees(
    client: &Client,
    api: &Api,
    resource: &str,
    labels: &str,
    fields: &str,
) -> bool {
    let path = format!("/api/v1/namespaces/shop/{resource}");
    let path = with_parameters(&path, &[("labelSelector", labels), ("fieldSelector", fields)]);
    let (code, answer) = api.request("GET", &path, None).await;
    let theirs =
        (code == 200).then(|| answer["items"].as_array().unwrap().iter().map(key_of).collect());
    let query =
        Query::resource(resource).namespace("shop").label_selector(labels).field_selector(fields);
    assert_eq!(
        selected(client, query).await,
        theirs,
        "labels {labels:?}, fields {fields:?}: {code}"
    );
    code == 200
}

/// Terms of `KEY OPERATOR VALUE`, now and then with a stray piece somewhere.
fn generate(rng: &mut fastrand::Rng, parts: [&[&str]; 3], strays: &[&str]) -> String {
    let mut pieces = Vec::new();
    for term in 0..rng.usize(1..=2) {
        pieces.extend((term > 0).then_some(","));
        pieces.extend(parts.map(|choices| *rng.choice(choices).unwrap()));
    }
    while rng.u8(..3) == 0 {
        pieces.insert(rng.usize(..=pieces.len()), rng.choice(strays).unwrap());
    }
    pieces.concat()
}

#[tokio::test]
async fn generated_selectors_agree_with_the_live_apiserver() {
    load_fixtures().await;
    let (gateway, api) = (Gateway::start(&[]).await, api());
    let (client, mut rng, mut valid) = (gateway.sdk(), fastrand::Rng::with_seed(7), 0);
    let keys = &["app", "env", "rank", "in", "canary", "app.kubernetes.io/name", "absent"][..];
    let sets = &[
        "(web)",
        "(web,db)",
        "()",
        "(,)",
        "(db,)",
        "(,,db)",
        "(db,,)",
        "(db,,,)",
        "( prod , dev )",
    ][..];
    let fields = &[
        "metadata.name",
        "status.phase",
        "spec.nodeName",
        "spec.hostNetwork",
        "spec.host",
        "",
    ][..];
    let strays = [" ", "\t", ",", "!", "=", "(", ")", "-", "in", "\\", "\\,", "é", "/"];
    for _ in 0..300 {
        let simple =
            [keys, &["=", "==", "!=", ">", "<", ""], &["web", "prod", "", "7", "010", "notin"]];
        for parts in [simple, [keys, &[" in ", " notin"], sets]] {
            let labels = generate(&mut rng, parts, &strays);
            valid += usize::from(assert_agrees(&client, &api, "configmaps", &labels, "").await);
        }
        let parts =
            [fields, &["=", "==", "!="], &["running", "Running", "node-a", "false", "", "a\\=b"]];
        valid += usize::from(
            assert_agrees(&client, &api, "pods", "", &generate(&mut rng, parts, &strays)).await,
        );
    }
    assert!((200..700).contains(&valid), "{valid} of 900 were valid, which tests only one side");
}

#[tokio::test]
async fn a_field_that_a_crd_makes_selectable_can_be_watched() {
    let (gateway, kind) = setup(&[]).await;
    let by_size = pb::Query { field_selector: "spec.size=2".into(), ..kind.wire() };
    kind.create_with("a", json!({}), json!({ "size": 1 })).await;
    let mut everything = gateway.synced(kind.wire()).await;
    assert_eq!(
        reason(&gateway.watch_error(watching(by_size.clone())).await),
        "InvalidArgument INVALID_QUERY"
    );

    let mut version = Kind::version("v1", json!({ "size": { "type": "integer" } }));
    version["selectableFields"] = json!([{ "jsonPath": ".spec.size" }]);
    kind.set_versions(json!([version])).await;
    everything.until("live RELISTED").await;
    eventually(async || selected(&gateway.sdk(), by_size.clone().into()).await.is_some()).await;
    let mut watch = gateway.synced(by_size).await;
    kind.patch("a", json!({ "spec": { "size": 2 } })).await;
    kind.patch("a", json!({ "spec": { "size": 3 } })).await;
    assert_eq!(changes(watch.until("unselected a").await), ["added a"]);
}
