//! One gateway of the suite, with a relay on either side and a proxy before the apiservers.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Footprint, Informer, Scope, UpstreamLog};
use crate::{Action, Cluster, Flow, Gateway, Kind, Proxy, Relay, eventually, waiting::now};

pub const MAX_CONCURRENT_LISTS: usize = 2;
/// Short limits, so that a round of a few seconds runs into each of them.
const FLAGS: [&str; 6] = [
    "--auth=kubernetes",
    "--auth-recheck=3s",
    "--history-bytes=512Ki",
    // The cache of projections takes a sixteenth of this, and would look like a leak while it fills.
    "--max-cache-bytes=64Mi",
    "--drain-timeout=1s",
    "--linger=2s",
];
/// Kinds without changes, whose lists compete for `--max-concurrent-lists`.
const QUIET_KINDS: [&str; 3] = ["clusterroles", "configmaps", "secrets"];
const WATCH_DELAY: Duration = Duration::from_millis(2_500);

pub struct Replica {
    pub gateway: Gateway,
    pub proxy: Proxy,
    pub downstream: Relay,
    upstream: Relay,
    kubeconfig: String,
    flags: Vec<String>,
    widen_after: usize,
    warm: Vec<Informer>,
    /// How many of the process's informer stops are in earlier logs.
    stops_taken: usize,
    resident_before: usize,
    started_at: Duration,
    link_faults: Vec<Duration>,
    /// Of the processes that were replaced in this round.
    earlier_logs: Vec<UpstreamLog>,
}

impl Replica {
    /// With HTTP/2 it has long watches and watch-lists. Without, it has short watches and pages.
    /// One that loads only whole kinds also keeps `kind` warm.
    pub async fn start(
        cluster: &Cluster,
        kind: &Kind,
        has_http2: bool,
        widen_after: usize,
    ) -> Self {
        let mut warm = Vec::from(QUIET_KINDS.map(String::from));
        warm.extend((widen_after == 0).then(|| kind.resource()));
        let mut flags = Vec::from(FLAGS.map(String::from));
        flags.push(format!("--warm={}", warm.join(",")));
        flags.push(format!("--widen-after={widen_after}"));
        flags.push(format!("--max-concurrent-lists={MAX_CONCURRENT_LISTS}"));
        let (proxy, scheme) = if has_http2 {
            (Proxy::http2_to(cluster).await, "https")
        } else {
            flags.push("--watch-timeout=2s".into());
            (Proxy::to(cluster).await, "http")
        };
        let upstream = Relay::to(proxy.port).await;
        let url = format!("{scheme}://{}", upstream.address());
        let kubeconfig = cluster.kubeconfig_with(&url, json!({}), "");
        let (started_at, gateway) = (now(), serve(&kubeconfig, &flags).await);
        Self {
            downstream: Relay::to(gateway.port()).await,
            resident_before: gateway.resident_bytes(),
            warm: warm
                .iter()
                .map(|kind| Informer::with_bodies(Scope::cluster(plural(kind))))
                .collect(),
            widen_after,
            stops_taken: 0,
            link_faults: Vec::new(),
            earlier_logs: Vec::new(),
            gateway,
            proxy,
            upstream,
            kubeconfig,
            flags,
            started_at,
        }
    }

    /// Ends the gateway with a signal, and puts a cold one in its place.
    pub async fn replace(&mut self, signal: Signal) {
        self.gateway.signal(signal);
        eventually(async || self.gateway.exit_status().is_some()).await;
        assert_eq!(self.gateway.exit_status().unwrap().success(), signal == Signal::TERM);
        self.earlier_logs = self.take_logs();
        (self.started_at, self.stops_taken) = (now(), 0);
        self.gateway = serve(&self.kubeconfig, &self.flags).await;
        self.downstream.retarget(self.gateway.port());
        self.resident_before = self.gateway.resident_bytes();
    }

    pub fn set_upstream(&mut self, flow: Flow) {
        self.record_link_fault();
        self.upstream.set(flow);
    }

    pub fn disconnect_upstream(&mut self) {
        self.record_link_fault();
        self.upstream.disconnect();
    }

    /// This and [`Replica::delay_watches`] disconnect, so that the watches have to reopen.
    pub fn throttle(&mut self) {
        self.disconnect_upstream();
        self.proxy.set(|_| Action::Throttle(1));
    }

    pub fn delay_watches(&mut self) {
        self.disconnect_upstream();
        self.proxy.set(|url| match url.contains("watch=true") {
            true => Action::Delay(WATCH_DELAY),
            false => Action::Forward,
        });
    }

    pub fn record_link_fault(&mut self) {
        self.link_faults.push(now());
    }

    /// One log for each process since the last call.
    pub fn take_logs(&mut self) -> Vec<UpstreamLog> {
        let mut requests = self.proxy.take_recorded();
        requests.retain(|request| request.at >= self.started_at);
        let stops = self.gateway.logged("stopping, as nothing needs it");
        let log = UpstreamLog {
            widen_after: self.widen_after,
            warm: self.warm.clone(),
            stops: stops[self.stops_taken..].iter().filter_map(parse_stop).collect(),
            requests,
            link_faults: std::mem::take(&mut self.link_faults),
        };
        self.stops_taken = stops.len();
        self.earlier_logs.drain(..).chain([log]).collect()
    }

    /// Whether it runs no informer beyond those of `--warm`.
    pub async fn is_idle(&self) -> bool {
        self.gateway.metric("watchgate_informers", &[]).await as usize <= self.warm.len()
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

/// From a kind as kubectl or the gateway's log spells it.
fn plural(kind: &str) -> &str {
    kind.rsplit('/').next().and_then(|last| last.split('.').next()).unwrap()
}

/// `None` for a merged informer, which makes no requests. A `scope` is as in `full metadata.name=a`.
fn parse_stop(line: &Value) -> Option<(Duration, Informer)> {
    let field = |name: &str| line["span"][name].as_str().unwrap();
    let (body, term) = field("scope").split_once(' ').unwrap_or((field("scope"), ""));
    let name = term.strip_prefix("metadata.name=").unwrap_or_default().trim_matches('"').into();
    let (resource, namespace) = (plural(field("resource")).into(), field("namespace").into());
    let informer =
        Informer { scope: Scope { resource, namespace, name }, has_bodies: body == "full" };
    let logged_at = humantime::parse_rfc3339(line["timestamp"].as_str().unwrap()).unwrap();
    let at = now().saturating_sub(logged_at.elapsed().unwrap_or_default());
    (!term.contains("namespaces[")).then_some((at, informer))
}

async fn serve(kubeconfig: &str, flags: &[String]) -> Gateway {
    Gateway::start_with(kubeconfig, &Vec::from_iter(flags.iter().map(String::as_str))).await
}
