//! What one greedy caller does to a bystander's latency, and to the gateway's memory.

use std::{any::Any, fs, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, future, stream};
use serde_json::json;
use tokio::{
    net::TcpStream,
    task::JoinSet,
    time::{sleep, timeout},
};
use tonic::{
    Code,
    transport::{Certificate, ClientTlsConfig, Endpoint},
};
use watchgate_proto::v1 as pb;
use watchgate_tests::{Gateway, GreedyCaller, GreedyLoad, command, tiny_items};

use crate::{
    load::{self, Load, Selection, Subscribers, pods, wire},
    meter::MIB,
    report::{Column, Measure, Table, grouped, percentile},
    testbed::{Keys, Testbed},
};

const LIMITS: [&str; 2] = ["--max-cache-bytes=48Mi", "--max-bytes-per-caller=512Mi"];
const MAX_OPEN_FILES: usize = 1_024;
const WRITES_PER_SECOND: u32 = 40;
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
const CONFIG_MAP_BYTES: usize = 500_000;
const TINY_ITEMS_AT_ONCE: usize = 4;
const TINY_ITEMS_PAUSE: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Noise {
    /// Requests of tiny items, again and again, from a caller without any permission.
    TinyItems,
    /// Before each of these snapshots, all of the ConfigMaps change.
    SlowSnapshots(usize),
    /// A reader of the ConfigMaps that has stalled, and then loses its permission.
    Revoked,
    Held(GreedyLoad),
    IdleConnections(usize),
}

/// Whatever keeps a load up until it is dropped, and how many of its queries were rejected.
type Running = (Box<dyn Any>, usize);

/// There is one round, on a cluster of its own: the ConfigMaps would weigh on later rows.
pub async fn run(shared: &Testbed, table: &mut Table) -> Result<()> {
    let size = shared.size;
    let mut testbed = Testbed::start(size, Some(shared.program.clone())).await?;
    testbed.grow_to(shared.pods).await?;
    let config_maps = size.of(40);
    for n in 0..config_maps {
        let data = json!({ "text": "x".repeat(CONFIG_MAP_BYTES) });
        let object = json!({ "metadata": { "name": format!("c{n}") }, "data": data });
        testbed.api.create(CONFIG_MAPS, object).await;
    }
    let workload = format!("A bystander, {WRITES_PER_SECOND} writes/s, `{}`", LIMITS.join(" "));
    table.describe(workload, ["Quiet", "Beside a greedy caller"]);

    let megabytes = config_maps * CONFIG_MAP_BYTES / 1_000_000;
    let [snapshots, selectors, references, distinct, costly, connections] =
        [12, 1_100, 100_000, 1_000, 50, 2 * MAX_OPEN_FILES].map(|count| size.of(count));
    let held = |count, what, load: fn(usize) -> GreedyLoad| {
        (format!("{} {what}", grouped(count)), Noise::Held(load(count)))
    };
    for (name, noise) in [
        ("Requests of 120,000 empty references".into(), Noise::TinyItems),
        (format!("{snapshots} slow snapshots of {megabytes} MB"), Noise::SlowSnapshots(snapshots)),
        held(selectors, "selectors with 5,000 values", GreedyLoad::LargeSelectors),
        held(references, "references with 2 values", GreedyLoad::SetReferences),
        held(distinct, "distinct filters", GreedyLoad::DistinctFilters),
        held(costly, "costly filters", GreedyLoad::CostlyFilters),
        ("A stalled reader without permission".into(), Noise::Revoked),
        (format!("{} idle connections", grouped(connections)), Noise::IdleConnections(connections)),
    ] {
        let trial = Trial { testbed: &testbed, gateway: gateway(&testbed).await, config_maps };
        trial.measure(&name, noise, table).await.context(name)?;
    }
    Ok(())
}

