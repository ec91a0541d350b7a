//! Informers that fit the question: their scopes, their bodies, and when they widen.

use futures::future::join_all;
use pb::{admin_service_client::AdminServiceClient, track_event::Event as Tracked};

use crate::{authorization::rule, streams::*, support::*};

/// Each informer of the kind as `NAMESPACE/NAME BODY OBJECTS`, with `@NODE` for a name if so.
pub async fn informers(gateway: &Gateway, plural: &str) -> Vec<String> {
    let mut admin = AdminServiceClient::new(gateway.endpoint().connect_lazy());
    let all = admin.get_status(pb::GetStatusRequest {}).await.unwrap().into_inner().informers;
    let describe = |it: pb::InformerStatus| {
        let node = if it.node_name.is_empty() { "" } else { "@" };
        let body = if it.metadata_only { "metadata" } else { "full" };
        let place =
            format!("{}{}/{}{node}{}", it.namespace, it.namespace_selector, it.name, it.node_name);
        format!("{place} {body} {}", it.objects)
    };
    all.into_iter().filter(|it| it.resource.ends_with(plural)).map(describe).collect()
}

pub fn within(namespace: &str, kind: &Kind) -> pb::Query {
    pb::Query { namespace: namespace.into(), ..kind.wire() }
}

pub async fn gateway_as(token: &str, flags: &[&str]) -> Gateway {
    let cluster = Cluster::shared();
    Gateway::start_with(
        &cluster.kubeconfig_with(&cluster.url(), json!({ "token": token }), ""),
        flags,
    )
    .await
}

pub async fn try_get(
    gateway: &Gateway,
    query: pb::Query,
    at_least: &str,
) -> Result<Option<Value>, tonic::Status> {
    let request = pb::GetRequest {
        query: Some(query),
        min_resource_version: at_least.into(),
        ..Default::default()
    };
    let object = soon(gateway.stub().get(request)).await?.into_inner().object;
    Ok(object.map(|object| serde_json::from_str(&object.json).unwrap()))
}

/// The names and the version.
pub async fn list(gateway: &Gateway, query: pb::Query, at_least: &str) -> (Vec<String>, String) {
    let request = pb::ListRequest {
        query: Some(query),
        min_resource_version: at_least.into(),
        ..Default::default()
    };
    let (mut responses, mut names) =
        (gateway.stub().list(request).await.unwrap().into_inner(), Vec::new());
    loop {
        for event in soon(responses.message()).await.unwrap().unwrap().events {
            match event.event.unwrap() {
                Case::Added(object) => names.push(object.name),
                Case::Synced(synced) => return (names, synced.resource_version),
                _ => {}
            }
        }
    }
}

pub async fn watch_from(gateway: &Gateway, query: pb::Query, version: String) -> RawWatch {
    gateway
        .try_watch(pb::WatchRequest { resource_version: version, ..watching(query) })
        .await
        .unwrap()
}

pub async fn next_trigger(track: &mut RawTrack) -> pb::Trigger {
    loop {
        if let Tracked::Trigger(trigger) = track.event().await.unwrap() {
            return trigger;
        }
    }
}

/// Objects `0`, `1` and so on, of 100 KB each.
async fn create_large(kind: &Kind, count: usize) {
    for name in 0..count {
        kind.create_with(
            &name.to_string(),
            json!({ "l": "x" }),
            json!({ "pad": "x".repeat(100_000) }),
        )
        .await;
    }
}

