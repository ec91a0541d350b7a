//! `watchgate serve`.

mod limits;
mod logging;
mod otlp;
mod security;

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use watchgate_server::{Address, Config, Server};

use self::{limits::Limits, logging::Logging, security::Security};
use crate::{
    kubeconfig::Cluster,
    units::{self, Period, Size},
};

/// Run the gateway
#[derive(Args)]
#[command(after_help = "Examples:
  watchgate serve --warm pods,deploy
  watchgate serve --context staging --listen unix:/tmp/watchgate.sock
  watchgate serve --listen :7443 --tls-cert tls.crt --tls-key tls.key --admin-listen :9090
  watchgate serve --kube-listen :6443 --tls-cert tls.crt --tls-key tls.key

Spans are exported by OTLP when OTEL_EXPORTER_OTLP_ENDPOINT is set.")]
pub struct Serve {
    #[command(flatten)]
    cluster: Cluster,

    /// What the status calls the cluster [default: its name in the kubeconfig]
    #[arg(long, env = "WATCHGATE_CLUSTER_NAME", value_name = "NAME")]
    cluster_name: Option<String>,

    /// Where to serve gRPC: HOST:PORT or unix:PATH
    #[arg(
        long,
        env = "WATCHGATE_LISTEN",
        default_value_t = Config::default().listen,
        value_name = "ADDRESS"
    )]
    listen: Address,

    /// Where to serve Kubernetes' own API, for programs that need no change; it takes --tls-cert
    /// [default: nowhere]
    #[arg(long, env = "WATCHGATE_KUBE_LISTEN", value_name = "ADDRESS")]
    kube_listen: Option<Address>,

    /// Where to serve /healthz, /readyz and /metrics over HTTP [default: nowhere]
    #[arg(long, env = "WATCHGATE_ADMIN_LISTEN", value_name = "ADDRESS")]
    admin_listen: Option<Address>,
    /// What to load before reporting ready, and to keep loaded, as in pods, shop/pods, pods:protobuf or secrets:metadata
    #[arg(long, env = "WATCHGATE_WARM", value_delimiter = ',', value_name = "KINDS")]
    warm: Vec<String>,

    /// Narrow informers per kind before new queries get one for the cluster; 0 always loads the whole kind
    #[arg(long, env = "WATCHGATE_WIDEN_AFTER", default_value_t = Config::default().widen_after, value_name = "N")]
    widen_after: usize,

    /// How long an unused informer stays up
    #[arg(long, env = "WATCHGATE_LINGER", default_value_t = Period(Config::default().linger), value_parser = Period::parse, value_name = "DURATION")]
    linger: Period,

    /// How much recent history each informer keeps for replays and slow readers
    #[arg(long, env = "WATCHGATE_HISTORY_BYTES", default_value_t = Size(Config::default().history_bytes), value_parser = Size::parse, value_name = "SIZE")]
    history_bytes: Size,

    /// The longest upstream watch request; a dead connection is noticed 5s after it [default: 5 to 10
    /// minutes over HTTP/2, whose pings notice it sooner; otherwise 20s]
    #[arg(long, env = "WATCHGATE_WATCH_TIMEOUT", value_parser = units::whole_seconds, value_name = "DURATION")]
    watch_timeout: Option<Duration>,

    /// How many list requests the apiserver gets at once
    #[arg(long, env = "WATCHGATE_MAX_CONCURRENT_LISTS", default_value_t = Config::default().max_concurrent_lists, value_name = "N")]
    max_concurrent_lists: NonZeroUsize,

    /// The longest that a shutdown takes
    #[arg(long, env = "WATCHGATE_DRAIN_TIMEOUT", default_value_t = Period(Config::default().drain_timeout), value_parser = Period::parse, value_name = "DURATION")]
    drain_timeout: Period,

    /// End each stream retryably after about this long, so that load spreads to new replicas; 0 is never
    #[arg(long, env = "WATCHGATE_MAX_STREAM_AGE", default_value = "0", value_parser = units::duration, value_name = "DURATION")]
    max_stream_age: Duration,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    logging: Logging,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        allow_all_open_files();
        let ((name, cluster), mut config) = (self.cluster.load()?, self.config());
        config.cluster_name = self.cluster_name.unwrap_or(name);
        let server = Server::bind(config, cluster).await?;
        let exporter = otlp::Exporter::from_environment().await?;
        self.logging.start(exporter.as_ref());
        let shutdown = async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        server.run(shutdown).await?;
        if let Some(exporter) = exporter {
            exporter.flush().await;
        }
        Ok(())
    }

    fn config(&self) -> Config {
        let mut config = Config::default();
        config.listen = self.listen.clone();
        config.kube_listen.clone_from(&self.kube_listen);
        config.admin_listen.clone_from(&self.admin_listen);
        config.warm = trimmed(&self.warm);
        config.widen_after = self.widen_after;
        config.linger = self.linger.0;
        config.history_bytes = self.history_bytes.0;
        config.watch_timeout = self.watch_timeout.unwrap_or(config.watch_timeout);
        config.max_concurrent_lists = self.max_concurrent_lists;
        config.drain_timeout = self.drain_timeout.0;
        config.max_stream_age = Some(self.max_stream_age).filter(|age| !age.is_zero());
        config.limits = self.limits.config();
        self.security.configure(&mut config);
        config
    }
}

/// Each connection takes a file descriptor, and the usual soft limit is 1,024.
fn allow_all_open_files() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

fn trimmed(list: &[String]) -> Vec<String> {
    list.iter().map(|item| item.trim().to_owned()).filter(|item| !item.is_empty()).collect()
}