/// With so few descriptors that one caller can use them up.
async fn gateway(testbed: &Testbed) -> Gateway {
    let Keys { certificate, key } = testbed.keys();
    let mut serve = command("sh");
    serve.args(["-c", &format!(r#"ulimit -n {MAX_OPEN_FILES} && exec "$@""#), "sh"]);
    serve.arg(&testbed.program);
    serve.args(["serve", "--kubeconfig", &testbed.cluster.kubeconfig()]);
    serve.args(["--tls-cert", &certificate, "--tls-key", &key]);
    Gateway::spawn(serve.args(["--auth=kubernetes", "--auth-recheck=2s"]).args(LIMITS)).await
}

/// One load, on a new gateway.
struct Trial<'a> {
    testbed: &'a Testbed,
    gateway: Gateway,
    config_maps: usize,
}

impl Trial<'_> {
    async fn measure(&self, name: &str, noise: Noise, table: &mut Table) -> Result<()> {
        let Testbed { size, cluster, apiserver, pods, .. } = self.testbed;
        let endpoint = apiserver.gateway_at(self.gateway.port()).with_token(&cluster.admin_token);
        let bystander = Subscribers::connect(&endpoint, &[Selection::All(*pods).into()]).await?;
        let window = async |seconds, column, table: &mut Table| {
            let load = Load::new(WRITES_PER_SECOND, size.window(seconds));
            let writes = load.write(self.testbed).await?.writes;
            bystander.receive_all(&writes).await.context("the bystander")?;
            let p99 = percentile(&bystander.check(&writes).latencies, 0.99);
            let peak = self.gateway.take_peak_bytes() as f64 / MIB;
            table.record(Measure(&format!("{name}: p99 latency"), "ms"), column, p99);
            table.record(Measure(&format!("{name}: peak memory"), "MiB"), column, peak);
            anyhow::Ok(())
        };
        window(4, Column::Reference, table).await?;
        let (_running, rejected) = self.start(noise).await?;
        window(5, Column::Subject, table).await?;
        if rejected > 0 {
            let label = format!("{name}: rejected");
            table.record(Measure(&label, ""), Column::Subject, rejected as f64);
        }
        Ok(())
    }

    async fn start(&self, noise: Noise) -> Result<Running> {
        let (account, token) = self.testbed.api.new_account().await;
        let resources = ["pods", "configmaps"];
        let rule = json!({ "apiGroups": [""], "resources": resources, "verbs": ["watch"] });
        let grant = self.testbed.api.grant(&account, "", rule);
        let of_pods = self.caller(token)?;
        let kind = pb::Query { kind: "ConfigMap".into(), ..pods::query() };
        let of_config_maps = GreedyCaller { kind, ..of_pods.clone() };
        Ok(match noise {
            Noise::TinyItems => {
                let endpoint = self.testbed.apiserver.gateway_at(self.gateway.port());
                let (endpoint, mut request) = (endpoint.with_token(&of_pods.token), Vec::new());
                wire::frame(&tiny_items(), &mut request);
                // However short the window is, the gateway has answered one such request.
                track(&endpoint, request.clone()).await?;
                let senders =
                    (0..TINY_ITEMS_AT_ONCE).map(|_| repeat(endpoint.clone(), request.clone()));
                (Box::new(JoinSet::from_iter(senders)), 0)
            }
            Noise::SlowSnapshots(count) => {
                grant.await;
                let mut readers = Vec::new();
                for _ in 0..count {
                    match of_config_maps.start(GreedyLoad::SlowSnapshot).await {
                        Err(status) if status.code() == Code::ResourceExhausted => {}
                        reader => readers.push(reader?),
                    }
                    self.change_config_maps().await;
                }
                let rejected = count - readers.len();
                (Box::new(readers), rejected)
            }
            Noise::Revoked => {
                let binding = grant.await;
                let reader = of_config_maps.start(GreedyLoad::SlowSnapshot).await?;
                self.testbed.api.delete(&binding).await;
                (Box::new(reader), 0)
            }
            Noise::Held(load) => {
                grant.await;
                let stream = of_pods.start(load).await?;
                let rejected = stream.rejected;
                (Box::new(stream), rejected)
            }
            Noise::IdleConnections(count) => (Box::new(self.connect(count).await), 0),
        })
    }

    fn caller(&self, token: String) -> Result<GreedyCaller> {
        let authority = fs::read(self.testbed.cluster.scratch.path("ca.crt"))?;
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(authority));
        let endpoint = Endpoint::from_shared(format!("https://{}", self.gateway.address))?;
        let endpoint = endpoint.tls_config(tls)?;
        Ok(GreedyCaller { endpoint, token, kind: pods::query(), label: "app" })
    }

    async fn change_config_maps(&self) {
        let patch = json!({ "data": { "stamp": fastrand::u64(..).to_string() } });
        for n in 0..self.config_maps {
            self.testbed.api.patch(&format!("{CONFIG_MAPS}/c{n}"), patch.clone()).await;
        }
    }

    /// Some may not get past the listener's backlog.
    async fn connect(&self, count: usize) -> Vec<TcpStream> {
        let connect = |_| timeout(CONNECT_TIMEOUT, TcpStream::connect(&self.gateway.address));
        let attempts = stream::iter(0..count).map(connect).buffer_unordered(256);
        attempts.filter_map(|done| future::ready(done.ok().and_then(Result::ok))).collect().await
    }
}

/// Sends a request and waits for the answer. Both stay encoded, or the bystander's latency would
/// include this process's own work on 120,000 items.
async fn track(endpoint: &load::Endpoint, request: Vec<u8>) -> Result<()> {
    let connection = endpoint.connect().await?;
    let body = connection.call("Track", request).await?;
    wire::Messages::new(endpoint.server, body, connection).next().await.map(drop)
}

async fn repeat(endpoint: load::Endpoint, request: Vec<u8>) {
    loop {
        track(&endpoint, request.clone()).await.ok();
        sleep(TINY_ITEMS_PAUSE).await;
    }
}
