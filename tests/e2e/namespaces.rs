//! Queries for several namespaces: by a list, and by a selector.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio_util::sync::CancellationToken;

use crate::{
    authorization::{AUTH, rule},
    frugal::*,
    streams::*,
    support::*,
};

/// A kind, and namespaces that have one object of it each: `a`, `b` and so on.
struct Tenants {
    kind: Kind,
    names: Vec<String>,
    label: String,
}

impl Tenants {
    async fn new(count: u8) -> Self {
        let (kind, label, mut names) = (Kind::installed(&api()).await, unique("team"), Vec::new());
        for object in (b'a'..).take(count.into()).map(char::from) {
            let name = format!("{label}-{object}");
            api().create("/api/v1/namespaces", json!({ "metadata": { "name": name } })).await;
            kind.create(&format!("{name}/{object}")).await;
            names.push(name);
        }
        Self { kind, names, label }
    }

    async fn select(&self, index: usize, is_selected: bool) {
        let labels = json!({ "team": is_selected.then_some(&self.label) });
        let path = format!("/api/v1/namespaces/{}", self.names[index]);
        api().patch(&path, json!({ "metadata": { "labels": labels } })).await;
    }

    async fn create(&self, index: usize, name: &str) -> Value {
        self.kind.create(&format!("{}/{name}", self.names[index])).await
    }

    fn selected(&self) -> pb::Query {
        pb::Query { namespace_selector: format!("team={}", self.label), ..self.kind.wire() }
    }

    fn listed(&self, count: usize) -> pb::Query {
        within(&self.names[..count].join(","), &self.kind)
    }

    /// The binding.
    async fn grant(&self, account: &str, index: usize) -> String {
        let rule = rule(&self.kind.group, "mice", &["list", "watch"]);
        api().grant(account, &self.names[index], rule).await
    }
}

/// Skips conditions.
async fn next_object(watch: &mut RawWatch) -> Case {
    loop {
        match watch.next().await {
            Case::Condition(_) => {}
            other => return other,
        }
    }
}

