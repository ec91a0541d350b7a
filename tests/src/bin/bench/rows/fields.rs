//! Whole Pods beside a few of their fields.

use anyhow::Result;

use super::snapshot::CLIENTS;
use crate::{
    load::{Load, STAMP_PATH, Selection, Subscribers, Subscription},
    meter::Stopwatch,
    report::{Column, Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

/// The last is what the writes change, so both sides deliver every write.
const FIELDS: &[&str] = &["spec.nodeName", "status.phase", STAMP_PATH];

const BYTES: Measure = Measure("Sent per object", "B");
const SNAPSHOT: Measure = Measure("Gateway CPU per object of a snapshot", "µs");
const DELIVERY: Measure = Measure("Gateway CPU per delivery, 50 writes/s", "µs");

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let workload = format!("{CLIENTS} subscribers × {} Pods", grouped(testbed.pods));
    table.describe(workload, ["Whole Pods", "Three `fields`"]);
    let (gateway, endpoint) = testbed.gateway(&[WHOLE_KINDS]).await;
    let _loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).into()]).await?;
    let objects = (CLIENTS * testbed.pods) as f64;

    let sides = [(Column::Reference, &[][..]), (Column::Subject, FIELDS)];
    for (column, fields) in testbed.size.alternate(sides).flatten() {
        let subscription = Subscription { fields, ..Selection::All(testbed.pods).into() };
        let mut cpu = Stopwatch::start(gateway.id())?;
        let streams = Subscribers::connect(&endpoint, &vec![subscription; CLIENTS]).await?;
        table.record(BYTES, column, streams.snapshot_bytes() as f64 / objects);
        table.record(SNAPSHOT, column, cpu.lap()? / objects);

        let written = Load::new(50, testbed.size.window(1)).write(testbed).await?;
        let deliveries = streams.receive_all(&written.writes).await?;
        table.record(DELIVERY, column, cpu.lap()? / deliveries as f64);
    }
    Ok(())
}
