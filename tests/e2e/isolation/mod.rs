//! No caller can exhaust or delay the gateway, whatever it sends or leaves unread.

mod blocked;
mod connections;
mod grpc_spec;
mod http2;
mod requests;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::*;

const MIB: usize = 1 << 20;

/// A gateway that dies if it allocates more than 256 MiB.
async fn capped(flags: &[&str]) -> Gateway {
    // Each worker's stack counts, so their number must not follow the machine.
    let mut serve = watchgate();
    serve.args(["serve", "--kubeconfig", &Cluster::shared().kubeconfig()]).args(flags);
    let gateway = Gateway::spawn(serve.env("TOKIO_WORKER_THREADS", "2")).await;
    let cap = Rlimit { current: Some(256 * MIB as u64), maximum: Some(256 * MIB as u64) };
    prlimit(Pid::from_raw(gateway.id() as i32), Resource::Data, cap).unwrap();
    gateway
}

async fn charged_bytes(gateway: &Gateway) -> usize {
    gateway.metric("watchgate_caller_bytes", &[]).await as usize
}

/// Waits until no call is open, and all that callers were charged is given back.
async fn released(gateway: &Gateway) {
    eventually(async || charged_bytes(gateway).await == 0).await;
    assert_eq!(gateway.metric("watchgate_streams", &[]).await, 0.0);
}
