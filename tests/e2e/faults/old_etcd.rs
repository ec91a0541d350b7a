//! On etcd 3.4.16 the apiserver refuses watch-lists and cannot bring a quiet kind's watch cache up
//! to date. The gateway must do without both.

use super::{clients::*, *};

const NAMED: [&str; 3] = ["edited", "gone", "newborn"];

#[tokio::test]
async fn watches_relists_and_reads_work_without_watch_lists() {
    let cluster = Cluster::start_on_old_etcd().await;
    let (api, (gateway, upstream)) = (cluster.api(), relayed(&cluster, &[]).await);
    let kind = Kind::installed(&api).await;
    Clients::prepare(&kind, &NAMED[..2]).await;
    let mut clients = Clients::of(&gateway, &kind, &NAMED).await;
    kind.edit("edited").await;
    clients.expect(&api, &["modified edited"]).await;

    upstream.set(Flow::Refuse);
    clients.until("stale").await;
    kind.delete("gone").await;
    kind.create("newborn").await;
    upstream.set(Flow::Pass);
    clients.converge(&api, &NAMED[1..]).await;

    // No event of this kind will ever carry the version of a write to another.
    let elsewhere = format!("/api/v1/namespaces/{}", api.new_namespace().await);
    let min_resource_version = version_of(&api.get(&elsewhere).await);
    let query = pb::Query { namespace: "default".into(), name: "newborn".into(), ..kind.wire() };
    let request = pb::GetRequest { query: Some(query), min_resource_version, ..Default::default() };
    let found = soon(gateway.stub().get(request)).await.unwrap().into_inner();
    assert_eq!(found.object.unwrap().name, "newborn");
}
