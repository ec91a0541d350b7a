//! Track, without an SDK. Several of these are flaws of Knative's tracker.

use std::time::Duration;

use pb::{Mode, track_event::Event as Tracked};

use crate::{streams::*, support::*};

async fn open(gateway: &Gateway) -> RawTrack {
    Caller::of(gateway, "").track().await
}

fn leased(request: pb::TrackRequest, seconds: u64) -> pb::TrackRequest {
    pb::TrackRequest { lease: Duration::from_secs(seconds).try_into().ok(), ..request }
}

fn labelled(selector: &str, kind: &Kind) -> pb::Query {
    pb::Query { label_selector: selector.into(), ..kind.wire() }
}

#[tokio::test]
async fn observers_of_a_missing_secret_fire_through_its_life_and_others_do_not() {
    let (gateway, api, namespace) = (Gateway::start(&[]).await, api(), api().new_namespace().await);
    let (mut track, secrets) =
        (open(&gateway).await, format!("/api/v1/namespaces/{namespace}/secrets"));
    let [a, b, third] = ["a", "b", "third"].map(|name| format!("{namespace}/{name}"));
    let [tls, other] = ["tls", "other"].map(|name| [named(name, &resource("secrets"))]);
    for (observer, reference, fired) in [
        (&a, &tls, "a catch_up tls"),
        (&b, &tls, "b catch_up tls"),
        (&third, &other, "third catch_up other"),
    ] {
        track.replace(observer, reference).await;
        track.expect(&["ack", fired]).await;
    }
    api.create(&secrets, json!({ "metadata": { "name": "tls" } })).await;
    track.expect_in_any_order(&["a added tls", "b added tls"]).await;
    track.replace(&a, &tls).await;
    track.expect(&["ack"]).await;
    api.patch(&format!("{secrets}/tls"), json!({ "stringData": { "k": "v" } })).await;
    track.expect_in_any_order(&["a modified tls", "b modified tls"]).await;
    api.delete(&format!("{secrets}/tls")).await;
    track.expect_in_any_order(&["a deleted tls", "b deleted tls"]).await;

    track.replace(&a, &[]).await;
    track.expect(&["ack"]).await;
    api.create(&secrets, json!({ "metadata": { "name": "tls" } })).await;
    api.create(&secrets, json!({ "metadata": { "name": "other" } })).await;
    track.expect_in_any_order(&["b added tls", "third added other"]).await;
}

#[tokio::test]
async fn ten_thousand_leases_expire_unprompted_and_free_the_informer() {
    let (gateway, kind) = setup(&["--linger=0s"]).await;
    let (holder, mut track) = (gateway.synced(kind.wire()).await, open(&gateway).await);
    let references: Vec<_> = (0..10_000).map(|n| named(&format!("m{n}"), &kind.wire())).collect();
    track.requests.send(leased(tracking("o", Mode::Add, &references), 2)).await.unwrap();
    track.expect(&["ack"]).await;
    drop(holder);
    let mut expired = std::collections::HashSet::new();
    while expired.len() < references.len() {
        if let Tracked::Expired(expiry) = track.event().await.unwrap() {
            assert!(expired.insert(expiry.reference.unwrap().name));
        }
    }
    eventually(async || kind.upstream_watches().await == 0).await;
    track.replace("o", &references[..1]).await;
    track.expect(&["ack", "o catch_up m0"]).await;
}

#[tokio::test]
async fn leases_are_per_reference_and_the_modes_touch_only_what_they_list() {
    let (gateway, kind) = setup(&[]).await;
    let (_loaded, mut track) = (gateway.synced(kind.wire()).await, open(&gateway).await);
    let [renewed, brief, removed] =
        ["renewed", "brief", "removed"].map(|name| named(name, &kind.wire()));
    track.replace("o", &[renewed.clone(), brief.clone(), removed.clone()]).await;
    track
        .expect_in_any_order(&[
            "ack",
            "o catch_up renewed",
            "o catch_up brief",
            "o catch_up removed",
        ])
        .await;
    for request in [
        tracking("o", Mode::Remove, &[removed]),
        leased(tracking("o", Mode::Add, &[renewed.clone(), brief]), 2),
        leased(tracking("o", Mode::Add, &[renewed]), 600),
    ] {
        track.requests.send(request).await.unwrap();
    }
    track.expect(&["ack", "ack", "ack", "o expired brief"]).await;
    for name in ["brief", "removed", "renewed"] {
        kind.create(name).await;
    }
    track.expect(&["o added renewed"]).await;
}