#[tokio::test]
async fn a_query_takes_an_informer_that_covers_it_or_starts_the_narrowest() {
    let ((gateway, kind), other) = (setup(&[]).await, api().new_namespace().await);
    join_all(["a", "b", &format!("{other}/c")].map(|key| kind.create(key))).await;
    let metadata = |query| pb::Query { view: pb::View::Metadata.into(), ..query };
    let queries = [
        named("a", &within("default", &kind)),
        metadata(named("a", &within("default", &kind))),
        metadata(kind.wire()),
        within("default", &kind),
        named("b", &within("default", &kind)),
        pb::Query { fields: vec!["metadata.labels".into()], ..within(&other, &kind) },
    ];
    for query in queries {
        gateway.synced(query).await;
    }
    assert_eq!(
        informers(&gateway, "mice").await,
        ["/ metadata 3", "default/ full 2", "default/a full 1"]
    );
    for (scope, body, objects) in
        [("cluster", "metadata", 3.0), ("namespace", "full", 2.0), ("name", "full", 1.0)]
    {
        let labels = [format!("scope=\"{scope}\""), format!("body=\"{body}\"")];
        assert_eq!(
            gateway.metric("watchgate_informer_objects", &[&labels[0], &labels[1]]).await,
            objects
        );
    }

    // A filter sees the whole object, whatever is sent.
    kind.patch(&format!("{other}/c"), json!({ "spec": { "n": 1 } })).await;
    let filtered =
        pb::Query { filter: "object.spec.n == 1".into(), ..metadata(within(&other, &kind)) };
    assert_eq!(list(&gateway, filtered, "").await.0, ["c"]);
}

#[tokio::test]
async fn the_agents_of_many_nodes_share_a_bounded_number_of_watches() {
    let (api, gateway) = (api(), Gateway::start(&["--widen-after=3"]).await);
    let (namespace, node) = (api.new_namespace().await, unique("node"));
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    api.create(
        &format!("/api/v1/namespaces/{namespace}/serviceaccounts"),
        json!({ "metadata": { "name": "default" } }),
    )
    .await;
    let create = async |name: &str, node: &str| {
        let spec = json!({ "nodeName": node, "containers": [{ "name": "c", "image": "i" }] });
        api.create(&pods, json!({ "metadata": { "name": name }, "spec": spec })).await
    };
    let on =
        |n| pb::Query { field_selector: format!("spec.nodeName={node}-{n}"), ..resource("pods") };
    create("elsewhere", &format!("{node}-7")).await;
    let mut first = gateway.synced(on(0)).await;
    create("here", &format!("{node}-0")).await;
    first.expect(&["added here"]).await;
    assert_eq!(informers(&gateway, "pods").await, [format!("/@{node}-0 full 1")]);

    let _agents = join_all((1..50).map(|n| gateway.synced(on(n)))).await;
    assert_eq!(informers(&gateway, "pods").await.len(), 4);
    assert_eq!(list(&gateway, on(7), "").await.0, ["elsewhere"]);
}

#[tokio::test]
async fn track_holds_metadata_and_each_version_of_a_body_is_fetched_once() {
    let (proxy, kind) = (Proxy::http2_to(Cluster::shared()).await, Kind::installed(&api()).await);
    create_large(&kind, 20).await;
    let gateway = Gateway::start_with(&proxy.kubeconfig, &["--widen-after=2"]).await;
    let (mut track, one) =
        (Caller::of(&gateway, "").track().await, |n: &str| named(n, &within("default", &kind)));
    track.replace("o", &Vec::from_iter((0..20).map(|n| one(&n.to_string())))).await;
    for _ in 0..20 {
        next_trigger(&mut track).await;
    }
    assert_eq!(
        informers(&gateway, "mice").await,
        ["/ metadata 20", "default/0 metadata 1", "default/1 metadata 1"]
    );
    assert!(proxy.bytes("mice") < 50_000, "{}", proxy.bytes("mice"));

    let fetches = || {
        let recorded = proxy.recorded().into_iter();
        recorded.filter(|it| it.resource() == Some("mice") && !it.is_metadata_only()).count()
    };
    for (round, name) in (1..).zip(["7", "7", "0"]) {
        let written = kind.edit(name).await;
        let version = next_trigger(&mut track).await.resource_version;
        for read in join_all((0..10).map(|_| try_get(&gateway, one(name), &version))).await {
            assert_eq!(read.unwrap().unwrap(), written);
        }
        assert_eq!(fetches(), round);
    }
    let failing = pb::Query { filter: "object.spec.pad == ''".into(), ..one("7") };
    let projected = pb::Query { fields: vec!["spec.value".into()], ..one("7") };
    assert_eq!(try_get(&gateway, failing, "").await.unwrap(), None);
    assert_eq!(try_get(&gateway, one("absent"), "").await.unwrap(), None);
    let spec = &try_get(&gateway, projected, "").await.unwrap().unwrap()["spec"];
    assert!(spec["value"].is_string() && spec["pad"].is_null(), "{spec}");
    assert_eq!(fetches(), 3);

    proxy.set(
        |uri| if uri.contains("fieldSelector") { Action::Throttle(30) } else { Action::Forward },
    );
    for name in 10..15 {
        let status = try_get(&gateway, one(&name.to_string()), "").await.unwrap_err();
        assert_eq!(reason(&status), "Unavailable UPSTREAM_UNAVAILABLE");
    }
    assert_eq!(fetches(), 4, "a Retry-After holds for all bodies");
}

