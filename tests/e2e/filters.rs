//! What filters mean, what a caller is told when one fails, and how seldom they run.

use futures::{StreamExt, stream};

use crate::{streams::*, support::*};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
const FILTER_FAILED: &str = "live FILTER_FAILED";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Is(bool),
    /// It compiles, and fails on the object.
    Fails,
    Refused,
}

fn filtered(kind: &Kind, filter: &str) -> pb::Query {
    pb::Query { filter: filter.into(), ..kind.wire() }
}

/// What a ValidatingAdmissionPolicy makes of each expression, on an object that is like this one.
async fn judge(kind: &Kind, expressions: &[&str], object: &Value) -> Vec<Outcome> {
    let (api, name) = (api(), unique("filters"));
    let policies = format!("{ADMISSION}/validatingadmissionpolicies");
    let policy = |left_out: &str| {
        let validations = expressions.iter().enumerate().map(|(index, expression)| {
            let is_refused = left_out.contains(&format!("spec.validations[{index}]"));
            let expression = if is_refused { "true" } else { expression };
            let only_now = format!("object.metadata.annotations.case != '{index}'");
            json!({ "expression": format!("{only_now} || ({expression})"), "message": "is false" })
        });
        let rule = json!({ "apiGroups": [kind.group], "apiVersions": ["*"], "resources": ["*"], "operations": ["UPDATE"] });
        let spec = json!({ "matchConstraints": { "resourceRules": [rule] }, "validations": Vec::from_iter(validations) });
        json!({ "metadata": { "name": name }, "spec": spec })
    };
    let refusals = api.request("POST", &policies, Some(&policy(""))).await.1.to_string();
    api.create(&policies, policy(&refusals)).await;
    let binding = json!({ "metadata": { "name": name }, "spec": { "policyName": name, "validationActions": ["Deny"] } });
    api.create(&format!("{ADMISSION}/validatingadmissionpolicybindings"), binding).await;

    let path = format!("{}?dryRun=All", kind.path(&key_of(object)));
    let outcome = async |index: usize| {
        let patch = json!({ "metadata": { "annotations": { "case": index.to_string() } } });
        match api.request("PATCH", &path, Some(&patch)).await {
            _ if refusals.contains(&format!("spec.validations[{index}]")) => Outcome::Refused,
            (200, _) => Outcome::Is(true),
            (_, denial) if denial.to_string().contains("request: is false") => Outcome::Is(false),
            (_, denial) if denial.to_string().contains("resulted in error") => Outcome::Fails,
            other => panic!("{}: {other:?}", expressions[index]),
        }
    };
    let failing = expressions.iter().position(|it| *it == "object.spec.absent == 1").unwrap();
    eventually(async || outcome(failing).await == Outcome::Fails).await;
    stream::iter(0..expressions.len()).map(&outcome).buffered(4).collect().await
}

