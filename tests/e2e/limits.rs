//! Each limit refuses by its flag's name, and spares everybody else.

use futures::{StreamExt, stream};
use tonic::Status;
use tonic_types::StatusExt;

use crate::{authorization::AUTH, streams::*, support::*};

fn assert_limit(rejection: Option<Status>, flag: &str, retryable: bool) {
    let status = rejection.unwrap_or_else(|| panic!("{flag} refused nothing"));
    assert_eq!(reason(&status), "ResourceExhausted LIMIT_EXCEEDED");
    assert!(
        status.message().contains(flag) && status.get_details_retry_info().is_some() == retryable,
        "{status:?}"
    );
}

#[tokio::test]
async fn oversized_requests_are_refused() {
    let gateway = Gateway::start(&["--max-request-bytes=100Ki"]).await;
    let (caller, pods) = (Caller::of(&gateway, ""), resource("pods"));
    let terms = String::from_iter((0..101).map(|n| format!("k{n},"))) + "k";
    for (query, flag) in [
        (named(&"a".repeat(200_000), &pods), "--max-request-bytes"),
        (named(&"a".repeat(70_000), &pods), "--max-query-bytes"),
        (pb::Query { field_selector: "a".repeat(40_000), ..pods.clone() }, "--max-selector-bytes"),
        (pb::Query { label_selector: terms, ..pods.clone() }, "--max-selector-terms"),
        (pb::Query { filter: "(".repeat(5000), ..pods.clone() }, "--max-filter-bytes"),
    ] {
        assert_limit(caller.watch_error(query).await, flag, false);
    }
}

#[tokio::test]
async fn connections_and_streams_are_counted_and_given_back() {
    let gateway = Gateway::start(&[
        "--max-connections=2",
        "--max-streams-per-connection=2",
        "--max-streams-per-caller=3",
    ])
    .await;
    let [first, second, third] = [(); 3].map(|()| Caller::of(&gateway, ""));
    let mut open = vec![first.track().await, first.track().await];
    assert_limit(first.watch_error(resource("ns")).await, "--max-streams-per-connection", true);
    open.push(second.track().await);
    assert_limit(second.watch_error(resource("ns")).await, "--max-streams-per-caller", true);
    assert_limit(third.watch_error(resource("ns")).await, "--max-connections", true);
    drop((open, first));
    eventually(async || third.watch_error(resource("ns")).await.is_none()).await;
}

#[tokio::test]
async fn entries_references_and_informers_are_counted() {
    let gateway = Gateway::start(&[
        "--max-entries-per-registrar=2",
        "--max-references-per-stream=2",
        "--max-informers=1",
    ])
    .await;
    let caller = Caller::of(&gateway, "");
    let (mut registrar, mut track) = (caller.registrar().await, caller.track().await);
    let [a, b, c] = ["a", "b", "c"].map(|name| named(name, &resource("ns")));
    registrar.replace(&[("a", a.clone()), ("b", b.clone()), ("c", c.clone())]).await;
    registrar.expect(&["ack 2:LIMIT_EXCEEDED"]).await;
    registrar.until("a synced").await;
    track.replace("o", &[named("a", &resource("nodes")), a.clone(), b, c.clone(), a.clone()]).await;
    track.expect(&["ack 0:LIMIT_EXCEEDED 3:LIMIT_EXCEEDED"]).await;
    track.replace("o", &[a, c]).await;
    track.until("o catch_up c").await;
    assert_limit(caller.watch_error(resource("nodes")).await, "--max-informers", true);
}