async fn condition(watch: &mut RawWatch) -> pb::Condition {
    match watch.next().await {
        Case::Condition(condition) => condition,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn namespaces_come_and_go_in_every_rpc_whatever_their_informers() {
    for widen_after in ["--widen-after=0", "--widen-after=1", "--widen-after=16"] {
        let (gateway, tenants) =
            tokio::join!(Gateway::start(std::slice::from_ref(&widen_after)), Tenants::new(3));
        let (caller, query) = (Caller::of(&gateway, ""), tenants.selected());
        let mut watch = gateway.watch(query.clone()).await;
        let (mut track, mut registrar) = (caller.track().await, caller.registrar().await);
        track.replace("o", std::slice::from_ref(&query)).await;
        registrar.replace(&[("e", query.clone())]).await;
        watch.expect(&["snapshot", "synced"]).await;
        track.expect(&["ack", "o catch_up"]).await;
        registrar.expect(&["ack", "e snapshot", "e synced"]).await;
        let mut expect = async |event: &str| {
            watch.expect(&[event]).await;
            track.expect(&[&format!("o {}", event.replace("unselected", "deleted"))]).await;
            registrar.expect(&[&format!("e {event}")]).await;
        };

        tenants.select(0, true).await;
        expect("added a").await;
        tenants.select(1, true).await;
        expect("added b").await;
        tenants.create(2, "unseen").await;
        tenants.select(0, false).await;
        expect("unselected a").await;
        tenants.create(0, "unseen").await;
        let written = tenants.create(1, "new").await;
        assert_eq!(list(&gateway, query.clone(), &version_of(&written)).await.0, ["b", "new"]);
        expect("added new").await;
        assert_eq!(try_get(&gateway, named("new", &query), "").await.unwrap(), Some(written));
        assert_eq!(try_get(&gateway, named("unseen", &query), "").await.unwrap(), None);
    }
}

#[tokio::test]
async fn cursors_and_versions_hold_across_a_change_of_namespaces() {
    let (gateway, other, tenants) =
        tokio::join!(Gateway::start(&[]), Gateway::start(&["--widen-after=0"]), Tenants::new(3));
    let query = tenants.selected();
    tokio::join!(tenants.select(0, true), tenants.select(1, true));
    let (mut witness, _warm) =
        (gateway.synced(query.clone()).await, other.synced(query.clone()).await);
    let (cursor, (_, first)) = (witness.cursor.clone(), list(&gateway, query.clone(), "").await);
    assert!(informers(&gateway, "mice").await.iter().all(|it| it.contains(&tenants.label)));

    tenants.select(0, false).await;
    witness.expect(&["unselected a"]).await;
    tenants.select(2, true).await;
    witness.expect(&["added c"]).await;
    let missed = ["unselected a", "added c", "synced"];
    gateway.resume(query.clone(), &cursor).await.expect(&missed).await;
    watch_from(&gateway, query.clone(), first.clone()).await.expect(&missed).await;
    let (_, version) = list(&gateway, query.clone(), "").await;
    watch_from(&gateway, query.clone(), version).await.expect(&["synced"]).await;

    // An informer that starts now knows nothing of the namespaces that matched then.
    let cold =
        pb::Query { namespace_selector: query.namespace_selector.clone() + ",!x", ..query.clone() };
    let request = pb::WatchRequest { resource_version: first, ..watching(cold) };
    assert_eq!(reason(&other.watch_error(request).await), "OutOfRange EXPIRED");

    tenants.create(1, "new").await;
    witness.expect(&["added new"]).await;
    tenants.create(2, "newer").await;
    let mut moved = other.resume(query.clone(), &witness.cursor).await;
    assert!(moved.until("added newer").await.iter().all(|event| event == "synced"));
}

#[tokio::test]
async fn a_read_of_several_namespaces_is_as_new_as_it_asks_and_refuses_the_future() {
    let (gateway, tenants) = tokio::join!(Gateway::start(&[]), Tenants::new(3));
    assert_eq!(list(&gateway, tenants.listed(2), "").await.0, ["a", "b"]);
    tenants.create(0, "x").await;
    let elsewhere = version_of(&tenants.create(2, "x").await);
    assert_eq!(list(&gateway, tenants.listed(2), &elsewhere).await.0, ["a", "x", "b"]);

    let future =
        try_get(&gateway, named("x", &tenants.listed(2)), "99999999999").await.unwrap_err();
    assert!(future.message().contains("the cluster has not reached"), "{future}");
    let ambiguous = try_get(&gateway, named("x", &tenants.listed(3)), "").await.unwrap_err();
    assert!(ambiguous.message().contains("several namespaces"), "{ambiguous}");
}

#[tokio::test]
async fn a_replica_whose_namespaces_lag_neither_answers_nor_resumes_from_the_past() {
    let (proxy, tenants) = (Proxy::to(Cluster::shared()).await, Tenants::new(2).await);
    let (current, query) = (Gateway::start(&[]).await, tenants.selected());
    let flags = ["--widen-after=0", "--watch-timeout=1s"];
    let lagging = Gateway::start_with(&proxy.kubeconfig, &flags).await;
    tenants.select(0, true).await;
    let (mut watch, mut behind) =
        tokio::join!(current.synced(query.clone()), lagging.synced(query.clone()));
    let gate = tokio_util::sync::CancellationToken::new();
    let (held, watches) = (gate.clone(), || proxy.requests("namespaces?watch").len());
    proxy.set(move |uri| {
        if uri.contains("namespaces?watch") {
            Action::ForwardAfter(held.clone())
        } else {
            Action::Forward
        }
    });
    let before = watches();
    eventually(async || watches() > before).await;

    tenants.select(1, true).await;
    watch.expect(&["added b"]).await;
    let version = version_of(&tenants.create(0, "later").await);
    watch.expect(&["added later"]).await;
    behind.until("added later").await;
    let mut moved = lagging.resume(query.clone(), &watch.cursor).await;
    let checks = || proxy.requests("namespaces?limit").len();
    let before = checks();
    let (read, ()) = tokio::join!(list(&lagging, query, &version), async {
        eventually(async || checks() > before).await;
        gate.cancel();
    });
    assert_eq!(read.0, ["a", "later", "b"]);
    let events = changes(moved.until("synced").await);
    assert!(
        !events.contains(&"snapshot".into()) || events.contains(&"added b".into()),
        "{events:?}"
    );
}

/// Makes the informers for all namespaces lag, until the token is cancelled.
async fn hold_wide_watches(proxy: &Proxy, refuses_narrow: Arc<AtomicBool>) -> CancellationToken {
    let (gate, watches) = (CancellationToken::new(), || proxy.requests("v1/mice?watch").len());
    let held = gate.clone();
    proxy.set(move |uri| match uri.contains("v1/mice?watch") {
        true => Action::ForwardAfter(held.clone()),
        _ if uri.contains("mice?watch") && refuses_narrow.load(SeqCst) => Action::Fail(403),
        _ => Action::Forward,
    });
    let before = watches();
    eventually(async || watches() > before).await;
    gate
}

#[tokio::test]
async fn a_namespace_that_returns_on_a_lagging_informer_waits_for_it_and_delays_no_other() {
    let (proxy, tenants) = (Proxy::to(Cluster::shared()).await, Tenants::new(2).await);
    let flags = ["--linger=0s", "--watch-timeout=1s"];
    let gateway = Gateway::start_with(&proxy.kubeconfig, &flags).await;
    tokio::join!(tenants.select(0, true), tenants.select(1, true));
    let mut watch = gateway.synced(tenants.selected()).await;
    let _wide = gateway.synced(tenants.kind.wire()).await;
    let gate = hold_wide_watches(&proxy, Arc::default()).await;

    let newest = version_of(&tenants.kind.edit(&format!("{}/a", tenants.names[0])).await);
    watch.until("modified a").await;
    tenants.select(0, false).await;
    watch.until("unselected a").await;
    eventually(async || informers(&gateway, "mice").await.len() == 3).await;
    let probes = || proxy.requests("watchgate-probe").len();
    let before = probes();
    tenants.select(0, true).await;
    let mut events = Vec::new();
    for _ in 0..30 {
        tenants.kind.edit(&format!("{}/b", tenants.names[1])).await;
        events.push(next_object(&mut watch).await);
    }
    assert!(probes() - before < 25, "{} probes for 30 writes", probes() - before);

    gate.cancel();
    events.push(next_object(&mut watch).await);
    events.retain(|event| !matches!(event, Case::Modified(object) if object.name == "b"));
    let [Case::Added(object)] = &events[..] else { panic!("{events:?}") };
    assert_eq!(object.resource_version, newest);
}

#[tokio::test]
async fn a_namespace_whose_informer_is_refused_does_not_go_back_in_time_on_another() {
    let (proxy, tenants) = (Proxy::to(Cluster::shared()).await, Tenants::new(2).await);
    let flags = ["--linger=0s", "--watch-timeout=1s"];
    let gateway = Gateway::start_with(&proxy.kubeconfig, &flags).await;
    let metadata = |query| pb::Query { view: pb::View::Metadata.into(), ..query };
    let narrow = gateway.synced(tenants.listed(1)).await;
    tenants.select(0, true).await;
    let mut watch = gateway.synced(metadata(tenants.selected())).await;
    let _wide = gateway.synced(metadata(tenants.kind.wire())).await;
    tenants.select(1, true).await;
    watch.until("added b").await;
    drop(narrow);
    let refuses_narrow = Arc::<AtomicBool>::default();
    let gate = hold_wide_watches(&proxy, refuses_narrow.clone()).await;

    let a = format!("{}/a", tenants.names[0]);
    tenants.kind.edit(&a).await;
    watch.until("modified a").await;
    refuses_narrow.store(true, SeqCst);
    eventually(async || informers(&gateway, "mice").await.iter().all(|it| !it.contains("full")))
        .await;
    gate.cancel();
    let newest = version_of(&tenants.kind.edit(&a).await);
    let Case::Modified(object) = next_object(&mut watch).await else { panic!("not modified") };
    assert_eq!(object.resource_version, newest);
}

#[tokio::test]
async fn a_list_widens_only_if_its_new_informers_do_not_fit() {
    let tenants = Tenants::new(4).await;
    for (listed, is_wide) in [(3, false), (4, true)] {
        let gateway = Gateway::start(&["--widen-after=3"]).await;
        let _running = gateway.synced(within(&tenants.names[1..3].join(","), &tenants.kind)).await;
        let _watch = gateway.synced(tenants.listed(listed)).await;
        let all = informers(&gateway, "mice").await;
        let runs = |namespace: &str| all.iter().any(|it| it.starts_with(&format!("{namespace}/ ")));
        assert_eq!((runs(""), runs(&tenants.names[0])), (is_wide, !is_wide), "{all:?}");
    }
}

#[tokio::test]
async fn many_selectors_share_their_probes_and_a_get_pulls_one_body() {
    let (proxy, tenants) = (Proxy::to(Cluster::shared()).await, Tenants::new(2).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &["--widen-after=1"]).await;
    tokio::join!(tenants.select(0, true), tenants.select(1, true));
    let get = |n| {
        let namespace_selector = format!("team={},!x{n}", tenants.label);
        try_get(&gateway, pb::Query { namespace_selector, ..named("b", &tenants.kind.wire()) }, "")
    };
    let began = std::time::Instant::now();
    assert!(get(0).await.unwrap().unwrap()["spec"].is_object());
    assert!(informers(&gateway, "mice").await.iter().all(|it| it.contains("metadata")));
    futures::future::try_join_all((1..100).map(get)).await.unwrap();
    let probes = proxy.requests("watchgate-probe").len() as f64;
    assert!(probes <= 1.0 + 4.0 * began.elapsed().as_secs_f64(), "{probes} probes");
    assert_eq!(proxy.requests("name%3Db").len(), 1);
}

#[tokio::test]
async fn a_caller_gets_the_namespaces_that_they_may_watch_and_is_told_of_the_others() {
    let (api, tenants) = (api(), Tenants::new(2).await);
    let (gateway, (account, token)) =
        (Gateway::start(&[AUTH, "--auth-recheck=2s"]).await, api.new_account().await);
    let (caller, binding) = (Caller::of(&gateway, &token), tenants.grant(&account, 0).await);
    tokio::join!(tenants.select(0, true), tenants.select(1, true));
    for (query, missing) in
        [(tenants.selected(), "list namespaces"), (tenants.listed(2), &tenants.names[1])]
    {
        let status = caller.watch_error(query).await.unwrap();
        assert_eq!(reason(&status), "PermissionDenied FORBIDDEN");
        assert!(status.message().contains(missing), "{status}");
    }

    api.grant(&account, "", rule("", "namespaces", &["list", "watch"])).await;
    eventually(async || caller.watch_error(tenants.selected()).await.is_none()).await;
    let mut watch = caller.watch(watching(tenants.selected())).await.unwrap();
    watch.expect(&["snapshot", "added a"]).await;
    let left_out = condition(&mut watch).await;
    assert_eq!((left_out.state(), &*left_out.reason), (pb::State::Live, "FORBIDDEN"));
    assert!(
        left_out.message.contains(&tenants.names[1])
            && !left_out.message.contains(&tenants.names[0])
    );
    watch.expect(&["synced"]).await;

    tenants.grant(&account, 1).await;
    watch.expect(&["added b", "live LOADED"]).await;
    eventually(async || caller.watch_error(tenants.listed(2)).await.is_none()).await;
    let mut listed = caller.watch(watching(tenants.listed(2))).await.unwrap();
    listed.expect(&["snapshot", "added a", "added b", "synced"]).await;

    api.delete(&binding).await;
    watch.expect(&["unselected a", "live FORBIDDEN"]).await;
    assert_eq!(reason(&listed.error().await), "PermissionDenied FORBIDDEN");
    tenants.create(0, "unseen").await;
    tenants.create(1, "seen").await;
    watch.expect(&["added seen"]).await;
}

#[tokio::test]
async fn a_gateway_needs_rights_only_in_the_namespaces_that_it_is_asked_for() {
    let (api, tenants) = (api(), Tenants::new(3).await);
    let (account, token) = api.new_account().await;
    tokio::join!(tenants.grant(&account, 0), tenants.grant(&account, 1));
    let gateway = gateway_as(&token, &["--widen-after=1"]).await;
    let mut listed = gateway.watch(tenants.listed(2)).await;
    listed.expect(&["snapshot", "added a", "added b", "synced"]).await;
    for (query, missing) in
        [(tenants.listed(3), &*tenants.names[2]), (tenants.selected(), "namespaces")]
    {
        let status = gateway.watch_error(watching(query)).await;
        assert_eq!(reason(&status), "PermissionDenied GATEWAY_FORBIDDEN");
        assert!(status.message().contains(missing), "{status}");
    }

    api.grant(&account, "", rule("", "namespaces", &["list", "watch"])).await;
    tokio::join!(tenants.select(1, true), tenants.select(2, true));
    let gateway = gateway_as(&token, &[]).await;
    let mut selected = gateway.watch(tenants.selected()).await;
    selected.expect(&["snapshot", "added b", "live GATEWAY_FORBIDDEN", "synced"]).await;
    tenants.grant(&account, 2).await;
    selected.expect(&["added c", "live LOADED"]).await;
}

#[tokio::test]
async fn several_namespaces_go_stale_in_an_outage_and_follow_their_kind_away_and_back() {
    let (proxy, tenants) = (Proxy::to(Cluster::shared()).await, Tenants::new(2).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &["--watch-timeout=1s"]).await;
    let mut watch = gateway.synced(tenants.listed(2)).await;
    let failing = tenants.names[1].clone();
    proxy.set(move |uri| if uri.contains(&failing) { Action::Fail(503) } else { Action::Forward });
    watch.expect(&["stale UPSTREAM_UNAVAILABLE"]).await;
    tenants.create(1, "missed").await;
    tenants.create(0, "seen").await;
    watch.expect(&["added seen"]).await;
    proxy.set(|_| Action::Forward);
    let mut healed = [describe(&watch.next().await), describe(&watch.next().await)];
    healed.sort();
    assert_eq!(healed, ["added missed", "live LOADED"]);

    tenants.kind.uninstall().await;
    assert_eq!(changes(watch.until("pending UNKNOWN_KIND").await).len(), 4);
    tenants.kind.install().await;
    watch.until("synced").await;
    tenants.create(1, "again").await;
    assert_eq!(changes(watch.until("added again").await), [""; 0]);
}

#[tokio::test]
async fn bad_namespaces_are_refused_with_the_cause() {
    let gateway = Gateway::start(&[]).await;
    for (kind, namespace, selector, cause) in [
        ("pods", "shop", "a=b", "query.namespace_selector: cannot be combined with a namespace"),
        ("pods", "shop,web", "a=b", "cannot be combined with a namespace"),
        ("nodes", "", "a=b", "query.namespace_selector: cannot be used on a Node"),
        ("pods", "", "a in", "query.namespace_selector: expected values"),
        ("pods", "shop,", "", r#"query.namespace: "" is not a namespace"#),
    ] {
        let (namespace, namespace_selector) = (namespace.into(), selector.into());
        let status = gateway
            .watch_error(watching(pb::Query { namespace, namespace_selector, ..resource(kind) }))
            .await;
        assert_eq!(reason(&status), "InvalidArgument INVALID_QUERY");
        assert!(status.message().contains(cause), "{status}");
    }
}
