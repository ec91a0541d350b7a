//! Whole Pods beside a few of their fields.

use anyhow::Result;

use super::snapshot::CLIENTS;
use crate::{
    load::{Crowd, Load, STAMP_PATH, Selection, Subscription},
    meter::Stopwatch,
    report::{Column, Measure, Table, Target, grouped},
    stage::Stage,
};

/// The last is what the writes change, so both sides deliver every write.
const FIELDS: &[&str] = &["spec.nodeName", "status.phase", STAMP_PATH];

const BYTES: Measure = Measure("Sent per object", "B", Target::None);
const SNAPSHOT: Measure = Measure("Gateway CPU per object of a snapshot", "µs", Target::None);
const DELIVERY: Measure = Measure("Gateway CPU per delivery, 50 writes/s", "µs", Target::None);

pub async fn run(stage: &Stage, table: &mut Table) -> Result<()> {
    let workload = format!("{CLIENTS} subscribers × {} Pods", grouped(stage.pods));
    table.describe(workload, ["Whole Pods", "Three `fields`"]);
    let (gateway, endpoint) = stage.gateway(&[]).await;
    let _loaded = Crowd::gather(&endpoint, &[Selection::Key(0).into()]).await?;
    let objects = (CLIENTS * stage.pods) as f64;

    let sides = [(Column::Reference, &[][..]), (Column::Subject, FIELDS)];
    for (column, fields) in stage.size.alternate(sides).flatten() {
        let subscription = Subscription { fields, ..Selection::All(stage.pods).into() };
        let mut cpu = Stopwatch::start(gateway.id())?;
        let crowd = Crowd::gather(&endpoint, &vec![subscription; CLIENTS]).await?;
        table.record(BYTES, column, crowd.snapshot_bytes() as f64 / objects);
        table.record(SNAPSHOT, column, cpu.lap()? / objects);

        let written = Load::new(50, stage.size.window(1)).write(stage).await?;
        let deliveries = crowd.receive_all(&written.writes).await?;
        table.record(DELIVERY, column, cpu.lap()? / deliveries as f64);
    }
    Ok(())
}