#[tokio::test]
async fn two_selectors_both_work_leaving_one_fires_and_two_matches_fire_once() {
    let (gateway, kind) = setup(&[]).await;
    let mut track = open(&gateway).await;
    track
        .replace(
            "o",
            &[labelled("x=1", &kind), labelled("y=1", &kind), named("both", &kind.wire())],
        )
        .await;
    track.expect_in_any_order(&["ack", "o catch_up", "o catch_up", "o catch_up both"]).await;
    kind.create_with("first", json!({ "x": "1" }), json!({})).await;
    track.expect(&["o added first"]).await;
    kind.label("first", json!({ "x": null })).await;
    track.expect(&["o deleted first"]).await;
    kind.create_with("both", json!({ "x": "1" }), json!({})).await;
    track.expect(&["o added both"]).await;
    kind.label("first", json!({ "y": "1" })).await;
    track.expect(&["o added first"]).await;
}

#[tokio::test]
async fn references_reach_other_namespaces_the_cluster_and_any_legal_name() {
    let ((gateway, kind), namespace) = (setup(&[]).await, api().new_namespace().await);
    let (mut track, role) = (open(&gateway).await, format!("system:Tracked {}", unique("é")));
    let within = |namespace: &str, name| pb::Query {
        namespace: namespace.into(),
        ..named(name, &kind.wire())
    };
    track
        .replace(
            "o",
            &[
                within(&namespace, "there"),
                within("*", "anywhere"),
                within("", "here"),
                named(&role, &resource("clusterroles")),
            ],
        )
        .await;
    track
        .expect_in_any_order(&[
            "ack",
            "o catch_up there",
            "o catch_up anywhere",
            "o catch_up here",
            &format!("o catch_up {role}"),
        ])
        .await;
    for key in [
        "there".into(),
        format!("{namespace}/here"),
        format!("{namespace}/there"),
        format!("{namespace}/anywhere"),
        "here".into(),
    ] {
        kind.create(&key).await;
    }
    // Up to three informers serve these, and nothing orders one's triggers with another's.
    track.expect_in_any_order(&["o added there", "o added anywhere", "o added here"]).await;
    api()
        .create(
            "/apis/rbac.authorization.k8s.io/v1/clusterroles",
            json!({ "metadata": { "name": role } }),
        )
        .await;
    track.expect(&[&format!("o added {role}")]).await;
}

#[tokio::test]
async fn a_bad_reference_lists_its_faults_and_costs_the_others_nothing() {
    let (gateway, kind) = setup(&[]).await;
    // For a kind that the gateway has yet to discover, some rejections would follow the Ack.
    let (_known, mut track) = (gateway.synced(kind.wire()).await, open(&gateway).await);
    let bad = pb::Query {
        namespace: "No".into(),
        label_selector: "a b".into(),
        ..named("a/b", &kind.wire())
    };
    let good = pb::Query { namespace: "default".into(), ..named("a", &kind.wire()) };
    track.replace("/o", &[bad, good, kind.wire(), named("a", &kind.wire())]).await;
    let Tracked::Ack(ack) = track.event().await.unwrap() else { panic!("expected an ack") };
    let fields = |rejection: &pb::Rejection| {
        let faults = rejection
            .message
            .split("; ")
            .filter_map(|fault| fault.strip_prefix("query.")?.split(':').next());
        format!("{} {}", rejection.index, Vec::from_iter(faults).join(","))
    };
    assert_eq!(
        Vec::from_iter(ack.rejections.iter().map(fields)),
        ["0 label_selector,name,namespace", "2 name", "3 namespace"]
    );
    track.expect(&["o catch_up a"]).await;
    track
        .requests
        .send(pb::TrackRequest { mode: 99, ..tracking("o", Mode::Add, &[]) })
        .await
        .unwrap();
    assert_eq!(reason(&track.error().await), "InvalidArgument INVALID_QUERY");
}

