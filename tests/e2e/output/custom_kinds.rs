//! A CRD's printer columns and categories.

use std::time::Duration;

use futures::future::join_all;

use super::{Judge, hours_ago, words};
use crate::{
    authorization::{AUTH, rule},
    support::*,
};

/// Installs a kind with these columns, in a category that is named as its group.
async fn kind_with(columns: Value) -> Kind {
    let (kind, mut version) = (Kind::installed(&api()).await, Kind::version("v1", json!({})));
    version["additionalPrinterColumns"] = columns;
    let crd =
        format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{}", kind.resource());
    let spec = json!({ "names": { "categories": [category(&kind)] }, "versions": [version] });
    api().patch(&crd, json!({ "spec": spec })).await;
    let discovery = format!("/apis/{}/v1", kind.group);
    eventually(async || api().get(&discovery).await["resources"][0]["categories"].is_array()).await;
    kind
}

fn category(kind: &Kind) -> &str {
    kind.group.split('.').next().unwrap()
}

fn column(name: &str, r#type: &str, path: &str) -> Value {
    json!({ "name": name, "type": r#type, "jsonPath": path })
}

#[tokio::test]
async fn printer_columns_and_categories_are_kubectl_s() {
    let mut wide = column("Only wide", "string", ".spec.list[*].name");
    wide["priority"] = 1.into();
    let columns = json!([
        column("Text", "string", ".spec.value"),
        column("Integer", "integer", ".spec.value"),
        column("Number", "number", ".spec.value"),
        column("Boolean", "boolean", ".spec.value"),
        column("Date", "date", ".spec.value"),
        column("Ready", "string", r#".spec.list[?(@.name=="b")].ready"#),
        column("Third", "string", ".spec.list[2]"),
        wide,
    ]);
    let (judge, kind) = tokio::join!(Judge::start(), kind_with(columns));
    let values = json!(["two\nlines", "", 7, 12_345_678, 2.5, true, { "a": [1] }, hours_ago(60)]);
    for (index, value) in values.as_array().unwrap().iter().enumerate() {
        let list = json!([{ "name": "a" }, { "name": "b", "ready": index % 2 == 0 }]);
        let spec = json!({ "value": value, "list": list, "null": [null] });
        kind.create_with(&format!("{}/m{index}", judge.namespace), json!({}), spec).await;
    }
    let (mice, category) = (kind.resource(), category(&kind));
    judge
        .assert_same(&[
            &format!("get {mice}"),
            &format!("get {category} -o wide"),
            &format!("get {category},secrets"),
            &format!("get {mice} m2 m4 m5 m6 -o custom-columns=V:.spec.value,S:.spec"),
        ])
        .await;

    let mut watch = Running::start(judge.watchgate(&format!("watch {category}")));
    assert_eq!(words(&watch.line().await)[..4], ["EVENT", "NAME", "TEXT", "INTEGER"]);
}

#[tokio::test]
async fn columns_need_no_right_to_crds_and_are_fetched_once_for_all() {
    let (api, cluster) = (api(), Cluster::shared());
    let mut described = column("Described", "string", ".spec.value");
    described["description"] = "Its path is not in a Table.".into();
    let columns = json!([column("Plain", "string", ".spec.value"), described]);
    let (kind, proxy, (account, token)) =
        tokio::join!(kind_with(columns), Proxy::to(cluster), api.new_account());
    kind.create_with("a", json!({}), json!({ "value": "v" })).await;
    api.grant(&account, "default", rule(&kind.group, kind.plural, &["list", "watch"])).await;
    let kubeconfig = cluster.kubeconfig_with(&cluster.url(), json!({ "token": token }), "");
    let (shared, own) = tokio::join!(
        Gateway::start_with(&proxy.kubeconfig, &[AUTH]),
        Gateway::start_with(&kubeconfig, &[])
    );
    let fetches = || proxy.requests("customresourcedef").len();
    proxy.set(|path| match path.contains("customresourcedef") {
        true => Action::Delay(Duration::from_millis(300)),
        false => Action::Forward,
    });

    let client = Client::builder(&shared.address).token(&token).build().unwrap();
    let ask = |namespace| client.printer_columns(kind.query().namespace(namespace));
    assert_eq!(ask("elsewhere").await.unwrap_err().reason(), Reason::Forbidden);
    assert_eq!(fetches(), 0);
    let answers = join_all((0..50).map(|_| ask("default"))).await;
    assert!(answers.into_iter().all(|columns| columns.unwrap().len() == 2));
    assert!((1..=2).contains(&fetches()), "{}", fetches());

    let get = async |gateway| {
        let mut command = cli(gateway, &format!("get {}", category(&kind)));
        command.env("WATCHGATE_TOKEN", &token);
        run(command).await
    };
    assert_eq!(words(&get(&shared).await.out), ["NAME", "PLAIN", "DESCRIBED", "a", "v", "v"]);
    let limited = get(&own).await;
    assert_eq!(words(&limited.out), ["NAME", "PLAIN", "a", "v"]);
    assert!(limited.err.contains("Described, as the gateway may not list"), "{limited:?}");
}
