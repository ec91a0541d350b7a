//! `--auth kubernetes` reveals what the apiserver would, and for as long as it would.

use futures::future::join_all;

use crate::{streams::*, support::*};

pub const AUTH: &str = "--auth=kubernetes";

pub fn rule(group: &str, resource: &str, verbs: &[&str]) -> Value {
    json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs })
}

/// A service account that may watch a kind in `default`: its name, its token and its binding.
pub async fn watcher_of(kind: &Kind) -> (String, String, String) {
    let (account, token) = api().new_account().await;
    let binding =
        api().grant(&account, "default", rule(&kind.group, kind.plural, &["watch"])).await;
    (account, token, binding)
}

pub fn in_default(kind: &Kind) -> pb::Query {
    pb::Query { namespace: "default".into(), ..kind.wire() }
}

/// Whether Get, List, Watch, ReplaceWatches and Track allow it. `None` where they take no such query.
pub async fn gateway_allows(
    caller: &Caller,
    query: &pb::Query,
    gettable: bool,
) -> [Option<bool>; 5] {
    let allowed = |error: Option<tonic::Status>| {
        error
            .inspect(|status| assert_eq!(reason(status), "PermissionDenied FORBIDDEN", "{query:?}"))
            .is_none()
    };
    let accepted =
        |ack: String| Some(ack == "ack").filter(|accepted| *accepted || ack == "ack 0:FORBIDDEN");
    let get = caller
        .0
        .clone()
        .get(caller.request(pb::GetRequest { query: Some(query.clone()), ..Default::default() }))
        .await;
    let list = caller
        .0
        .clone()
        .list(caller.request(pb::ListRequest { query: Some(query.clone()), ..Default::default() }))
        .await;
    let (mut registrar, mut track) = (caller.registrar().await, caller.track().await);
    registrar.replace(&[("e", query.clone())]).await;
    let namespace = if query.namespace.is_empty() { "*" } else { &query.namespace };
    track
        .replace(
            "o",
            &[pb::Query { namespace: namespace.into(), filter: "true".into(), ..query.clone() }],
        )
        .await;
    [
        gettable.then(|| allowed(get.err())),
        Some(allowed(async { list?.into_inner().message().await }.await.err())),
        Some(allowed(caller.watch_error(query.clone()).await)),
        accepted(registrar.next_event().await),
        accepted(track.next_event().await),
    ]
}

async fn apiserver_allows(
    api: &Api,
    query: &pb::Query,
    namespaced: bool,
    gettable: bool,
) -> [Option<bool>; 5] {
    let within = if namespaced && !query.namespace.is_empty() {
        format!("/namespaces/{}", query.namespace)
    } else {
        String::new()
    };
    let path = format!("/api/v1{within}/{}", query.resource);
    let fields = if query.name.is_empty() {
        query.field_selector.clone()
    } else {
        format!("metadata.name={}", query.name)
    };
    let allows = async |path: String| {
        let response = api
            .0
            .send(http::Request::get(path).body(kube::client::Body::empty()).unwrap())
            .await
            .unwrap();
        assert!([200, 403, 404].contains(&response.status().as_u16()), "{}", response.status());
        Some(response.status() != 403)
    };
    let watch = allows(with_parameters(
        &path,
        &[("fieldSelector", &fields), ("watch", "true"), ("resourceVersion", "0")],
    ))
    .await;
    let get = allows(format!("{path}/{}", query.name)).await.filter(|_| gettable);
    [get, allows(with_parameters(&path, &[("fieldSelector", &fields)])).await, watch, watch, watch]
}

