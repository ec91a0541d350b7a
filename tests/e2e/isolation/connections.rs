//! Connections, and the descriptors that they take.

use futures::future::join_all;
use tokio::net::TcpStream;

use super::*;
use crate::{authorization::AUTH, streams::*};

#[tokio::test]
async fn idle_connections_keep_out_neither_probes_nor_the_upstream_nor_other_callers() {
    let mut serve = command("sh");
    serve.args(["-c", r#"ulimit -Sn 64 && ulimit -Hn 256 && exec "$0" "$@""#]);
    serve.arg(watchgate().get_program());
    serve.args(["serve", "--kubeconfig", &Cluster::shared().kubeconfig()]);
    let (gateway, kind) = (Gateway::spawn(&mut serve).await, Kind::installed(&api()).await);
    assert_eq!(gateway.logged("lowered --max-connections")[0]["connections"], 139);
    let mut earlier = gateway.synced(named("a", &resource("ns"))).await;

    let admin = gateway.logged("admin listening")[0]["address"].as_str().unwrap().to_owned();
    let addresses = [&gateway.address, &admin].repeat(300);
    let _idle = join_all(addresses.into_iter().map(TcpStream::connect)).await;
    let mut later = gateway.synced(kind.wire()).await;
    assert_eq!(gateway.admin("/healthz").await.0, 200);
    assert!((139..200).contains(&gateway.open_files()), "{}", gateway.open_files());
    kind.create("a").await;
    later.expect(&["added a"]).await;
    assert!(futures::poll!(Box::pin(earlier.error())).is_pending());
    assert!(gateway.logged("cannot accept").is_empty());
}

#[tokio::test]
async fn one_user_cannot_occupy_every_connection() {
    let gateway = Gateway::start(&[AUTH, "--max-connections=8"]).await;
    let ((_, token), mut occupied) = (api().new_account().await, Vec::new());
    for _ in 0..7 {
        occupied.push(Caller::of(&gateway, &token).track().await);
    }
    let last = Caller::of(&gateway, &token);
    let refusal = last.watch_error(resource("ns")).await.unwrap();
    assert!(refusal.message().contains("--max-connections"), "{refusal:?}");
    let admin = &Cluster::shared().admin_token;
    eventually(async || Caller::of(&gateway, admin).watch_error(resource("ns")).await.is_none())
        .await;
}