#[tokio::test]
async fn a_change_that_only_a_relist_finds_fires() {
    let (cluster, kind) = (Cluster::shared(), Kind::installed(&api()).await);
    let proxy = Proxy::to(cluster).await;
    let relay = Relay::to(proxy.port).await;
    let kubeconfig = cluster.kubeconfig_via(&format!("http://{}", relay.address()));
    let gateway = Gateway::start_with(&kubeconfig, &["--widen-after=0"]).await;
    let mut track = open(&gateway).await;
    for name in ["edited", "gone", "same"] {
        kind.create(name).await;
    }
    for name in ["edited", "gone", "same"] {
        track.replace(name, &[named(name, &kind.wire())]).await;
        track.expect(&["ack", &format!("{name} catch_up {name}")]).await;
    }
    relay.set(Flow::Refuse);
    let each = |suffix: &str| ["edited", "gone", "same"].map(|name| format!("{name} {suffix}"));
    track
        .expect_in_any_order(&each("stale UPSTREAM_UNAVAILABLE").each_ref().map(String::as_str))
        .await;
    kind.edit("edited").await;
    kind.delete("gone").await;
    // Like a 410 this leads to a relist, but it adds no condition with another reason.
    let mut refusal = Some(Action::Fail(400));
    proxy.set(move |uri| refusal.take_if(|_| uri.contains("watch")).unwrap_or(Action::Forward));
    relay.set(Flow::Pass);
    let [a, b, c] = each("live RELISTED");
    track.expect_in_any_order(&[&a, &b, &c, "edited modified edited", "gone deleted gone"]).await;
}

#[tokio::test]
async fn a_late_kind_costs_one_list_however_many_wait_for_it() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::new(&api()));
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let mut tracks = futures::future::join_all((0..30).map(|_| open(&gateway))).await;
    for track in &mut tracks {
        track.replace("o", &[named("a", &kind.wire())]).await;
        track.expect(&["ack"]).await;
    }
    for track in &mut tracks {
        track.expect(&["o pending UNKNOWN_KIND"]).await;
    }
    assert!(proxy.requests(&kind.group).is_empty());
    kind.install().await;
    for track in &mut tracks {
        assert_eq!(track.until("o catch_up a").await.last().unwrap(), "o live LOADED");
    }
    assert_eq!(gateway.logged("listed").len(), 1);
    eventually(async || kind.upstream_watches().await == 1).await;
    kind.create("a").await;
    tracks[0].until("o added a").await;
    kind.uninstall().await;
    tracks[0].until("o deleted a").await;
}

#[tokio::test]
async fn a_slow_client_gets_the_newest_trigger_and_not_all() {
    let (gateway, kind) = setup(&[]).await;
    let narrow = gateway.endpoint().initial_stream_window_size(1024).connect_lazy();
    let mut track = Caller(Stub::new(narrow), String::new()).track().await;
    let observers: Vec<_> = (0..200).map(|n| format!("{n:0500}")).collect();
    kind.create("a").await;
    for observer in &observers {
        track.replace(observer, &[named("a", &kind.wire())]).await;
        track.until(&format!("{observer} catch_up")).await;
    }
    let mut observer = gateway.synced(kind.wire()).await;
    for _ in 0..100 {
        kind.edit("a").await;
    }
    kind.delete("a").await;
    observer.until("deleted a").await;
    let (mut deleted, mut triggers) = (0, 0);
    while deleted < observers.len() {
        deleted += usize::from(track.next_event().await.ends_with("deleted a"));
        triggers += 1;
    }
    assert!(triggers < observers.len() * 50, "{triggers}");
}

#[tokio::test]
async fn one_change_can_be_an_edit_to_one_reference_and_a_delete_to_another() {
    let (gateway, kind) = setup(&[]).await;
    kind.create_with("a", json!({ "x": "1" }), json!({})).await;
    let mut track = open(&gateway).await;
    track.replace("o", &[labelled("x=1", &kind), named("a", &kind.wire())]).await;
    track.expect_in_any_order(&["ack", "o catch_up", "o catch_up a"]).await;
    kind.label("a", json!({ "x": null })).await;
    track.expect_in_any_order(&["o modified a", "o deleted a"]).await;
}

#[tokio::test]
async fn filters_that_are_always_busy_do_not_hold_up_the_stream() {
    let (gateway, kind) = setup(&[]).await;
    let mut track = open(&gateway).await;
    kind.create("busy").await;
    let filter =
        |n| pb::Query { filter: format!("object.metadata.name == 'none{n}'"), ..kind.wire() };
    track.replace("filters", &Vec::from_iter((0..2000).map(filter))).await;
    track.replace("o", &[named("a", &kind.wire())]).await;
    track.until("o catch_up a").await;
    let writing = async {
        for n in 0..2000 {
            if n == 10 {
                kind.create("a").await;
            }
            kind.edit("busy").await;
        }
    };
    tokio::select! {
        () = writing => panic!("the trigger waited for the writes to end"),
        _ = track.until("o added a") => {}
    }
}