#[tokio::test]
async fn all_five_rpcs_allow_and_deny_as_the_apiserver_does() {
    let (gateway, cluster, api) = (Gateway::start(&[AUTH]).await, Cluster::shared(), api());
    let (home, away, all) =
        (api.new_namespace().await, api.new_namespace().await, ["get", "list", "watch"]);
    let by_name = |resource| json!({ "apiGroups": [""], "resources": [resource], "verbs": all, "resourceNames": ["x"] });
    let mut tokens = vec![
        cluster.admin_token.clone(),
        api.new_account().await.1,
        format!("{}-alice", cluster.admin_token),
    ];
    api.grant_to(json!({ "kind": "User", "name": "alice" }), &home, rule("", "secrets", &["get"]))
        .await;
    api.grant_to(json!({ "kind": "Group", "name": "qa" }), &away, rule("", "secrets", &["watch"]))
        .await;
    for (namespace, rule) in [
        (&*home, rule("", "secrets", &all)),
        (&home, rule("", "secrets", &["list"])),
        (&home, by_name("secrets")),
        (&home, rule("", "nodes", &all)),
        (&home, rule("", "namespaces", &all)),
        ("", rule("", "secrets", &["watch"])),
        ("", by_name("secrets")),
        ("", by_name("nodes")),
    ] {
        let (account, token) = api.new_account().await;
        api.grant(&account, namespace, rule).await;
        tokens.push(token);
    }
    let own_namespace = format!("metadata.namespace={home}");
    let queries = [
        ("secrets", "", "", ""),
        ("secrets", "", "x", ""),
        ("secrets", "", "", &*own_namespace),
        ("secrets", &*home, "", ""),
        ("secrets", &home, "x", ""),
        ("secrets", &home, "y", ""),
        ("secrets", &home, "", "metadata.name=x"),
        ("secrets", &home, "", "metadata.name!=x"),
        ("secrets", &home, "", "metadata.name=x,metadata.name=w"),
        ("secrets", &away, "x", ""),
        ("nodes", "", "", ""),
        ("nodes", &home, "", ""),
        ("nodes", &home, "x", ""),
        ("namespaces", "", &*home, ""),
        ("namespaces", &home, &away, ""),
    ];
    let (mut allowed, mut denied) = (0, 0);
    for (number, token) in tokens.iter().enumerate() {
        let (caller, direct) =
            (Caller::of(&gateway, token), cluster.api_as(json!({ "token": token })));
        let verdicts = queries.map(async |(kind, namespace, name, fields)| {
            let query = pb::Query {
                namespace: namespace.into(),
                field_selector: fields.into(),
                ..named(name, &resource(kind))
            };
            let gettable = !name.is_empty() && (kind != "secrets" || !namespace.is_empty());
            let expected = apiserver_allows(&direct, &query, kind == "secrets", gettable).await;
            assert_eq!(
                gateway_allows(&caller, &query, gettable).await,
                expected,
                "caller {number}: {query:?}"
            );
            expected
        });
        for verdict in join_all(verdicts).await.into_iter().flatten().flatten() {
            *(if verdict { &mut allowed } else { &mut denied }) += 1;
        }
    }
    assert!(allowed > 150 && denied > 150, "{allowed} and {denied}");
}

#[tokio::test]
async fn neither_a_borrowed_cursor_nor_waiting_for_a_kind_gets_past_and_no_informer_starts() {
    let (kind, (_, token)) = (Kind::new(&api()), api().new_account().await);
    let gateway = Gateway::start(&[AUTH]).await;
    let unauthorized = Caller::of(&gateway, &token);
    let mut watch = unauthorized
        .watch(pb::WatchRequest { wait_for_kind: true, ..watching(kind.wire()) })
        .await
        .unwrap();
    let (mut registrar, mut track) = (unauthorized.registrar().await, unauthorized.track().await);
    registrar.replace(&[("e", kind.wire())]).await;
    track.replace("o", &[named("a", &kind.wire())]).await;
    watch.expect(&["pending UNKNOWN_KIND"]).await;
    registrar.expect(&["ack", "e pending UNKNOWN_KIND"]).await;
    track.expect(&["ack", "o pending UNKNOWN_KIND"]).await;
    kind.install().await;
    assert_eq!(reason(&watch.try_next().await.unwrap_err()), "PermissionDenied FORBIDDEN");
    registrar.expect(&["e failed FORBIDDEN"]).await;
    track.expect(&["o failed FORBIDDEN"]).await;
    assert!(gateway.logged("starting").is_empty());

    let mut owner = Caller::of(&gateway, &Cluster::shared().admin_token)
        .watch(watching(kind.wire()))
        .await
        .unwrap();
    owner.until("synced").await;
    let mut borrowed = unauthorized
        .watch(pb::WatchRequest { cursor: owner.cursor.clone(), ..watching(kind.wire()) })
        .await
        .unwrap();
    assert_eq!(reason(&borrowed.try_next().await.unwrap_err()), "PermissionDenied FORBIDDEN");
}

