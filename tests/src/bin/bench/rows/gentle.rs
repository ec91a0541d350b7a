//! What the gateway and client-go's informers ask of an apiserver that is idle, and then in trouble.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::sleep;
use watchgate_tests::{Action, Cluster, Flow, Proxy, RecordedRequest, Relay, eventually};

use crate::{
    client::{Client, Language},
    load::{Load, Selection, Subscribers},
    meter::KIB,
    report::{Column, Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

const KINDS: [&str; 20] = [
    "pods.v1.",
    "configmaps.v1.",
    "secrets.v1.",
    "services.v1.",
    "serviceaccounts.v1.",
    "namespaces.v1.",
    "nodes.v1.",
    "persistentvolumes.v1.",
    "persistentvolumeclaims.v1.",
    "deployments.v1.apps",
    "replicasets.v1.apps",
    "statefulsets.v1.apps",
    "daemonsets.v1.apps",
    "jobs.v1.batch",
    "cronjobs.v1.batch",
    "ingresses.v1.networking.k8s.io",
    "networkpolicies.v1.networking.k8s.io",
    "endpointslices.v1.discovery.k8s.io",
    "clusterroles.v1.rbac.authorization.k8s.io",
    "clusterrolebindings.v1.rbac.authorization.k8s.io",
];
/// client-go takes a watch that ends within a second for a failure, and lists again.
const MIN_WATCH: Duration = Duration::from_millis(1_200);

/// Both sides run at once and meet the same faults. Counts vary little, so there is one round.
pub async fn run(testbed: &mut Testbed, table: &mut Table) -> Result<()> {
    let size = testbed.size;
    let kinds = &KINDS[..size.of(KINDS.len())];
    let workload = format!("{} kinds, with {} Pods", kinds.len(), grouped(testbed.pods));
    table.describe(workload, ["client-go", "Watchgate"]);
    let links = [Link::to(&testbed.cluster).await, Link::to(&testbed.cluster).await];

    let arguments = [&[links[0].kubeconfig.as_str()], kinds].concat();
    let factory = Client::start(Language::Go, "factory", &arguments).await?;
    let warm = format!("--warm={}:protobuf", kinds.join(":protobuf,"));
    let (_gateway, endpoint) =
        testbed.gateway_to(&links[1].kubeconfig, &[&warm, WHOLE_KINDS]).await;
    let subscriber =
        Subscribers::connect(&endpoint, &[Selection::All(testbed.pods).in_protobuf()]).await?;
    let mut sides = Sides { links, kinds: kinds.len(), factory, subscriber };
    sides.recover(testbed).await?;
    sides.record("Start", table);

    let idle = size.window(50);
    sleep(idle).await;
    sides.record(&format!("Idle for {idle:.0?}"), table);

    let disconnects = size.repeats(5);
    for _ in 0..disconnects {
        sides.disconnect().await;
        sides.recover(testbed).await?;
    }
    sides.record(&format!("{disconnects} broken connections"), table);

    let throttled = size.window(8);
    sides.links.iter().for_each(|link| link.proxy.set(|_| Action::Throttle(1)));
    sides.disconnect().await;
    sleep(throttled).await;
    sides.links.iter().for_each(|link| link.proxy.set(|_| Action::Forward));
    sides.recover(testbed).await?;
    sides.record(&format!("Throttled for {throttled:.0?}"), table);

    sides.links.iter().for_each(|link| link.relay.set(Flow::Refuse));
    testbed.restart_apiserver().await;
    sides.links.iter().for_each(|link| link.relay.set(Flow::Pass));
    sides.recover(testbed).await?;
    sides.record("Apiserver restart", table);
    Ok(())
}

struct Sides {
    /// client-go's, then the gateway's.
    links: [Link; 2],
    kinds: usize,
    factory: Client,
    subscriber: Subscribers,
}

impl Sides {
    /// Returns once the watches that were open have ended.
    async fn disconnect(&self) {
        for link in &self.links {
            let open = link.watches();
            link.relay.disconnect();
            eventually(async || link.watches().iter().all(|at| !open.contains(at))).await;
        }
    }

    /// Waits until both sides watch every kind and have seen new writes, and then for any checks.
    async fn recover(&mut self, testbed: &Testbed) -> Result<()> {
        for link in &self.links {
            eventually(async || link.watches().len() >= self.kinds).await;
        }
        let writes = Load::new(100, Duration::ZERO).write(testbed).await?.writes;
        let newest = writes.iter().map(|write| write.version).max().unwrap_or_default();
        self.factory.await_line(&newest.to_string()).await?;
        self.subscriber.receive_all(&writes).await?;
        sleep(testbed.size.window(2).max(MIN_WATCH)).await;
        for link in &self.links {
            eventually(async || link.watches().len() >= self.kinds).await;
        }
        Ok(())
    }

    /// Records what each side has cost since the last call.
    fn record(&mut self, phase: &str, table: &mut Table) {
        for (link, column) in self.links.iter_mut().zip([Column::Reference, Column::Subject]) {
            let totals = link.totals();
            let before = std::mem::replace(&mut link.recorded, totals);
            let mut record = |what: &str, unit, value| {
                table.record(Measure(&format!("{phase}: {what}"), unit), column, value);
            };
            record("requests", "", (totals.requests - before.requests) as f64);
            record("connections", "", (totals.connections - before.connections) as f64);
            record("bytes", "KiB", totals.bytes.saturating_sub(before.bytes) as f64 / KIB);
            if totals.checks > before.checks {
                record("metadata checks", "", (totals.checks - before.checks) as f64);
                record(
                    "their bytes",
                    "KiB",
                    (totals.check_bytes - before.check_bytes) as f64 / KIB,
                );
            }
        }
    }
}

/// One side's way to the apiserver: a relay that counts bytes, then a proxy that counts requests.
struct Link {
    kubeconfig: String,
    relay: Relay,
    proxy: Proxy,
    recorded: Totals,
}

/// `requests` and `bytes` leave out the checks.
#[derive(Clone, Copy, Default)]
struct Totals {
    requests: usize,
    connections: usize,
    bytes: usize,
    checks: usize,
    check_bytes: usize,
}

impl Link {
    async fn to(cluster: &Cluster) -> Self {
        let proxy = Proxy::http2_to(cluster).await;
        let relay = Relay::to(proxy.port).await;
        let kubeconfig = cluster.kubeconfig_with(&relay.https(), json!({}), "");
        Self { kubeconfig, relay, proxy, recorded: Totals::default() }
    }

    /// When each watch began that is open and past its initial events.
    fn watches(&self) -> Vec<Duration> {
        let is_following = |request: &RecordedRequest| {
            let is_accepted = request.status == 200 && !request.expired;
            let is_loaded = !request.is_list() || request.listed_at.is_some();
            request.is_watch() && request.is_open && is_accepted && is_loaded
        };
        self.proxy.recorded().into_iter().filter(is_following).map(|watch| watch.at).collect()
    }

    fn totals(&self) -> Totals {
        let is_check =
            |request: &RecordedRequest| request.is_metadata_only() && !request.is_watch();
        let (checks, others): (Vec<_>, Vec<_>) =
            self.proxy.recorded().into_iter().partition(is_check);
        let check_bytes = checks.iter().map(|check| check.bytes).sum();
        Totals {
            requests: others.len(),
            connections: self.relay.accepted(),
            bytes: self.relay.bytes().saturating_sub(check_bytes),
            checks: checks.len(),
            check_bytes,
        }
    }
}
