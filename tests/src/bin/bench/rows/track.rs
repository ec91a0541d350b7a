//! One Track stream with few references, and with a hundred times as many.

use anyhow::Result;
use watchgate_proto::v1 as pb;

use crate::{
    load::{Load, REFERENCES_PER_OBSERVER, Selection, Subscribers, Tracker, pods},
    meter::{Stopwatch, memory, settle},
    report::{Column, Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

const MEMORY: Measure = Measure("Memory per reference", "B");
const CPU: Measure = Measure("Gateway CPU per write", "µs");

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let [few, many] = [1_000, 100_000].map(|count| testbed.size.of(count).max(testbed.pods));
    let columns = [few, many].map(|count| format!("{} references", grouped(count)));
    let workload = format!("Track by name, {REFERENCES_PER_OBSERVER} references per observer");
    table.describe(workload, [&columns[0], &columns[1]]);

    let sides = [(Column::Reference, few), (Column::Subject, many)];
    for (column, references) in testbed.size.alternate(sides).flatten() {
        let (gateway, endpoint) = testbed.gateway(&[WHOLE_KINDS]).await;
        let loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).into()]).await?;
        let before = memory(gateway.id())?;
        // The first names are those of the Pods that exist.
        let refer = |pod| pb::Query { name: pods::name(pod), ..pods::query() };
        let queries = Vec::from_iter((0..references).map(refer));
        let mut tracker = Tracker::register(&endpoint, &queries).await?;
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