#[tokio::test]
async fn a_deleted_binding_ends_a_watch_and_fails_only_its_entry_and_reference() {
    let (gateway, kind) = setup(&[AUTH, "--auth-recheck=2s"]).await;
    let ((account, token, binding), namespace) =
        (watcher_of(&kind).await, api().new_namespace().await);
    api().grant(&account, &namespace, rule(&kind.group, kind.plural, &["watch"])).await;
    let (caller, kept) =
        (Caller::of(&gateway, &token), pb::Query { namespace: namespace.clone(), ..kind.wire() });
    let (mut registrar, mut track) = (caller.registrar().await, caller.track().await);
    let mut watch = caller.watch(watching(in_default(&kind))).await.unwrap();
    watch.until("synced").await;
    for (id, query) in [("lost", in_default(&kind)), ("kept", kept)] {
        registrar.send(pb::Mode::Add, &[(id, query.clone())]).await;
        track.replace(id, &[named("a", &query)]).await;
        registrar.until(&format!("{id} synced")).await;
        track.until(&format!("{id} catch_up")).await;
    }
    api().delete(&binding).await;
    assert_eq!(reason(&watch.error().await), "PermissionDenied FORBIDDEN");
    tokio::join!(registrar.until("lost failed FORBIDDEN"), track.until("lost failed FORBIDDEN"));
    kind.create("a").await;
    kind.create(&format!("{namespace}/a")).await;
    let (entries, triggers) =
        tokio::join!(registrar.until("kept added a"), track.until("kept added a"));
    assert!(entries.iter().chain(&triggers).all(|event| event.starts_with("kept")));
}

#[tokio::test]
async fn a_deleted_account_ends_even_empty_streams_and_the_sdk_resumes_with_a_new_token() {
    let (gateway, kind) = setup(&[AUTH, "--auth-recheck=2s"]).await;
    let ((account, token, _), (_, successor, _)) =
        tokio::join!(watcher_of(&kind), watcher_of(&kind));
    let (caller, scratch) = (Caller::of(&gateway, &token), Scratch::default());
    let (mut registrar, mut track) = (caller.registrar().await, caller.track().await);
    let sdk = |file| {
        Client::builder(&gateway.address).token_file(scratch.write(file, &token)).build().unwrap()
    };
    let [mut renewed, mut abandoned] =
        ["renewed", "abandoned"].map(|file| sdk(file).watch::<RawObject>(in_default(&kind).into()));
    tokio::join!(until(&mut renewed, "synced"), until(&mut abandoned, "synced"));
    scratch.write("renewed", successor);
    api().delete(&format!("/api/v1/namespaces/default/serviceaccounts/{account}")).await;
    kind.create("before").await;
    for status in [registrar.error().await, track.error().await] {
        assert_eq!(reason(&status), "Unauthenticated UNAUTHENTICATED");
    }
    until(&mut abandoned, "error UNAUTHENTICATED").await;
    let mut seen = until(&mut renewed, "stale UNAUTHENTICATED").await;
    kind.create("after").await;
    seen.extend(until(&mut renewed, "added after").await);
    assert!(!seen.contains(&"live RESYNCED".into()));
    assert_eq!(changes(seen), ["added before"]);
}

