//! The cluster that all rows share, its Pods, and gateways in front of it.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use tokio::time::timeout;
use watchgate_tests::{Api, Cluster, Gateway, command, eventually, watchgate};

use crate::{
    load::{Endpoint, pods},
    size::Size,
};

/// With this flag, a subscriber to one Pod has the gateway load them all.
pub const WHOLE_KINDS: &str = "--widen-after=0";

/// The files of a server's certificate and its key.
pub struct Keys {
    pub certificate: String,
    pub key: String,
}

pub struct Testbed {
    pub size: Size,
    /// The `watchgate` to measure.
    pub program: PathBuf,
    pub cluster: Cluster,
    pub api: Api,
    pub apiserver: Endpoint,
    /// How many Pods exist.
    pub pods: usize,
    /// The watches of Pods that the apiserver keeps for itself.
    own_watches: f64,
}

impl Testbed {
    pub async fn start(size: Size, program: Option<PathBuf>) -> Result<Self> {
        let cluster = Cluster::start().await;
        let apiserver = Endpoint::apiserver(&cluster)?;
        let api = cluster.api();
        let program = program.unwrap_or_else(|| watchgate().get_program().into());
        let mut testbed =
            Self { size, program, cluster, api, apiserver, pods: 0, own_watches: 0.0 };
        testbed.grow_to(1).await?;
        // It may be ready before its own informer has started to watch.
        eventually(async || testbed.watches().await > 0.0).await;
        testbed.own_watches = testbed.watches().await;
        Ok(testbed)
    }

    pub async fn grow_to(&mut self, count: usize) -> Result<()> {
        if count > self.pods {
            pods::create(&self.apiserver, self.pods..count).await?;
            self.pods = count;
        }
        Ok(())
    }

    pub fn apiserver_pid(&self) -> u32 {
        self.cluster.apiserver().id()
    }

    pub async fn restart_apiserver(&mut self) {
        self.cluster.kill_apiserver();
        self.cluster.start_apiserver().await;
    }

    /// Restarts the apiserver, if a failed row took it along.
    pub async fn recover(&mut self) {
        let ready = timeout(Duration::from_secs(10), self.api.request("GET", "/livez", None)).await;
        if !matches!(ready, Ok((200, _))) {
            self.restart_apiserver().await;
        }
    }

    /// A gateway with TLS, which watches the cluster only while it has subscribers.
    pub async fn gateway(&self, flags: &[&str]) -> (Gateway, Endpoint) {
        self.gateway_to(&self.cluster.kubeconfig(), flags).await
    }

    pub async fn gateway_to(&self, kubeconfig: &str, flags: &[&str]) -> (Gateway, Endpoint) {
        self.gateway_with(kubeconfig, &self.keys(), flags).await
    }

    /// The endpoint is its `--kube-listen`, which is spoken to as the apiserver is.
    pub async fn kube_gateway(&self, flags: &[&str]) -> (Gateway, Endpoint) {
        let (gateway, _) = self.gateway(&[&["--kube-listen=127.0.0.1:0"], flags].concat()).await;
        let endpoint = Endpoint { port: gateway.kube_port(), ..self.apiserver.clone() };
        (gateway, endpoint)
    }

    /// Those of the apiserver.
    pub fn keys(&self) -> Keys {
        let [certificate, key] = ["tls.crt", "tls.key"].map(|name| self.cluster.scratch.path(name));
        Keys { certificate, key }
    }

    pub async fn gateway_with(
        &self,
        kubeconfig: &str,
        Keys { certificate, key }: &Keys,
        flags: &[&str],
    ) -> (Gateway, Endpoint) {
        let mut serve = command(&self.program);
        serve.args(["serve", "--kubeconfig", kubeconfig, "--linger=50ms"]).args(flags);
        let gateway =
            Gateway::spawn(serve.args(["--tls-cert", certificate, "--tls-key", key])).await;
        println!("  gateway pid {}", gateway.id());
        let endpoint = self.apiserver.gateway_at(gateway.port());
        (gateway, endpoint)
    }

    /// Waits until the apiserver has let go of all earlier subscribers, the gateway included.
    pub async fn await_no_watches(&self) {
        eventually(async || self.watches().await <= self.own_watches).await;
    }

    async fn watches(&self) -> f64 {
        self.watches_of("pods").await
    }

    /// The open watches of a kind, by the apiserver's count.
    pub async fn watches_of(&self, resource: &str) -> f64 {
        let labels = [&format!(r#"resource="{resource}""#), r#"verb="WATCH""#];
        self.api.metric("apiserver_longrunning_requests", &labels).await
    }

    /// So that a window does not pay for the garbage of what came before it.
    pub async fn collect_garbage(&self) -> Result<()> {
        self.apiserver.get("/debug/pprof/heap?gc=1").await.map(drop)
    }

    /// The bytes of the apiserver's live objects and goroutine stacks.
    pub async fn live_memory(&self) -> Result<f64> {
        // Go empties its pools in two collections.
        self.collect_garbage().await?;
        let profile = self.apiserver.get("/debug/pprof/heap?gc=1&debug=1").await?;
        let profile = String::from_utf8_lossy(&profile);
        let figure = |name: &str| {
            let value = profile.lines().rev().find_map(|line| line.strip_prefix(name));
            let bytes = value.and_then(|value| value.split(' ').next()?.parse::<f64>().ok());
            bytes.with_context(|| format!("the heap profile lacks {name:?}"))
        };
        Ok(figure("# HeapAlloc = ")? + figure("# Stack = ")?)
    }
}
