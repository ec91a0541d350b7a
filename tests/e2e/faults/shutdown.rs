//! A gateway that is asked to stop.

use std::time::Duration;

use futures::future::join_all;
use rustix::process::Signal;
use tokio::{net::TcpStream, time::timeout};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::{clients::*, *};

/// The drain timeout, and time for a loaded machine to end a process and to notice that.
const EXIT_WITHIN: Duration = Duration::from_secs(3 + 2);

#[tokio::test]
async fn sigterm_drains_live_clients_and_does_not_wait_for_dead_ones() {
    let (mut gateway, kind) = setup(&["--drain-timeout=3s"]).await;
    Clients::prepare(&kind, &["a"]).await;
    let downstream = Relay::to(gateway.port()).await;
    let _frozen = Clients::via(&[&downstream.address()], &kind, &["a"]).await;
    downstream.set(Flow::Pause);
    kind.patch("a", json!({ "spec": { "filler": "x".repeat(100_000) } })).await;
    let _silent = TcpStream::connect(&gateway.address).await.unwrap();

    let clients = Clients::of(&gateway, &kind, &["a"]).await;
    let mut watches = join_all((0..100).map(|_| gateway.synced(kind.wire()))).await;
    eventually(async || gateway.is_ready().await).await;
    let mut health = HealthClient::new(gateway.endpoint().connect_lazy());
    let mut readiness = health.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    let mut next_status = async || soon(readiness.message()).await.unwrap().unwrap().status();
    assert_eq!(next_status().await, ServingStatus::Serving);

    gateway.signal(Signal::TERM);
    let exited = timeout(EXIT_WITHIN, async {
        assert_eq!(next_status().await, ServingStatus::NotServing);
        assert_eq!(gateway.admin("/readyz").await.0, 503);
        eventually(async || gateway.exit_status().is_some()).await;
    });
    exited.await.expect("it outlived the drain timeout");
    assert_eq!(gateway.exit_status().unwrap().code(), Some(0));

    for status in join_all(watches.iter_mut().map(RawWatch::error)).await {
        assert_eq!(reason(&status), "Unavailable DRAINING");
    }
    clients
        .until_all(|received| {
            received.has("disconnected DRAINING") || received.has("stale DRAINING")
        })
        .await;
}