#[tokio::test]
async fn an_unanswered_recheck_withholds_data_until_it_is_answered() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[AUTH, "--auth-recheck=2s"]).await;
    let caller = Caller::of(&gateway, &watcher_of(&kind).await.1);
    let (mut watch, mut track) =
        (caller.watch(watching(in_default(&kind))).await.unwrap(), caller.track().await);
    track.replace("o", &[named("a", &kind.wire())]).await;
    tokio::join!(watch.until("synced"), track.until("o catch_up"));
    proxy.set(|path| if path.contains("reviews") { Action::Fail(500) } else { Action::Forward });
    tokio::join!(
        watch.until("stale UPSTREAM_UNAVAILABLE"),
        track.until("o stale UPSTREAM_UNAVAILABLE")
    );
    kind.create("a").await;
    eventually(async || gateway.metric("watchgate_informer_objects", &[]).await == 1.0).await;
    let newcomer =
        Caller::of(&gateway, &Cluster::shared().admin_token).watch_error(kind.wire()).await;
    assert_eq!(reason(&newcomer.unwrap()), "Unavailable UPSTREAM_UNAVAILABLE");
    assert_eq!(gateway.metric("watchgate_subscribers_behind", &[]).await, 1.0);
    assert_eq!(gateway.metric("watchgate_triggers_total", &[]).await, 1.0);
    proxy.set(|_| Action::Forward);
    tokio::join!(watch.until("added a"), track.until("o added a"));
}

#[tokio::test]
async fn a_denial_by_an_apiserver_that_is_not_ready_ends_nothing() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[AUTH, "--auth-recheck=2s"]).await;
    let mut watch = Caller::of(&gateway, &Cluster::shared().admin_token)
        .watch(watching(kind.wire()))
        .await
        .unwrap();
    watch.until("synced").await;
    let fail = |readyz| {
        move |path: &str| match path {
            "/readyz" => Action::Fail(readyz),
            _ if path.contains("reviews") => Action::Fail(403),
            _ => Action::Forward,
        }
    };
    proxy.set(fail(500));
    watch.until("stale UPSTREAM_UNAVAILABLE").await;
    proxy.set(fail(200));
    let status = watch.error().await;
    assert!(
        reason(&status).ends_with("GATEWAY_FORBIDDEN")
            && status.message().contains("system:auth-delegator")
    );
}

#[tokio::test]
async fn many_streams_and_references_take_few_reviews() {
    let (gateway, kind) = setup(&[AUTH]).await;
    let caller = Caller::of(&gateway, &watcher_of(&kind).await.1);
    assert!(
        join_all((0..100).map(|_| caller.watch_error(in_default(&kind))))
            .await
            .iter()
            .all(Option::is_none)
    );
    let mut track = caller.track().await;
    track
        .replace("o", &Vec::from_iter((0..10_000).map(|n| named(&format!("m{n}"), &kind.wire()))))
        .await;
    track.expect(&["ack"]).await;
    assert!(gateway.metric("watchgate_reviews_total", &[]).await < 50.0);
}

#[tokio::test]
async fn a_token_needs_the_apiserver_s_audience_or_a_given_one_and_only_health_needs_none() {
    let (gateway, kind) = setup(&[AUTH, "--audience=gateway", "--log-level=trace"]).await;
    let (account, own, _) = watcher_of(&kind).await;
    let (given, other) =
        (api().token(&account, &["gateway"]).await, api().token(&account, &["other"]).await);
    for (token, accepted) in
        [(&*own, true), (&given, true), (&other, false), ("wrong", false), ("", false)]
    {
        let rejection = Caller::of(&gateway, token).watch_error(in_default(&kind)).await;
        assert_eq!(
            rejection.map(|status| reason(&status)),
            (!accepted).then(|| "Unauthenticated UNAUTHENTICATED".into())
        );
    }
    eventually(async || gateway.is_ready().await).await;
    let mut reflection = command(tool("grpcurl"));
    reflection.args(["-plaintext", &gateway.address, "list"]);
    assert!(run(reflection).await.err.contains("Unauthenticated"));
    assert!([own, given, other].iter().all(|token| !gateway.log().contains(token)));
}
