//! The real `watchgate` binary, as a child process.

use std::{
    ops::{Deref, DerefMut},
    process::Command,
};

use serde_json::Value;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use watchgate_client::Client;
use watchgate_proto::v1::watch_service_client::WatchServiceClient;

use crate::{Api, Cluster, Process, Scratch, command, eventually};

/// The binary that was built along with this program.
pub fn watchgate() -> Command {
    let this = std::env::current_exe().unwrap();
    let found = this
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join("watchgate"))
        .find(|p| p.is_file());
    command(found.expect("watchgate is not built: use `make test` or `cargo test --workspace`"))
}

pub struct Gateway {
    process: Process,
    pub address: String,
    _scratch: Scratch,
}

impl Gateway {
    /// In front of the shared cluster.
    pub async fn start(flags: &[&str]) -> Self {
        Self::start_with(&Cluster::shared().kubeconfig(), flags).await
    }

    pub async fn start_with(kubeconfig: &str, flags: &[&str]) -> Self {
        Self::spawn(watchgate().args(["serve", "--kubeconfig", kubeconfig]).args(flags)).await
    }

    /// With `--kube-listen` on a free port, unless the flags name one, and the apiserver's certificate.
    pub async fn start_kube(cluster: &Cluster, kubeconfig: &str, flags: &[&str]) -> Self {
        let mut serve = watchgate();
        serve.args(["serve", "--kubeconfig", kubeconfig]).args(flags);
        serve.env("WATCHGATE_KUBE_LISTEN", "127.0.0.1:0");
        serve.env("WATCHGATE_TLS_CERT", cluster.scratch.path("tls.crt"));
        Self::spawn(serve.env("WATCHGATE_TLS_KEY", cluster.scratch.path("tls.key"))).await
    }

    /// Runs a `serve` command, by default on a free port, and waits until it listens.
    pub async fn spawn(serve: &mut Command) -> Self {
        let scratch = Scratch::default();
        serve.env("WATCHGATE_LISTEN", "127.0.0.1:0").env("WATCHGATE_LOG_FORMAT", "json");
        serve.env("WATCHGATE_ADMIN_LISTEN", "127.0.0.1:0");
        let process = Process::spawn(serve, scratch.path("log"));
        let mut gateway = Self { process, address: String::new(), _scratch: scratch };
        eventually(async || {
            gateway.assert_running();
            !gateway.logged("listening").is_empty()
        })
        .await;
        gateway.address = gateway.logged("listening")[0]["address"].as_str().unwrap().into();
        gateway
    }

    /// The log lines whose message starts so.
    pub fn logged(&self, start: &str) -> Vec<Value> {
        let log = self.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines
            .filter(|line| line["message"].as_str().is_some_and(|m| m.starts_with(start)))
            .collect()
    }

    pub fn port(&self) -> u16 {
        self.address.rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn kube_port(&self) -> u16 {
        let address = self.logged("kube listening")[0]["address"].clone();
        address.as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn kube_url(&self) -> String {
        format!("https://127.0.0.1:{}", self.kube_port())
    }

    pub fn sdk(&self) -> Client {
        Client::new(&self.address).unwrap()
    }

    /// A stock gRPC client, on a connection of its own.
    pub fn stub(&self) -> WatchServiceClient<Channel> {
        WatchServiceClient::new(self.endpoint().connect_lazy())
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::from_shared(format!("http://{}", self.address)).unwrap()
    }

    /// The status code and body of a path on the admin port. Code 0 is no answer.
    pub async fn admin(&self, path: &str) -> (u16, String) {
        let (code, body) = self.admin_api().request("GET", path, None).await;
        (code, body.as_str().unwrap_or_default().into())
    }

    /// See [`Api::metric`].
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        self.admin_api().metric(name, labels).await
    }

    fn admin_api(&self) -> Api {
        let address = self.logged("admin listening")[0]["address"].as_str().unwrap().to_owned();
        let mut config = kube::Config::new(format!("http://{address}").parse().unwrap());
        config.default_retry = false;
        Api(config.try_into().unwrap())
    }

    pub async fn is_ready(&self) -> bool {
        let answer = HealthClient::new(self.endpoint().connect_lazy())
            .check(HealthCheckRequest::default())
            .await;
        answer.is_ok_and(|answer| answer.into_inner().status() == ServingStatus::Serving)
    }
}

impl Deref for Gateway {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Gateway {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let log = self.log();
        if std::thread::panicking() {
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "the log of {} ends:\n{}",
                self.address,
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        } else {
            assert!(!log.contains("panicked"), "the gateway panicked:\n{log}");
        }
    }
}
