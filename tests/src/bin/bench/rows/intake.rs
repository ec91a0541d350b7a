//! What it costs the gateway to take in one write, with one subscriber and with many that it does not
//! concern.

use anyhow::Result;

use crate::{
    load::{Load, Selection, Subscribers, pods},
    meter::{Stopwatch, settle},
    report::{Column, Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

type Select = fn(usize) -> Selection;

/// What is measured, how many of them there are, and the writes per second.
const KINDS: [(&str, Select, usize, u32); 4] = [
    ("selectors on a name", Selection::Name, 2_000, 50),
    ("selectors on a node", Selection::Node, 2_000, 50),
    ("filters with an equality", Selection::Equality, 1_000, 10),
    ("filters without one", Selection::Suffix, 1_000, 10),
];

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    table.describe("Gateway CPU per write that matches once".into(), ["One", "Many"]);
    let (gateway, endpoint) = testbed.gateway(&[WHOLE_KINDS]).await;
    for (what, select, many, rate) in KINDS {
        let many = testbed.size.of(many);
        let label = format!("{} {what}, {rate} writes/s", grouped(many));
        let sides = [(Column::Reference, 1), (Column::Subject, many)];
        for (column, count) in testbed.size.alternate(sides).flatten() {
            testbed.await_no_watches().await;
            let selected = [0].into_iter().chain(pods::ABSENT..).take(count);
            let subscriptions = Vec::from_iter(selected.map(|pod| select(pod).in_protobuf()));
            let streams = Subscribers::connect(&endpoint, &subscriptions).await?;
            settle(gateway.id()).await?;

            let mut cpu = Stopwatch::start(gateway.id())?;
            let load = Load::new(rate, testbed.size.window(3)).to_first_pod();
            let deliveries = streams.receive_all(&load.write(testbed).await?.writes).await?;
            table.record(Measure(&label, "µs"), column, cpu.lap()? / deliveries as f64);
        }
    }
    Ok(())
}
