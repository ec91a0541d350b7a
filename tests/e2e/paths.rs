//! The JSONPath dialect and a query's `fields`, with kubectl as the judge.

use futures::{StreamExt, stream};
use watchgate_server::jsonpath::Template;

use crate::support::*;

/// Each prints something. They include the forms in kubectl's documentation.
const TEMPLATES: &[&str] = &[
    "{@}",
    "kind is {.items[0].kind}",
    "{.items[0]['kind']}",
    "{..ip}",
    "{.items[*].metadata.name}",
    "{$.items[0].spec.hosts[0].name}",
    "{.items[*]['metadata.name', 'spec.tags']}",
    r#"{.items[*].spec.hosts[?(@.name=="e2e")].ip}"#,
    "{range .items[*]}[{.metadata.name}, {.spec.tags}] {end}",
    r"{range .items[*]}{.spec.size}{'\t'}{end}",
    r#"{range .items[*]}{range .spec.hosts[*]}{.name}{"\u00e9\x41\n"}{end};{end}"#,
    r#"{range .items[*].spec.hosts[*]}{.name}{"\n"}"#,
    r"{.items[0].spec.tags.a\.io/b} {.items[0].spec.tags['a\.io/b']}",
    "{.items[0].spec.hosts[].ip}",
    "{.items[0].spec.hosts[-1].ip}",
    "{.items[0].spec.hosts[-1:].ip}",
    "{.items[0].spec.hosts[0:3:2].name}",
    "{.items[*].spec.hosts[2,0].name}",
    "{.items[*].spec.hosts[*]['name','ip']}",
    "{.items[0].spec.hosts[?(@.port>80)].name}",
    "{.items[0].spec.hosts[?(@.port <= 80)].name}",
    "{.items[0].spec.hosts[?(@.name!='e2e')].ip}",
    "{.items[0].spec.hosts[?(@.up)].name} {.items[0].spec.hosts[?(@.up==true)].name}",
    "{.items[0].spec.hosts[?(@.port==@.target)].name}",
    "{.items[0].spec.floats[?(@>1.0)]}",
    "{.items[?(@.spec.size==2)].spec.hosts[0]}",
    "{.items[0].spec.tags.*}",
    "{.items[0].spec.floats[*]} {.items[0].spec.floats}",
    "{.items[0].spec.odd} {.items[0].spec.odd.z} {.items[0].spec.odd.null}",
    "{ .items[0].spec .size }{.missing.too[0]}{1}{true}}",
];

const REFUSED: &[&str] = &[
    "{.items",
    "{items}",
    "{end}",
    "{.items[9]}",
    "{.items[0:9]}",
    "{.items[::0]}",
    "{.kind[0]}",
    "{.items[0].spec[?(@.size)]}",
    "{.items[?(@.spec.size=='2')]}",
    "{.items[?(@.spec.size=2)]}",
    "{.items[?(@.spec.hosts[*].port==80)]}",
    r#"{"\q"}"#,
];

#[tokio::test]
async fn templates_print_what_kubectl_prints_and_as_fields_keep_all_of_it() {
    let (gateway, kind) = setup(&[]).await;
    for (name, size) in [("a", 1), ("b", 2)] {
        let spec = json!({
            "size": size,
            "tags": { "a.io/b": name },
            "hosts": [
                { "name": "e2e", "ip": "10.0.0.1", "port": 80, "target": 80, "up": false },
                { "name": "web", "ip": "[::1]", "port": 443, "target": 8443, "up": true },
                { "name": "db", "ip": "10.0.0.3", "port": 5432 },
            ],
            "floats": [1234567.5, 1.5e300, 0.5, 0.00001, 1e-7],
            "odd": { "z": "<a & \"b\">\u{2028}\u{8}", "null": null, "big": i64::MAX, "empty": [] },
        });
        kind.create_with(name, json!({}), spec).await;
    }
    let (kubeconfig, resource) = (Cluster::shared().kubeconfig(), kind.resource());
    let kubectl = async |output: &str| {
        let mut kubectl = command(tool("kubectl"));
        kubectl.args([
            "--kubeconfig",
            &kubeconfig,
            "get",
            &resource,
            "-n",
            "default",
            "-o",
            output,
        ]);
        kubectl.arg("--show-managed-fields");
        run(kubectl).await
    };
    let list: Value = serde_json::from_str(&kubectl("json").await.out).unwrap();
    let render = |text: &str, list: &Value| text.parse::<Template>()?.render(list);
    let client = Client::new(&gateway.address).unwrap();

    let compare = async |text: &&str| {
        let judged = kubectl(&format!("jsonpath={text}")).await;
        if REFUSED.contains(text) {
            return assert!(judged.code != Some(0) && render(text, &list).is_err(), "{text}");
        }
        assert!(!judged.out.trim().is_empty(), "{text}: {judged:?}");
        assert_eq!(render(text, &list).unwrap(), judged.out, "{text}");

        let parts = client.list::<RawObject>(kind.query().fields([*text])).await.unwrap().items;
        let mut projected = list.clone();
        projected["items"] = parts.iter().map(|part| part.decode::<Value>().unwrap()).collect();
        assert_eq!(render(text, &projected).unwrap(), judged.out, "as fields: {text}");
        assert_eq!(projected == list, *text == "{@}", "as fields: {text}");
    };
    stream::iter(TEMPLATES.iter().chain(REFUSED)).for_each_concurrent(4, compare).await;
}
