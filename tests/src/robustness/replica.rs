//! One gateway of the suite, with a relay on either side.

use rustix::process::Signal;

use super::Footprint;
use crate::{Cluster, Gateway, Kind, Relay, eventually};

/// Short limits, so that a round of a few seconds runs into each of them.
const FLAGS: [&str; 5] = [
    "--auth=kubernetes",
    "--auth-recheck=3s",
    "--watch-timeout=2s",
    "--history-bytes=512Ki",
    "--drain-timeout=1s",
];

pub struct Replica {
    pub gateway: Gateway,
    pub upstream: Relay,
    pub downstream: Relay,
    kubeconfig: String,
    warm: String,
    resident_before: usize,
}

impl Replica {
    pub async fn start(cluster: &Cluster, kind: &Kind) -> Self {
        let upstream = Relay::to(cluster.port).await;
        let kubeconfig = cluster.kubeconfig_via(&upstream.https());
        let warm = format!("--warm={}", kind.resource());
        let gateway = serve(&kubeconfig, &warm).await;
        let (downstream, resident_before) =
            (Relay::to(gateway.port()).await, gateway.resident_bytes());
        Self { gateway, upstream, downstream, kubeconfig, warm, resident_before }
    }

    /// Ends the gateway with a signal, and puts a cold one in its place.
    pub async fn replace(&mut self, signal: Signal) {
        self.gateway.signal(signal);
        eventually(async || self.gateway.exit_status().is_some()).await;
        assert_eq!(self.gateway.exit_status().unwrap().success(), signal == Signal::TERM);
        self.gateway = serve(&self.kubeconfig, &self.warm).await;
        self.downstream.retarget(self.gateway.port());
        self.resident_before = self.gateway.resident_bytes();
    }

    /// The most that its memory grew since the last call.
    pub fn take_growth(&mut self) -> usize {
        let before = std::mem::replace(&mut self.resident_before, self.gateway.resident_bytes());
        self.gateway.take_peak_bytes().saturating_sub(before)
    }

    pub async fn footprint(&self) -> Footprint {
        Footprint {
            resident_bytes: self.gateway.resident_bytes(),
            sockets: self.gateway.open_sockets(),
            tasks: self.gateway.metric("watchgate_tasks", &[]).await as usize,
        }
    }
}

async fn serve(kubeconfig: &str, warm: &str) -> Gateway {
    Gateway::start_with(kubeconfig, &[&FLAGS[..], &[warm]].concat()).await
}
