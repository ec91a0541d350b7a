//! Connections that die without a sign, and healthy ones that carry nothing. These tests run with
//! the default timeouts, as those are what the promises rest on.

use std::time::Duration;

use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};
use tonic::transport::Endpoint;
use watchgate_proto::v1::watch_service_client::WatchServiceClient;

use super::{clients::*, *};

const STALE_WITHIN: Duration = Duration::from_secs(30);

#[tokio::test]
async fn a_silently_dead_upstream_is_stale_within_30_seconds_and_then_heals() {
    let (api, (gateway, upstream)) = (api(), relayed(Cluster::shared(), &[]).await);
    let kind = Kind::installed(&api).await;
    Clients::prepare(&kind, &["edited", "gone", "same"]).await;
    // The watch has only just opened, which is the worst moment.
    let mut clients = Clients::of(&gateway, &kind, &["edited", "gone", "same"]).await;

    upstream.set(Flow::Blackhole);
    let changing = async { (kind.edit("edited").await, kind.delete("gone").await) };
    let noticed = timeout(STALE_WITHIN, clients.until("stale UPSTREAM_UNAVAILABLE"));
    tokio::join!(noticed, changing).0.expect("the streams still look live");
    assert!(gateway.sdk().list::<RawObject>(kind.query()).await.unwrap().stale);

    upstream.set(Flow::Pass);
    clients.until("live LOADED").await;
    assert_not_received(
        &clients.expect(&api, &["modified edited", "deleted gone"]).await,
        &RECONNECT,
    );
}

#[tokio::test]
async fn a_silently_dead_gateway_is_noticed_within_30_seconds_and_the_stream_resumes() {
    let (gateway, kind) = setup(&[]).await;
    Clients::prepare(&kind, &["edited", "gone"]).await;
    let downstream = Relay::to(gateway.port()).await;
    let mut clients = Clients::via(&[&downstream.address()], &kind, &["edited", "gone"]).await;

    // Only the open connections die, as when a NAT forgets them.
    downstream.set(Flow::Blackhole);
    downstream.set(Flow::Pass);
    let changing = async { (kind.edit("edited").await, kind.delete("gone").await) };
    let noticed = timeout(STALE_WITHIN, clients.until_all(was_disconnected));
    tokio::join!(noticed, changing).0.expect("the streams still look live");
    clients.expect(&api(), &["modified edited", "deleted gone"]).await;
}

#[tokio::test]
async fn pinging_clients_and_silent_ones_behind_an_idle_limit_stay_connected() {
    let (gateway, kind) = setup(&[]).await;
    Clients::prepare(&kind, &["a"]).await;
    let balancer = Relay::with_idle_limit(gateway.port(), Duration::from_secs(30)).await;
    let mut clients = Clients::via(&[&balancer.address()], &kind, &["a"]).await;

    let counter = Relay::to(gateway.port()).await;
    let pinging = Endpoint::from_shared(format!("http://{}", counter.address()))
        .unwrap()
        .http2_keep_alive_interval(Duration::from_secs(10))
        .keep_alive_while_idle(true);
    let mut streamless = WatchServiceClient::new(pinging.connect().await.unwrap());
    let mut stub = WatchServiceClient::new(pinging.connect().await.unwrap());
    let mut watch = RawWatch::from(stub.watch(watching(kind.wire())).await.unwrap().into_inner());
    watch.until("synced").await;

    // A connection without a stream shows that the balancer does close. Three heartbeats outlast
    // that, and the third ping, after which a stock gRPC server would hang up.
    let mut idle = TcpStream::connect(balancer.address()).await.unwrap();
    soon(idle.read_to_end(&mut Vec::new())).await.unwrap();
    for _ in 0..3 {
        assert_eq!(soon(watch.stream.message()).await.unwrap().unwrap().events, []);
    }

    kind.edit("a").await;
    watch.expect(&["modified a"]).await;
    streamless.watch(watching(kind.wire())).await.unwrap();
    assert_eq!(counter.accepted(), 2);
    assert_not_received(&clients.expect(&api(), &["modified a"]).await, &["disconnected", "stale"]);
}
