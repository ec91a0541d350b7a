//! What reviews cost the apiserver, and what happens when they are slow or fail.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use crate::{authorization::*, streams::*, support::*};

const UNAVAILABLE: &str = "Unavailable UPSTREAM_UNAVAILABLE";
const UNAUTHENTICATED: &str = "Unauthenticated UNAUTHENTICATED";
const FORBIDDEN: &str = "PermissionDenied FORBIDDEN";

/// How a watch opens: `allowed`, or the code and reason of its error.
async fn outcome(gateway: &Gateway, token: &str, query: &pb::Query) -> String {
    let caller = Caller::of(gateway, token);
    let opened = async { caller.watch(watching(query.clone())).await?.try_next().await }.await;
    opened.map_or_else(
        |status| reason(&status),
        |event| {
            let event = describe(&event);
            if event.starts_with("pending") { event } else { "allowed".into() }
        },
    )
}

/// The states of a mock webhook.
const UP: u8 = 0;
const DOWN: u8 = 1;
const REPORTS_ERROR: u8 = 2;
const DENIES: u8 = 3;

/// Authenticates the token `bob` and authorizes that user, as both kinds of webhook.
async fn webhook(state: Arc<AtomicU8>) -> HttpServer {
    HttpServer::start(None, 1, move |request| {
        let mut review: Value = serde_json::from_slice(request.body()).unwrap();
        let state = state.load(Ordering::SeqCst);
        let is_banned = review["spec"]["token"] == "banned";
        let is_bob = |field: &str| state == UP && review["spec"][field] == "bob";
        review["status"] = match review["kind"].as_str() {
            Some("SubjectAccessReview") => json!({ "allowed": is_bob("user") }),
            _ if state == REPORTS_ERROR => json!({ "error": "the directory is not reachable" }),
            _ => json!({ "authenticated": is_bob("token"), "user": { "username": "bob" } }),
        };
        std::future::ready(Ok(match state {
            DOWN => response(503, ""),
            _ if is_banned => {
                let mut denial = response(403, review.to_string());
                denial.headers_mut().insert("content-type", "application/json".parse().unwrap());
                denial
            }
            _ => response(200, review.to_string()),
        }))
    })
    .await
}

#[tokio::test]
async fn neither_a_failing_webhook_nor_a_shutdown_delay_is_taken_for_a_verdict() {
    let (states, scratch) =
        ([UP, UP].map(|state| Arc::new(AtomicU8::new(state))), Scratch::default());
    let webhooks = join_all(states.clone().map(webhook)).await;
    let [authentication, authorization] = [0, 1].map(|index| {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "webhook",
            "clusters": [{ "name": "webhook", "cluster": { "server": webhooks[index].url } }],
            "contexts": [{ "name": "webhook", "context": { "cluster": "webhook" } }],
        });
        scratch.write(&unique("webhook"), kubeconfig.to_string())
    });
    let cluster = Cluster::start_with_flags(&[
        &format!("--authentication-token-webhook-config-file={authentication}"),
        "--authentication-token-webhook-cache-ttl=0s",
        "--authorization-mode=Webhook",
        &format!("--authorization-webhook-config-file={authorization}"),
        "--authorization-webhook-cache-authorized-ttl=1ms",
        "--authorization-webhook-cache-unauthorized-ttl=1ms",
        "--shutdown-delay-duration=1h",
    ])
    .await;
    let (api, flags) = (cluster.api(), [AUTH, "--auth-recheck=2s", "--audience=gateway"]);
    let (kind, (account, own_token)) = (Kind::installed(&api).await, api.new_account().await);
    api.grant(&account, "default", rule(&kind.group, kind.plural, &["list", "watch"])).await;
    let (gateway, query) =
        (Gateway::start_with(&cluster.kubeconfig(), &flags).await, in_default(&kind));
    let (token, foreign) =
        (api.token(&account, &["gateway"]).await, api.token(&account, &["other"]).await);
    let forged = format!("{}.AAAA", own_token.rsplit_once('.').unwrap().0);

    let mut watch = Caller::of(&gateway, "bob").watch(watching(query.clone())).await.unwrap();
    watch.until("synced").await;
    states[0].store(DOWN, Ordering::SeqCst);
    assert_eq!(outcome(&gateway, "new", &query).await, UNAVAILABLE);
    for (name, failing, state) in [("a", &states[0], REPORTS_ERROR), ("b", &states[1], DOWN)] {
        failing.store(state, Ordering::SeqCst);
        watch.until("stale UPSTREAM_UNAVAILABLE").await;
        assert_eq!(outcome(&gateway, &token, &query).await, "allowed");
        assert_eq!(outcome(&gateway, &foreign, &query).await, UNAUTHENTICATED);
        assert_eq!(outcome(&gateway, &forged, &query).await, UNAUTHENTICATED);
        kind.create(name).await;
        failing.store(UP, Ordering::SeqCst);
        watch.until(&format!("added {name}")).await;
    }
    for bad in ["wrong", "banned"] {
        assert_eq!(outcome(&gateway, bad, &query).await, UNAUTHENTICATED);
    }
    states[1].store(DENIES, Ordering::SeqCst);
    assert_eq!(reason(&watch.error().await), FORBIDDEN);

    let dangling = json!({
        "metadata": { "name": "dangling" }, "roleRef": { "kind": "ClusterRole", "name": "missing" },
        "subjects": [{ "kind": "ServiceAccount", "namespace": "default", "name": account }],
    });
    api.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", dangling).await;
    cluster.apiserver().signal(Signal::TERM);
    eventually(async || api.request("GET", "/readyz", None).await.0 == 500).await;
    assert_eq!(
        outcome(&gateway, &api.token(&account, &["gateway"]).await, &query).await,
        "allowed"
    );
    assert_eq!(outcome(&gateway, &token, &kind.wire()).await, FORBIDDEN);
    let kubeconfig = cluster.kubeconfig_with(&cluster.url(), json!({ "token": own_token }), "");
    Gateway::start_with(&kubeconfig, &[]).await.synced(query).await;
}