#[tokio::test]
async fn a_gateway_that_may_see_only_some_names_serves_those() {
    let (api, kind) = (api(), Kind::installed(&api()).await);
    let ((account, token), mut names) =
        (api.new_account().await, rule(&kind.group, "mice", &["list", "watch"]));
    names["resourceNames"] = json!(["a", "b", "c"]);
    api.grant(&account, "default", names).await;
    let gateway = gateway_as(&token, &["--widen-after=1"]).await;
    let (mut track, one) =
        (Caller::of(&gateway, "").track().await, |n| named(n, &within("default", &kind)));
    track.replace("o", &["a", "b", "c"].map(one)).await;
    track.expect_in_any_order(&["ack", "o catch_up a", "o catch_up b", "o catch_up c"]).await;

    let written = [kind.create("b").await, kind.create("c").await];
    track.expect_in_any_order(&["o added b", "o added c"]).await;
    let read = try_get(&gateway, one("b"), &version_of(&written[1])).await;
    assert_eq!(read.unwrap().as_ref(), Some(&written[0]));
    gateway.watch(one("c")).await.expect(&["snapshot", "added c", "synced"]).await;
    let refused = gateway.watch_error(watching(one("d"))).await;
    assert_eq!(reason(&refused), "PermissionDenied GATEWAY_FORBIDDEN");
}

#[tokio::test]
async fn objects_of_a_kind_that_is_too_large_are_served_one_by_one() {
    let (gateway, kind) = setup(&["--max-cache-bytes=1Mi", "--widen-after=1"]).await;
    create_large(&kind, 15).await;
    for name in ["0", "1", "2"] {
        let mut watch = gateway.watch(named(name, &within("default", &kind))).await;
        watch.expect(&["snapshot", &format!("added {name}"), "synced"]).await;
    }
    assert!(try_get(&gateway, named("9", &within("default", &kind)), "").await.unwrap().is_some());
    let whole = gateway.watch_error(watching(kind.wire())).await;
    assert_eq!(reason(&whole), "ResourceExhausted LIMIT_EXCEEDED");
}

#[tokio::test]
async fn a_cursor_moves_between_a_narrow_replica_and_a_wide_one_with_a_replay() {
    let ((narrow, kind), other) = (setup(&[]).await, api().new_namespace().await);
    let wide = Gateway::start(&["--widen-after=0"]).await;
    join_all(["a", "b", &format!("{other}/a")].map(|key| kind.create(key))).await;
    let _bodies = wide.synced(kind.wire()).await;
    let metadata = pb::Query { view: pb::View::Metadata.into(), ..within("default", &kind) };
    for query in [metadata, named("a", &within("default", &kind)), within("default", &kind)] {
        let mut cursor = narrow.synced(query.clone()).await.cursor;
        for gateway in [&wide, &narrow, &wide] {
            kind.edit(&format!("{other}/a")).await;
            kind.label("a", json!({ "round": unique("r") })).await;
            let mut watch = gateway.resume(query.clone(), &cursor).await;
            let mut events = watch.until("modified a").await;
            events.retain(|event| event != "synced");
            assert_eq!(events, [""; 0], "{query:?}");
            cursor = watch.cursor;
        }
        let first_object = async |gateway: &Gateway| {
            let mut watch = gateway.watch(query.clone()).await;
            (watch.next().await, watch.next().await).1
        };
        // One of them may lack the last write yet.
        eventually(async || first_object(&wide).await == first_object(&narrow).await).await;
    }
}