#[tokio::test]
async fn a_kind_that_does_not_fit_is_refused_and_the_others_go_on() {
    let (api, namespace) = (api(), api().new_namespace().await);
    let ((gateway, small), large, growing) = tokio::join!(
        setup(&["--max-cache-bytes=1Mi"]),
        Kind::installed(&api),
        Kind::installed(&api)
    );
    let (caller, bulk) = (Caller::of(&gateway, ""), json!({ "text": "x".repeat(400_000) }));
    let (mut bystander, mut outgrown) =
        tokio::join!(gateway.synced(small.wire()), gateway.synced(growing.wire()));
    for name in ["a", "b", "c"] {
        large.create_with(name, json!({}), bulk.clone()).await;
    }
    assert_limit(caller.watch_error(large.wire()).await, "--max-cache-bytes", false);
    let lists = large.upstream_lists().await;
    assert_limit(caller.watch_error(large.wire()).await, "--max-cache-bytes", false);
    assert_eq!(large.upstream_lists().await, lists);
    assert!(caller.watch_error(pb::Query { namespace, ..large.wire() }).await.is_none());

    for name in ["a", "b", "c"] {
        growing.create_with(name, json!({}), bulk.clone()).await;
    }
    assert_limit(Some(outgrown.error().await), "--max-cache-bytes", false);
    small.create("a").await;
    bystander.expect(&["added a"]).await;
}

#[tokio::test]
async fn floods_of_bad_tokens_and_unknown_kinds_stay_at_the_gateway() {
    let proxy = Proxy::to(Cluster::shared()).await;
    let gateway =
        Gateway::start_with(&proxy.kubeconfig, &[AUTH, "--max-bad-tokens-per-second=1"]).await;
    let admin = Caller::of(&gateway, &Cluster::shared().admin_token);
    assert!(admin.watch_error(resource("ns")).await.is_none());
    let rejections = stream::iter(0..500).map(async |n| {
        let unknown = admin.watch_error(resource(&format!("kind{n}"))).await.unwrap();
        assert_eq!(reason(&unknown), "NotFound UNKNOWN_KIND");
        Caller(admin.0.clone(), format!("bad{n}")).watch_error(resource("ns")).await.unwrap()
    });
    let rejections: Vec<_> = rejections.buffer_unordered(100).collect().await;
    assert_limit(
        rejections.into_iter().find(|status| status.code() != tonic::Code::Unauthenticated),
        "--max-bad-tokens-per-second",
        true,
    );
    assert!(proxy.requests("").len() < 200, "{}", proxy.requests("").len());
}

#[tokio::test]
async fn what_a_caller_s_queries_hold_is_counted_across_streams_and_given_back() {
    let gateway = Gateway::start(&["--max-bytes-per-caller=1Mi"]).await;
    let caller = Caller::of(&gateway, "");
    let heavy =
        pb::Query { fields: (0..200).map(|n| format!("a{n}.b.c")).collect(), ..resource("ns") };
    let mut registrar = caller.registrar().await;
    registrar.replace(&[("a", pb::Query { resource: "unknown".into(), ..heavy.clone() })]).await;
    registrar.expect(&["ack"]).await;
    assert_limit(caller.watch_error(heavy.clone()).await, "--max-bytes-per-caller", false);
    let mut track = caller.track().await;
    track
        .replace("o", &Vec::from_iter((0..1000).map(|n| named(&format!("n{n}"), &resource("ns")))))
        .await;
    assert!(track.next_event().await.ends_with("999:LIMIT_EXCEEDED"));
    track.replace("o", &[]).await;
    drop(registrar);
    eventually(async || caller.watch_error(heavy.clone()).await.is_none()).await;
}

#[tokio::test]
async fn health_checks_are_small_and_few_and_do_not_hold_up_a_shutdown() {
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let mut gateway = Gateway::start(&[AUTH, "--drain-timeout=1h"]).await;
    let mut health = HealthClient::new(gateway.endpoint().connect_lazy());
    let large = health.check(HealthCheckRequest { service: "s".repeat(10_000) }).await;
    assert_eq!(large.unwrap_err().code(), tonic::Code::OutOfRange);
    let mut watches = Vec::new();
    while let Ok(watch) = health.watch(HealthCheckRequest::default()).await {
        watches.push(watch);
        assert!(watches.len() < 100);
    }
    gateway.signal(rustix::process::Signal::TERM);
    eventually(async || gateway.exit_status().is_some_and(|status| status.success())).await;
}
