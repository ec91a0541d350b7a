//! Seeing inside a gateway: probes, metrics, `watchgate status` and spans.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{authorization::*, streams::*, support::*};

pub async fn status(gateway: &Gateway, flags: &str) -> Value {
    let output = run(cli(gateway, format!("status -o json {flags}").trim())).await;
    serde_json::from_str(&output.out).unwrap_or_else(|_| panic!("{output:?}"))
}

pub fn column<'a>(rows: &'a Value, key: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[key].as_str().unwrap_or_default()).collect()
}

#[tokio::test]
async fn readiness_waits_for_warm_kinds_and_outlasts_an_outage() {
    let (cluster, kind) = (Cluster::shared(), Kind::new(&api()));
    let relay = Relay::to(cluster.port).await;
    let gateway =
        Gateway::start_with(&cluster.kubeconfig_via(&relay.https()), &["--warm", &kind.resource()])
            .await;
    eventually(async || !gateway.logged("waiting to warm").is_empty()).await;
    assert_eq!(
        [
            gateway.admin("/healthz").await.0,
            gateway.admin("/readyz").await.0,
            gateway.admin("/other").await.0
        ],
        [200, 503, 404]
    );
    assert_eq!(
        [
            gateway.metric("watchgate_kinds_wanted", &[]).await,
            gateway.metric("watchgate_kinds_running", &[]).await
        ],
        [1.0, 0.0]
    );
    kind.install().await;
    eventually(async || gateway.admin("/readyz").await.0 == 200).await;
    relay.set(Flow::Refuse);
    eventually(async || gateway.metric("watchgate_informers", &[r#"state="stale""#]).await == 1.0)
        .await;
    assert_eq!(gateway.admin("/readyz").await.0, 200);
    relay.set(Flow::Pass);
    eventually(async || gateway.metric("watchgate_informers", &[r#"state="live""#]).await == 1.0)
        .await;
}

#[tokio::test]
async fn metrics_count_what_happens_and_hold_nothing_that_a_caller_chose() {
    let (gateway, kind) = setup(&[]).await;
    kind.create("chosen").await;
    let caller = Caller::of(&gateway, "");
    let (_watch, mut registrar, mut track) =
        (gateway.synced(kind.wire()).await, caller.registrar().await, caller.track().await);
    registrar.replace(&[("chosen", resource("chosen"))]).await;
    track
        .replace(
            "chosen/chosen",
            &[named("chosen", &kind.wire()), named("chosen", &resource("chosen"))],
        )
        .await;
    track
        .expect_in_any_order(&["ack", "chosen catch_up chosen", "chosen pending UNKNOWN_KIND"])
        .await;
    registrar.until("chosen pending").await;
    caller.watch_error(resource("chosen")).await.unwrap();
    for (name, label, expected) in [
        ("informer_objects", &*kind.group, 1),
        ("informers", "live", 1),
        ("kinds_wanted", "", 2),
        ("kinds_running", "", 1),
        ("streams", "Track", 1),
        ("events_total", "", 3),
        ("snapshots_total", "INITIAL", 1),
        ("references", "", 2),
        ("triggers_total", "", 1),
        ("refusals_total", "UNKNOWN_KIND", 1),
    ] {
        assert_eq!(
            gateway.metric(&format!("watchgate_{name}"), &[label]).await,
            f64::from(expected),
            "{name}"
        );
    }
    assert!(!gateway.admin("/metrics").await.1.contains("chosen"));
}

#[tokio::test]
async fn status_shows_informers_registrars_and_who_is_behind() {
    let (gateway, kind) = setup(&["--widen-after=0"]).await;
    let (mut registrar, frozen) = (
        Caller::of(&gateway, "").registrar().await,
        gateway.endpoint().initial_stream_window_size(1024),
    );
    registrar
        .replace(&[("late\u{1b}[2J", resource("late")), ("quiet", named("none", &kind.wire()))])
        .await;
    registrar.until("quiet synced").await;
    let mut frozen = Caller(Stub::new(frozen.connect_lazy()), String::new())
        .watch(watching(kind.wire()))
        .await
        .unwrap();
    frozen.until("synced").await;
    for n in 0..10 {
        kind.create_with(&format!("m{n}"), json!({}), json!({ "text": "x".repeat(100_000) })).await;
    }
    eventually(async || status(&gateway, "").await["informers"][0]["objects"] == 10).await;
    let shown = status(&gateway, "").await;
    assert_eq!(column(&shown["informers"], "resource"), [format!("{}/v1/mice", kind.group)]);
    assert_eq!(column(&shown["registrars"], "state"), ["PENDING", "LIVE"]);
    assert!(
        shown["subscribers"][0]["rpc"] == "Watch"
            && shown["subscribers"][0]["behind"].as_u64() > Some(0),
        "{shown:#}"
    );
    let table = run(cli(&gateway, "status")).await.out;
    assert!(
        table.contains("REGISTRAR") && table.contains("[2J") && !table.contains('\u{1b}'),
        "{table}"
    );
}

#[tokio::test]
async fn status_tells_what_an_observer_tracks_and_who_tracks_an_object() {
    let (gateway, kind) = setup(&[]).await;
    let mut track = Caller::of(&gateway, "").track().await;
    let labelled = pb::Query { label_selector: "x".into(), ..kind.wire() };
    for (observer, references) in [
        ("by-label", vec![labelled]),
        ("by-name", vec![named("a", &kind.wire()), named("b", &kind.wire())]),
    ] {
        track.replace(observer, &references).await;
        track.until(&format!("{observer} catch_up")).await;
    }
    kind.create_with("a", json!({ "x": "" }), json!({})).await;
    track.until("by-name added a").await;
    let tracked = &status(&gateway, "--observer default/by-name").await["references"];
    assert_eq!(
        [column(tracked, "reference"), column(tracked, "cause")],
        [["Mouse/a", "Mouse/b"], ["ADDED", "CATCH_UP"]]
    );
    assert!(tracked[0]["sinceFiredSeconds"].is_u64());
    for (name, expected) in [
        ("a", &["default/by-name", "default/by-label"][..]),
        ("b", &["default/by-name"]),
        ("c", &[]),
    ] {
        let found = status(&gateway, &format!("--object {}/{name}", kind.resource())).await;
        assert_eq!(column(&found["references"], "observer"), expected);
    }
}

#[tokio::test]
async fn status_takes_a_permission_of_its_own() {
    let (gateway, (account, token)) = (Gateway::start(&[AUTH]).await, api().new_account().await);
    api().grant(&account, "", rule("", "*", &["get", "list", "watch"])).await;
    let client = Client::builder(&gateway.address).token(&token).build().unwrap();
    assert_eq!(client.status().await.unwrap_err().reason(), Reason::Forbidden);
    assert_eq!(client.references(None, None).await.unwrap_err().reason(), Reason::Forbidden);
    api().grant(&account, "", rule("watchgate", "status", &["get"])).await;
    eventually(async || client.status().await.is_ok()).await;
}

/// Takes OTLP over HTTP or gRPC, and keeps the bytes.
async fn receiver(grpc: bool) -> (String, Arc<Mutex<Vec<u8>>>, AbortOnDropHandle<()>) {
    let (listener, received) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let (url, kept) = (format!("http://{}", listener.local_addr().unwrap()), received.clone());
    let service = service_fn(move |request: http::Request<Incoming>| {
        let kept = kept.clone();
        async move {
            let body = request.into_body().collect().await?.to_bytes();
            kept.lock().extend(body);
            hyper::Result::Ok(tonic::Status::ok("").into_http::<String>())
        }
    });
    let task = tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (stream, service) = (TokioIo::new(stream), service.clone());
            match grpc {
                true => tokio::spawn(
                    hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, service),
                ),
                false => tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(stream, service),
                ),
            };
        }
    });
    (url, received, AbortOnDropHandle::new(task))
}

#[tokio::test]
async fn spans_continue_the_caller_s_trace_and_reach_an_otlp_receiver() {
    for protocol in ["http/protobuf", "grpc"] {
        let ((url, received, _task), cluster) =
            (receiver(protocol == "grpc").await, Cluster::shared());
        let mut serve = watchgate();
        serve
            .args(["serve", AUTH, "--kubeconfig", &cluster.kubeconfig()])
            .env("OTEL_BSP_SCHEDULE_DELAY", "50");
        let gateway = Gateway::spawn(
            serve
                .env("OTEL_EXPORTER_OTLP_ENDPOINT", url)
                .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
        )
        .await;
        let (mut caller, trace) = (Caller::of(&gateway, &cluster.admin_token), fastrand::u128(1..));
        let mut request = caller.request(watching(resource("ns")));
        request
            .metadata_mut()
            .insert("traceparent", format!("00-{trace:032x}-00000000000000a1-01").parse().unwrap());
        let _open = caller.0.watch(request).await.unwrap();
        let count = |needle: &[u8]| {
            received.lock().windows(needle.len()).filter(|window| *window == needle).count()
        };
        eventually(async || {
            ["Watch", "token review", "access review", "list"]
                .iter()
                .all(|span| count(span.as_bytes()) > 0)
        })
        .await;
        assert_eq!(
            (count(&trace.to_be_bytes()), count(cluster.admin_token.as_bytes())),
            (3, 0),
            "{protocol}"
        );
    }
}