#[tokio::test]
async fn one_failed_review_stalls_no_other_caller() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[AUTH]).await;
    for failure in [Action::Fail(500), Action::Throttle(30), Action::Drop] {
        let (mut failure, (_, token, _)) = (Some(failure), watcher_of(&kind).await);
        proxy.set(move |path| {
            failure.take_if(|_| path.contains("reviews")).unwrap_or(Action::Forward)
        });
        assert_eq!(outcome(&gateway, &unique("token"), &kind.wire()).await, UNAVAILABLE);
        assert_eq!(outcome(&gateway, &token, &in_default(&kind)).await, "allowed");
    }
}

#[tokio::test]
async fn many_callers_do_not_flood_an_apiserver_that_throttles_reviews() {
    let proxy = Proxy::to(Cluster::shared()).await;
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[AUTH]).await;
    proxy.set(|_| Action::Throttle(2));
    let query = resource("ns");
    join_all((0..18).map(async |_| outcome(&gateway, &unique("token"), &query).await)).await;
    let times = proxy.requests("reviews");
    assert_eq!(times.len(), 18);
    assert!(times.windows(7).all(|seven| seven[6] - seven[0] >= Duration::from_secs(2)));
}

#[tokio::test]
async fn a_stream_does_not_pause_while_a_slow_apiserver_renews_its_grant() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[AUTH, "--auth-recheck=10s"]).await;
    let caller = Caller::of(&gateway, &watcher_of(&kind).await.1);
    let (mut watch, mut track) =
        (caller.watch(watching(in_default(&kind))).await.unwrap(), caller.track().await);
    track.replace("o", &[named("a", &kind.wire())]).await;
    tokio::join!(watch.until("synced"), track.until("o catch_up"));
    kind.create("a").await;
    tokio::join!(watch.until("added a"), track.until("o added a"));

    for review in ["tokenreviews", "subjectaccessreviews"] {
        let (release, before) =
            (tokio_util::sync::CancellationToken::new(), proxy.requests(review).len());
        let held = Action::ForwardAfter(release.clone());
        let mut held = Some(held);
        proxy.set(move |path| held.take_if(|_| path.ends_with(review)).unwrap_or(Action::Forward));
        eventually(async || proxy.requests(review).len() > before).await;
        kind.edit("a").await;
        tokio::join!(watch.expect(&["modified a"]), track.expect(&["o modified a"]));
        assert_eq!(proxy.requests(review).len(), before + 1, "the held review had timed out");
        release.cancel();
    }
}

#[tokio::test]
async fn polling_within_one_namespace_costs_no_request_and_a_new_permission_works_soon() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    let (account, token) = api().new_account().await;
    kind.create("a").await;
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[AUTH, "--auth-recheck=15s"]).await;
    let caller = Caller::of(&gateway, &token);
    let get = async || {
        let query = Some(named("a", &in_default(&kind)));
        caller.0.clone().get(caller.request(pb::GetRequest { query, ..Default::default() })).await
    };
    let began = Instant::now();
    assert_eq!(reason(&get().await.unwrap_err()), FORBIDDEN);
    api().grant(&account, "default", rule(&kind.group, kind.plural, &["get"])).await;
    eventually(async || get().await.is_ok()).await;

    let before = proxy.requests("").len();
    for round in 0.. {
        sleep(Duration::from_millis(1200)).await;
        if began.elapsed() > Duration::from_secs(14) {
            assert!(round > 1, "the permission took too long to work");
            break;
        }
        get().await.unwrap();
    }
    assert_eq!(proxy.requests("").len(), before);
}

#[tokio::test]
async fn a_group_that_filters_by_caller_is_refused_only_when_callers_are_authorized() {
    let kind = Kind::installed(&api()).await;
    let flag = format!("--per-caller-groups=other.example,{}", kind.group);
    let (open, gateway) = (Gateway::start(&[&flag]).await, Gateway::start(&[AUTH, &flag]).await);
    open.synced(kind.wire()).await;

    let admin = Caller::of(&gateway, &Cluster::shared().admin_token);
    let error = admin.watch_error(kind.wire()).await.unwrap();
    assert_eq!(reason(&error), FORBIDDEN);
    assert!(error.message().contains("--per-caller-groups"), "{error}");
    let query = named("a", &in_default(&kind));
    assert_eq!(gateway_allows(&admin, &query, true).await, [Some(false); 5]);
    assert!(admin.watch_error(resource("ns")).await.is_none());
}

#[tokio::test]
async fn openapi_is_fetched_only_for_a_caller_who_is_authorized() {
    let (proxy, kind) = (Proxy::to(Cluster::shared()).await, Kind::installed(&api()).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[AUTH]).await;
    let query = pb::Query { field_selector: "spec.size=2".into(), ..in_default(&kind) };
    let nobody = Caller::of(&gateway, &api().new_account().await.1);
    assert_eq!(gateway_allows(&nobody, &query, false).await[1..], [Some(false); 4]);
    assert_eq!(proxy.requests("/openapi"), []);
    let allowed = watcher_of(&kind).await.1;
    assert_eq!(outcome(&gateway, &allowed, &query).await, "InvalidArgument INVALID_QUERY");
    assert_ne!(proxy.requests("/openapi"), []);
}
