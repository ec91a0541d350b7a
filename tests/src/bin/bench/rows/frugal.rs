//! What it costs to depend on some of many large Secrets, beside a client-go informer.

use anyhow::{Context, Result};
use watchgate_proto::v1 as pb;
use watchgate_tests::{Relay, eventually};

use crate::{
    client::{Client, Language},
    load::{Tracker, secrets},
    meter::{KIB, MIB, memory, settle},
    report::{Column, Measure, Table, grouped},
    testbed::Testbed,
};

const SECRETS: [usize; 2] = [2_000, 20_000];
const FEW: usize = 3;

struct Job {
    name: String,
    references: Vec<pb::Query>,
    /// How many of the Secrets it reads.
    reads: usize,
}

struct Cost {
    /// Above that of an idle process.
    memory: f64,
    bytes: usize,
    watches: f64,
}

/// Counts and sizes vary little, and the Secrets take long to create, so there is one round.
pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    table.describe(format!("Secrets of {} KiB", secrets::BYTES >> 10), ["client-go", "Watchgate"]);
    let trial = Trial { testbed, own_watches: testbed.watches_of("secrets").await };
    let mut existing = 0;
    for count in SECRETS.map(|count| testbed.size.of(count)) {
        if count == existing {
            continue;
        }
        secrets::create(&testbed.apiserver, existing..count).await?;
        existing = count;
        // Its informer is the same for every job.
        let client_go = trial.client_go().await?;
        for job in jobs(count) {
            let gateway = trial.gateway(&job).await.context(job.name.clone())?;
            for (column, cost) in [(Column::Reference, &client_go), (Column::Subject, &gateway)] {
                let mut record = |what: &str, unit, value| {
                    table.record(Measure(&format!("{}: {what}", job.name), unit), column, value);
                };
                record("memory", "MiB", cost.memory / MIB);
                record("bytes", "KiB", cost.bytes as f64 / KIB);
                record("watches", "", cost.watches);
            }
        }
    }
    Ok(())
}

fn jobs(count: usize) -> [Job; 3] {
    let by_name = |count| (0..count).map(secrets::by_name).collect();
    let (all, half) = (grouped(count), grouped(count / 2));
    [
        (format!("Track and read {FEW} of {all}"), by_name(FEW), FEW),
        (format!("Track {half} of {all} by name"), by_name(count / 2), 0),
        (format!("Track all {all} by label"), vec![secrets::by_label()], 0),
    ]
    .map(|(name, references, reads)| Job { name, references, reads })
}

/// Each side is a new process, and reaches the apiserver through a relay that counts its bytes.
struct Trial<'a> {
    testbed: &'a Testbed,
    /// The watches of Secrets that the apiserver keeps for itself.
    own_watches: f64,
}

impl Trial<'_> {
    async fn client_go(&self) -> Result<Cost> {
        let (relay, kubeconfig) = self.link().await;
        let idle = Client::start(Language::Go, "secrets", &[&kubeconfig]).await?.memory()?;
        let arguments = Vec::from_iter([kubeconfig].into_iter().chain((0..FEW).map(secrets::name)));
        let informer = Client::start(Language::Go, "secrets", &arguments).await?;
        Ok(self.cost(informer.memory()? - idle, &relay).await)
    }

    async fn gateway(&self, job: &Job) -> Result<Cost> {
        let (relay, kubeconfig) = self.link().await;
        let (gateway, endpoint) = self.testbed.gateway_to(&kubeconfig, &[]).await;
        eventually(async || gateway.admin("/readyz").await.0 == 200).await;
        settle(gateway.id()).await?;
        let idle = memory(gateway.id())?;
        let _tracker = Tracker::register(&endpoint, &job.references).await?;
        for number in 0..job.reads {
            secrets::read(&endpoint, number).await?;
        }
        settle(gateway.id()).await?;
        Ok(self.cost(memory(gateway.id())? - idle, &relay).await)
    }

    /// Waits until the apiserver has let go of the previous side.
    async fn link(&self) -> (Relay, String) {
        eventually(async || self.watches().await <= 0.0).await;
        let relay = Relay::to(self.testbed.cluster.port).await;
        let kubeconfig = self.testbed.cluster.kubeconfig_via(&relay.https());
        (relay, kubeconfig)
    }

    async fn cost(&self, memory: f64, relay: &Relay) -> Cost {
        // After a list in pages, the watch opens a moment later.
        eventually(async || self.watches().await > 0.0).await;
        Cost { memory, bytes: relay.bytes(), watches: self.watches().await }
    }

    async fn watches(&self) -> f64 {
        self.testbed.watches_of("secrets").await - self.own_watches
    }
}