#[tokio::test]
async fn a_watch_starts_from_the_version_of_a_list_though_a_wider_informer_has_started() {
    let (gateway, kind) = setup(&[]).await;
    let (_, version) = list(&gateway, within("default", &kind), "").await;
    kind.create("a").await;
    let _wider = gateway.synced(kind.wire()).await;
    let mut watch = watch_from(&gateway, within("default", &kind), version).await;
    assert!(watch.until("added a").await.iter().all(|event| event == "synced"));
}

#[tokio::test]
async fn warm_takes_a_namespace_and_metadata_only() {
    let kind = Kind::installed(&api()).await;
    kind.create("a").await;
    let items = format!("default/{0},{0}:metadata", kind.resource());
    let gateway = Gateway::start(&["--warm", &items]).await;
    eventually(async || gateway.is_ready().await).await;
    assert_eq!(informers(&gateway, "mice").await, ["/ metadata 1", "default/ full 1"]);

    for bad in ["pods:meta", "Shop/pods", "a/b/c", "/pods"] {
        let mut serve = watchgate();
        serve.args(["serve", "--kubeconfig", &Cluster::shared().kubeconfig(), "--warm", bad]);
        let output = run(serve).await;
        assert!(output.code != Some(0) && output.err.contains("[NAMESPACE/]KIND"), "{output:?}");
    }
}

#[tokio::test]
async fn owner_uid_selects_what_an_object_owns_in_every_rpc() {
    let (gateway, kind) = setup(&[]).await;
    let [owner, ..] = &join_all(["owner", "a", "b"].map(|key| kind.create(key))).await[..] else {
        unreachable!()
    };
    let uid = owner["metadata"]["uid"].as_str().unwrap();
    let own = async |name, uids: &[&str]| {
        let reference =
            |uid| json!({ "apiVersion": "v1", "kind": "K", "name": "owner", "uid": uid });
        let references = Vec::from_iter(uids.iter().map(reference));
        kind.patch(name, json!({ "metadata": { "ownerReferences": references } })).await
    };
    own("a", &["another", uid]).await;
    let owned = pb::Query { owner_uid: uid.into(), ..within("default", &kind) };
    let (caller, mut watch) = (Caller::of(&gateway, ""), gateway.watch(owned.clone()).await);
    let (mut track, mut registrar) = (caller.track().await, caller.registrar().await);
    track.replace("o", std::slice::from_ref(&owned)).await;
    registrar.replace(&[("e", owned.clone())]).await;
    watch.expect(&["snapshot", "added a", "synced"]).await;
    track.expect(&["ack", "o catch_up"]).await;
    registrar.expect(&["ack", "e snapshot", "e added a", "e synced"]).await;

    kind.edit("b").await;
    own("b", &[uid]).await;
    own("a", &["another"]).await;
    watch.expect(&["added b", "unselected a"]).await;
    track.expect(&["o added b", "o deleted a"]).await;
    registrar.expect(&["e added b", "e unselected a"]).await;
    assert_eq!(list(&gateway, owned.clone(), "").await.0, ["b"]);
    assert_eq!(try_get(&gateway, named("a", &owned), "").await.unwrap(), None);
    let by_name = pb::Query { owner_uid: "deployment/web".into(), ..kind.wire() };
    assert!(gateway.watch_error(watching(by_name)).await.message().contains("metadata.uid"));
}
