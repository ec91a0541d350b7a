//! The gateway's connections to the apiserver.

use std::{fs, time::Duration};

use futures::future::join_all;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{streams::*, support::*};

/// Built-in kinds, since installing as many CRDs would be slow.
pub const KINDS: [&str; 12] = [
    "controllerrevisions",
    "cronjobs",
    "csidrivers",
    "daemonsets",
    "ingressclasses",
    "ingresses",
    "limitranges",
    "networkpolicies",
    "podtemplates",
    "runtimeclasses",
    "statefulsets",
    "storageclasses",
];

pub async fn watch_many_kinds(gateway: &Gateway) -> Vec<RawWatch> {
    join_all(KINDS.map(|kind| gateway.synced(resource(kind)))).await
}

#[tokio::test]
async fn all_watches_share_one_connection_and_other_requests_another() {
    let (cluster, kind) = (Cluster::shared(), Kind::installed(&api()).await);
    let relay = Relay::to(cluster.port).await;
    let gateway = Gateway::start_with(&cluster.kubeconfig_via(&relay.https()), &[]).await;
    let (_others, mut watch) =
        (watch_many_kinds(&gateway).await, gateway.synced(kind.wire()).await);
    assert_eq!(relay.accepted(), 2);

    relay.disconnect();
    kind.create("a").await;
    watch.until("added a").await;
    assert!(relay.accepted() <= 4, "{}", relay.accepted());
}

#[tokio::test]
async fn watches_beyond_the_server_s_stream_limit_get_another_connection() {
    let proxy = Proxy::http2_with_max_streams(Cluster::shared(), 5).await;
    let (gateway, kind) =
        (Gateway::start_with(&proxy.kubeconfig, &[]).await, Kind::installed(&api()).await);
    let (_others, mut watch) =
        (watch_many_kinds(&gateway).await, gateway.synced(kind.wire()).await);
    kind.create("a").await;
    watch.expect(&["added a"]).await;
    assert_eq!(proxy.requests("mice?watch=true").len(), 1);
    assert!((4..=6).contains(&proxy.open_connections()), "{}", proxy.open_connections());
}

#[tokio::test]
async fn a_request_that_times_out_costs_no_connection() {
    let proxy = Proxy::http2_to(Cluster::shared()).await;
    let (relay, kind) = (Relay::to(proxy.port).await, Kind::installed(&api()).await);
    let kubeconfig = Cluster::shared().kubeconfig_via(&relay.https());
    let gateway = Gateway::start_with(&kubeconfig, &["--auth=kubernetes"]).await;
    let admin = Caller::of(&gateway, &Cluster::shared().admin_token);
    assert!(admin.watch_error(kind.wire()).await.is_none());

    proxy.set(|_| Action::Delay(Duration::from_secs(3600)));
    let error = Caller::of(&gateway, "slow").watch_error(kind.wire()).await.unwrap();
    assert!(error.message().contains("in time"), "{error}");
    proxy.set(|_| Action::Forward);
    assert!(admin.watch_error(resource("csidrivers")).await.is_none());
    assert_eq!(relay.accepted(), 2);
}

#[tokio::test]
async fn no_request_fails_when_the_apiserver_sends_goaway() {
    let cluster = Cluster::start_with_flags(&["--goaway-chance=0.02"]).await;
    let (api, relay) = (cluster.api(), Relay::to(cluster.port).await);
    let kubeconfig = cluster.kubeconfig_via(&relay.https());
    let gateway = Gateway::start_with(&kubeconfig, &["--auth=kubernetes"]).await;
    let caller = Caller::of(&gateway, &api.new_account().await.1);
    // Each name takes a review of its own.
    let deny = async |_| caller.watch_error(named(&unique("name"), &resource("nodes"))).await;
    eventually(async || {
        for error in join_all((0..30).map(deny)).await {
            assert_eq!(reason(&error.unwrap()), "PermissionDenied FORBIDDEN");
        }
        relay.accepted() > 5
    })
    .await;
}

#[tokio::test]
async fn requests_and_bytes_are_counted_by_verb() {
    let (proxy, kind) = (Proxy::http2_to(Cluster::shared()).await, Kind::installed(&api()).await);
    let gateway = Gateway::start_with(&proxy.kubeconfig, &[]).await;
    let mut watch = gateway.synced(kind.wire()).await;
    kind.create("a").await;
    watch.expect(&["added a"]).await;
    let counted = async |labels: &[&str]| {
        let requests = gateway.metric("watchgate_upstream_requests_total", labels).await;
        (requests as usize, gateway.metric("watchgate_upstream_bytes_total", labels).await as usize)
    };
    let seen = |text| (proxy.requests(text).len(), proxy.bytes(text));
    eventually(async || counted(&[]).await == seen("")).await;
    eventually(async || counted(&["verb=\"watch\""]).await == seen("watch=true")).await;
    assert!(seen("watch=true").1 > 0 && counted(&["verb=\"get\""]).await.1 > 0);
}

#[tokio::test]
async fn a_proxy_and_a_tls_server_name_are_honoured() {
    let (cluster, kind) = (Cluster::shared(), Kind::installed(&api()).await);
    let (port, _proxy) = forward_proxy(cluster.port).await;
    let (http, socks) =
        (format!("http://u:p%40@127.0.0.1:{port}"), format!("socks5://127.0.0.1:{port}"));
    // Nothing listens on this port. The address is this machine's, but neither loopback, which is
    // exempt from HTTPS_PROXY, nor in the certificate.
    let unreachable = cluster.kubeconfig_via(&format!("https://0.0.0.0:{}", free_port()));
    let mut kubeconfig: Value =
        serde_saphyr::from_str(&fs::read_to_string(unreachable).unwrap()).unwrap();
    kubeconfig["clusters"][0]["cluster"]["tls-server-name"] = "localhost".into();
    for (proxy_url, variable) in [(&*http, ""), (&socks, ""), ("", &*http)] {
        kubeconfig["clusters"][0]["cluster"]["proxy-url"] = proxy_url.into();
        let path = cluster.scratch.write(&unique("kubeconfig"), kubeconfig.to_string());
        let mut serve = watchgate();
        serve.args(["serve", "--kubeconfig", &path]).env("HTTPS_PROXY", variable);
        Gateway::spawn(&mut serve).await.synced(kind.wire()).await;
    }
}

/// Speaks SOCKS5, and CONNECT with a password. Every tunnel leads to `target`, whatever was asked.
pub async fn forward_proxy(target: u16) -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let tunnel = move |client: TcpStream| async move {
        let mut client = BufReader::new(client);
        if client.fill_buf().await?.starts_with(b"CONNECT") {
            let mut head = String::new();
            while client.read_line(&mut head).await? > 2 {}
            assert!(head.contains("Basic dTpwQA=="), "{head}");
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        } else {
            for reply in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
                assert!(client.read(&mut [0; 512]).await? > 0);
                client.write_all(reply).await?;
            }
        }
        let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await
    };
    let port = listener.local_addr().unwrap().port();
    let accept = async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(tunnel(client));
        }
    };
    (port, AbortOnDropHandle::new(tokio::spawn(accept)))
}
