//! `make demo`: a real cluster, a gateway and a changing workload, with the events shown live.

use std::time::Duration;

use serde_json::json;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use watchgate_tests::{Api, Cluster, Gateway, tool, watchgate};

/// The workload is bounded, even if nobody stops it.
const MAX_DURATION: Duration = Duration::from_secs(3600);
const PODS: &str = "/api/v1/namespaces/default/pods";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let run_for =
        match std::env::var("DEMO_SECONDS").ok().filter(|text| !text.is_empty()) {
            Some(text) => Duration::from_secs(text.parse().map_err(|_| {
                anyhow::anyhow!("DEMO_SECONDS must be a whole number, not {text:?}")
            })?),
            None => MAX_DURATION,
        };
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        ended = demo(run_for) => ended?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    println!("\nStopped the cluster and removed its files.");
    Ok(())
}

async fn demo(run_for: Duration) -> anyhow::Result<()> {
    println!("Starting etcd and kube-apiserver on loopback...");
    let cluster = Cluster::start_on_old_etcd().await;
    let kubeconfig = cluster.kubeconfig();
    let gateway = Gateway::start_with(&kubeconfig, &[]).await;
    // The other takes no credentials, which keeps its commands short.
    let kube_gateway = Gateway::start_kube(&cluster, &kubeconfig, &[]).await;
    let through_gateway = cluster.kubeconfig_via(&kube_gateway.kube_url());
    let [grpcurl, kubectl] = ["grpcurl", "kubectl"].map(|name| tool(name).canonicalize().unwrap());
    println!(
        "The gateway is at {address}. In another terminal, try:\n\n  \
         {} -plaintext -d '{{\"query\": {{\"resource\": \"pods\"}}}}' {address} watchgate.v1.WatchService/Watch\n  \
         {kubectl} --kubeconfig {kubeconfig} run mine --image none\n\n\
         A second gateway serves Kubernetes' own API. This goes through it:\n\n  \
         {kubectl} --kubeconfig {through_gateway} get pods --watch -o name\n\n\
         Ctrl-C stops everything.\n\n$ watchgate watch pods",
        grpcurl.display(),
        kubectl = kubectl.display(),
        address = gateway.address,
    );

    let api = cluster.api();
    create_pod(&api, 0).await;
    let mut watch = tokio::process::Command::from(watchgate());
    watch.args(["watch", "pods", "--server", &gateway.address, "--kubeconfig", &kubeconfig]);
    let mut watch = watch.process_group(0).kill_on_drop(true).spawn()?;
    tokio::select! {
        status = watch.wait() => anyhow::bail!("watchgate watch ended: {}", status?),
        () = roll_pods(&api) => {}
        () = sleep(run_for) => {}
    }
    Ok(watch.kill().await?)
}

/// Plays the part of a kubelet and a rolling update. It carries on if a visitor deletes a Pod.
async fn roll_pods(api: &Api) {
    let beat = || sleep(Duration::from_millis(700));
    for number in 0.. {
        beat().await;
        let running = json!({ "status": { "phase": "Running" } });
        api.request("PATCH", &format!("{PODS}/web-{number:04}/status"), Some(&running)).await;
        beat().await;
        create_pod(api, number + 1).await;
        beat().await;
        api.request("DELETE", &format!("{PODS}/web-{:04}", number - 1), None).await;
    }
}

async fn create_pod(api: &Api, number: i32) {
    let metadata = json!({ "name": format!("web-{number:04}"), "labels": { "app": "web" } });
    let spec = json!({ "containers": [{ "name": "web", "image": "web" }] });
    api.create(PODS, json!({ "metadata": metadata, "spec": spec })).await;
}
