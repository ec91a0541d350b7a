//! `make bench`: the gateway beside the apiserver, under the same load in one run.

mod pods;

use std::time::Duration;

use futures::future::join_all;
use http::{Request, header};
use kube::client::Body;
use prost::Message;
use watchgate_proto::v1::{self as pb, event::Event as Case};
use watchgate_tests::{Cluster, Gateway, eventually};

const CLIENTS: usize = 20;
const PODS: usize = 10_000;
const ROUNDS: usize = 5;

/// Kubernetes' protobuf envelope, and within it a list whose items are left undecoded.
#[derive(Message)]
struct Wrapper {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    parts: Vec<bytes::Bytes>,
}

async fn list_directly(cluster: &Cluster) {
    let request = Request::get(format!("{}?resourceVersion=0", pods::PATH))
        .header(header::ACCEPT, "application/vnd.kubernetes.protobuf");
    let response = cluster.api().0.send(request.body(Body::empty()).unwrap()).await.unwrap();
    let body = response.into_body().collect_bytes().await.unwrap();
    let list = Wrapper::decode(body.slice(4..)).unwrap().parts.remove(0);
    assert_eq!(Wrapper::decode(list).unwrap().parts.len(), PODS);
}

async fn take_snapshot(gateway: &Gateway) {
    let mut watch =
        gateway.watch(pb::Query { resource: "pods".into(), ..Default::default() }).await;
    let mut count = 0;
    loop {
        match watch.next().await {
            Case::Added(_) => count += 1,
            Case::Synced(_) => return assert_eq!(count, PODS),
            _ => {}
        }
    }
}

fn microseconds_per_object(mut rounds: Vec<Duration>) -> f64 {
    rounds.sort();
    rounds[ROUNDS / 2].as_secs_f64() * 1e6 / (CLIENTS * PODS) as f64
}

#[tokio::main]
async fn main() {
    let cluster = Cluster::start().await;
    pods::create(&cluster.api(), PODS).await;
    let gateway = Gateway::start_with(&cluster.kubeconfig(), &["--warm=pods"]).await;
    eventually(async || gateway.is_ready().await).await;

    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let before = cluster.apiserver().cpu();
        join_all((0..CLIENTS).map(|_| list_directly(&cluster))).await;
        theirs.push(cluster.apiserver().cpu() - before);

        let before = gateway.cpu();
        join_all((0..CLIENTS).map(|_| take_snapshot(&gateway))).await;
        ours.push(gateway.cpu() - before);
    }
    let [theirs, ours] = [theirs, ours].map(microseconds_per_object);
    println!("{CLIENTS} clients x {PODS} Pods, server CPU per object, median of {ROUNDS}:");
    println!(
        "  apiserver (protobuf list, TLS) {theirs:6.1} us\n  gateway (plaintext)            {ours:6.1} us"
    );
}