#[tokio::test]
async fn expressions_mean_what_they_do_to_the_apiserver() {
    let (gateway, kind) = setup(&[]).await;
    let spec = json!({
        "names": ["a", "b", "b"], "numbers": [3, 1, 2], "empty": [],
        "containers": [{ "weight": 0.25 }, { "weight": 0.75, "limit": "2" }],
        "text": "abc 123 def 456", "pattern": "^[a-c]+ \\d", "memory": "1536Mi", "ip": "10.1.2.3",
        "url": "https://me@Example.com:443/a b/../c?k=1&k=2+3&flag#top", "version": "1.20.3-rc.1",
    });
    let object = kind.create_with("a", json!({ "app": "web" }), spec).await;
    let lines = include_str!("../data/filter-cases.txt").lines();
    let expressions = Vec::from_iter(lines.filter(|it| !it.is_empty() && !it.starts_with("//")));

    let (client, mut differences) = (gateway.sdk(), Vec::new());
    for (expression, theirs) in expressions.iter().zip(judge(&kind, &expressions, &object).await) {
        let answer = client.list::<RawObject>(kind.query().filter(*expression)).await;
        let ours = match &answer {
            Ok(list) if list.filter_failure.is_some() => Outcome::Fails,
            Ok(list) => Outcome::Is(!list.items.is_empty()),
            Err(error) if error.reason() == Reason::InvalidQuery => Outcome::Refused,
            Err(error) => panic!("{expression}: {error}"),
        };
        // The gateway also refuses what would fail on every object.
        if ours != theirs && (ours, theirs) != (Outcome::Refused, Outcome::Fails) {
            let why = answer.map(|list| list.filter_failure);
            differences.push(format!("{expression}\n  is {theirs:?} there, but {ours:?}: {why:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn every_rpc_reports_its_own_filter_s_first_failure_once() {
    let ((gateway, kind), hidden) = (setup(&[]).await, api().new_namespace().await);
    let query = pb::Query { namespace: "default".into(), ..filtered(&kind, "object.spec.n > 0") };
    let sized = async |name: &str| kind.create_with(name, json!({}), json!({ "n": 1 })).await;
    sized("a").await;
    kind.create(&format!("{hidden}/secret")).await;

    // The same filter fails for another query, on an object that `query` does not select.
    let mut everywhere = gateway.watch(filtered(&kind, &query.filter)).await;
    everywhere.expect(&["snapshot", "added a", "synced", FILTER_FAILED]).await;
    let caller = Caller::of(&gateway, "");
    let mut watch = gateway.synced(query.clone()).await;
    let (mut registrar, mut track) = (caller.registrar().await, caller.track().await);
    registrar.replace(&[("e", query.clone())]).await;
    registrar.until("e synced").await;
    track.replace("o", std::slice::from_ref(&query)).await;
    track.until("o catch_up").await;

    kind.create("bad").await;
    let message = r#"the filter failed on "default/bad": no such key: "n"; objects on which it fails do not match"#;
    assert!(matches!(watch.next().await, Case::Condition(it) if it.message == message));
    registrar.expect(&[&format!("e {FILTER_FAILED}")]).await;
    track.expect(&[&format!("o {FILTER_FAILED}")]).await;
    kind.create("worse").await;
    kind.edit("bad").await;
    sized("b").await;
    watch.expect(&["added b"]).await;
    everywhere.expect(&["added b"]).await;
    registrar.expect(&["e added b"]).await;
    track.expect(&["o added b"]).await;

    let (client, query) = (gateway.sdk(), Query::from(query));
    let list = client.list::<RawObject>(query.clone()).await.unwrap();
    assert_eq!((list.items.len(), list.filter_failure.as_deref()), (2, Some(message)));
    for (name, failure) in [("bad", Some(message)), ("a", None), ("absent", None)] {
        let found = client.get::<RawObject>(query.clone().name(name)).await.unwrap();
        assert_eq!(
            (found.object.is_some(), found.filter_failure.as_deref()),
            (name == "a", failure)
        );
    }
    assert_eq!(
        until(&mut client.watch(query), FILTER_FAILED).await,
        ["added a", "added b", "synced"]
    );

    let output =
        run(cli(&gateway, &format!("get {} -oname --filter object.spec.n>0", kind.resource())))
            .await;
    assert_eq!((output.code, output.out.lines().count()), (Some(0), 2));
    assert_eq!(output.err, format!("warning: {message}\n"));
}

#[tokio::test]
async fn a_write_runs_few_of_many_filters_and_cursors_still_resume() {
    const EACH: usize = 100;
    let (gateway, kind) = setup(&[]).await;
    kind.create_with("a", json!({}), json!({ "node": "none", "images": ["i"] })).await;
    let filters = (0..EACH).flat_map(|n| {
        [
            format!("object.spec.node == 'n{n}' && object.spec.images.size() > 0"),
            format!("object.metadata.name.endsWith('x{n}')"),
            format!("object.spec.images.exists(image, image == 'i{n}')"),
        ]
    });
    let filters = Vec::from_iter(filters);
    let entries = Vec::from_iter(filters.iter().map(|it| (it.as_str(), filtered(&kind, it))));
    let mut registrar = Caller::of(&gateway, "").registrar().await;
    registrar.replace(&entries).await;
    let mut synced = 0;
    while synced < entries.len() {
        synced += usize::from(registrar.next_event().await.ends_with("synced"));
    }
    let last = filtered(&kind, "object.spec.node == 'last'");
    let mut watch = gateway.synced(last.clone()).await;
    let evaluations = async || gateway.metric("watchgate_filter_evaluations_total", &[]).await;
    assert_eq!(evaluations().await, EACH as f64);

    for n in 0..10 {
        kind.patch("a", json!({ "spec": { "node": format!("n{n}") } })).await;
        registrar.until(&format!("{} added a", filters[3 * n])).await;
    }
    kind.create_with("b", json!({}), json!({ "node": "last", "images": ["i"] })).await;
    watch.expect(&["added b"]).await;
    // One for each write. A heartbeat that comes at that moment can make it run twice.
    let for_writes = evaluations().await as usize - EACH;
    assert!((11..=13).contains(&for_writes), "{for_writes}");

    // The watch was spared ten changes, which its cursor has to account for all the same.
    gateway.resume(last, &watch.cursor).await.expect(&["synced"]).await;
}

#[tokio::test]
async fn hints_work_when_pasted() {
    let (gateway, kind) = setup(&[]).await;
    let spec = json!({ "replicas": 5, "on": true, "note": "it's \"$x\" `y` !z", "ports": [{ "port": 80 }] });
    kind.create_with("a", json!({ "app.kubernetes.io/name": "web" }), spec).await;
    let spec = json!({ "replicas": 1, "on": false, "note": "", "ports": [{ "port": 81 }] });
    kind.create_with("b", json!({ "app.kubernetes.io/name": "db" }), spec).await;
    let client = gateway.sdk();
    let names = async |query: Query| {
        let list = client.list::<RawObject>(query).await.map_err(|error| error.to_string())?;
        assert_eq!(list.filter_failure, None);
        Ok::<_, String>(String::from_iter(list.items.iter().map(RawObject::name)))
    };
    let get = format!("get {} -oname", kind.resource());
    for selector in [
        "spec.replicas=5",
        ".spec.on!=false",
        "spec.note=it's \"$x\" `y` !z",
        "spec.ports[0].port=80",
        "metadata.labels.app.kubernetes.io/name=web",
        "spec.absent=,metadata.name!=b,spec.other!=x",
    ] {
        let error = names(kind.query().field_selector(selector)).await.unwrap_err();
        let (_, filter) = error.split_once("use the filter ").expect(&error);
        assert_eq!(names(kind.query().filter(filter)).await.as_deref(), Ok("a"), "{filter}");

        let mut refused = cli(&gateway, &get);
        refused.args(["--field-selector", selector]);
        let error = run(refused).await.err;
        let (_, flags) = error.split_once("; use ").expect(&error);
        let mut shell = command("bash");
        shell.args(["-c", &format!("\"$0\" {get} --server {} {flags}", gateway.address)]);
        shell.arg(watchgate().get_program());
        let pasted = run(shell).await;
        assert_eq!(
            (pasted.out, &*pasted.err),
            (format!("mouse.{}/a\n", kind.group), ""),
            "{flags}"
        );
    }
    for (filter, wrong) in
        [("spec.on", "spec"), ("metadata.name == 'a'", "metadata"), ("self.spec.on", "self")]
    {
        let error = names(kind.query().filter(filter)).await.unwrap_err();
        let (_, right) = error.split_once("in its place write ").expect(&error);
        assert_eq!(
            names(kind.query().filter(filter.replace(wrong, right))).await.as_deref(),
            Ok("a")
        );
    }
    let error = names(Query::resource("confgmaps")).await.unwrap_err();
    let (_, suggested) = error.split_once("did you mean ").expect(&error);
    for resource in suggested.trim_end_matches('?').split(" or ") {
        names(Query::resource(resource).namespace("default")).await.unwrap();
    }
}
