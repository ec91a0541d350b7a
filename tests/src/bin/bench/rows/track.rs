//! One Track stream with few references, and with a hundred times as many.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, ensure};
use prost::Message;
use tokio::time::timeout;
use watchgate_proto::v1::{self as pb, track_event::Event};

use crate::{
    load::{
        Endpoint, Load, Selection, Server, Subscribers, Write, pods,
        wire::{self, Messages},
    },
    meter::{Stopwatch, memory, settle},
    report::{Column, Measure, Table, grouped},
    testbed::Testbed,
};

const PER_OBSERVER: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(30);

const MEMORY: Measure = Measure("Memory per reference", "B");
const CPU: Measure = Measure("Gateway CPU per write", "µs");

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let [few, many] = [1_000, 100_000].map(|count| testbed.size.of(count).max(testbed.pods));
    let columns = [few, many].map(|count| format!("{} references", grouped(count)));
    let workload = format!("Track by name, {PER_OBSERVER} references per observer");
    table.describe(workload, [&columns[0], &columns[1]]);

    let sides = [(Column::Reference, few), (Column::Subject, many)];
    for (column, references) in testbed.size.alternate(sides).flatten() {
        let (gateway, endpoint) = testbed.gateway(&[]).await;
        let loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).into()]).await?;
        let before = memory(gateway.id())?;
        let mut tracker = Tracker::register(&endpoint, references).await?;
        drop(loaded);
        settle(gateway.id()).await?;
        // With few references, the growth is that of the connection.
        if column == Column::Subject {
            table.record(MEMORY, column, (memory(gateway.id())? - before) / references as f64);
        }

        let mut cpu = Stopwatch::start(gateway.id())?;
        let writes = Load::new(50, testbed.size.window(2)).write(testbed).await?.writes;
        tracker.await_triggers(&writes).await?;
        table.record(CPU, column, cpu.lap()? / writes.len() as f64);
    }
    Ok(())
}

struct Tracker(Messages);

impl Tracker {
    /// Refers to one name per reference, the existing Pods first, and reads every catch-up.
    async fn register(gateway: &Endpoint, references: usize) -> Result<Self> {
        let mut requests = Vec::new();
        for first in (0..references).step_by(PER_OBSERVER) {
            let refer = |pod| pb::Query { name: pods::name(pod), ..pods::query() };
            let (namespace, name) = ("default".into(), format!("observer-{first:06}"));
            let request = pb::TrackRequest {
                observer: Some(pb::Observer { namespace, name, ..Default::default() }),
                references: (first..references.min(first + PER_OBSERVER)).map(refer).collect(),
                ..Default::default()
            };
            wire::frame(&request, &mut requests);
        }
        let connection = gateway.connect().await?;
        let body = connection.call("Track", requests).await?;
        let mut tracker = Self(Messages::new(Server::Gateway, body, connection));
        let mut caught_up = 0;
        while caught_up < references {
            let triggers = tracker.triggers().await.context("registering")?;
            caught_up += triggers.iter().map(|trigger| trigger.references.len()).sum::<usize>();
        }
        Ok(tracker)
    }

    /// Triggers may merge, so each Pod needs one that is as new as its last write.
    async fn await_triggers(&mut self, writes: &[Write]) -> Result<()> {
        let mut due: HashMap<_, _> =
            writes.iter().map(|write| (pods::name(write.pod), write.version)).collect();
        while !due.is_empty() {
            for trigger in self.triggers().await.context("a write fired no trigger")? {
                let version: u64 = trigger.resource_version.parse()?;
                let name = trigger.object.unwrap_or_default().name;
                due.retain(|pod, last| *pod != name || *last > version);
            }
        }
        Ok(())
    }

    /// The next message that has any.
    async fn triggers(&mut self) -> Result<Vec<pb::Trigger>> {
        let read = async {
            let mut triggers = Vec::new();
            while triggers.is_empty() {
                for event in pb::TrackResponse::decode(self.0.next().await?)?.events {
                    match event.event {
                        Some(Event::Trigger(trigger)) => triggers.push(trigger),
                        Some(Event::Ack(ack)) => ensure!(ack.rejections.is_empty(), "{ack:?}"),
                        _ => {}
                    }
                }
            }
            Ok(triggers)
        };
        timeout(TIMEOUT, read).await?
    }
}
