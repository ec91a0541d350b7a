//! Whether ten times the objects and streams cost ten times as much, and no more.

use anyhow::Result;
use serde_json::json;

use crate::{
    load::{Selection, Subscribers, pods},
    meter::{KIB, Stopwatch, memory, settle},
    replay::Replay,
    report::{Column, Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

const OBJECTS: usize = 100_000;
pub const STREAMS: usize = 10_000;
const WRITES: usize = 5;
const SNAPSHOTS: usize = 2;

const LOAD: Measure = Measure("CPU per object loaded", "µs");
const OBJECT: Measure = Measure("Memory per object", "KiB");
const OPEN: Measure = Measure("CPU per stream opened", "µs");
const STREAM: Measure = Measure("Memory per stream", "KiB");
const DELIVERY: Measure = Measure("CPU per delivery", "µs");
const SNAPSHOT: Measure = Measure("CPU per object of a snapshot", "µs");

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let sides = [(Column::Reference, 10), (Column::Subject, 1)].map(|(column, divisor)| Run {
        column,
        objects: testbed.size.of(OBJECTS / divisor),
        streams: testbed.size.of(STREAMS / divisor),
    });
    let columns =
        sides.map(|run| format!("{} Pods, {} streams", grouped(run.objects), grouped(run.streams)));
    table
        .describe("Ten times the size, on a replaying upstream".into(), [&columns[0], &columns[1]]);
    let sample = pods::sample(&testbed.apiserver).await?;
    for run in testbed.size.alternate(sides).flatten() {
        run.measure(testbed, table, &sample).await?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Run {
    column: Column,
    objects: usize,
    streams: usize,
}

impl Run {
    async fn measure(self, testbed: &Testbed, table: &mut Table, sample: &str) -> Result<()> {
        let Self { column, objects, streams } = self;
        let upstream = Replay::start(sample, objects).await?;
        let kubeconfig = testbed.cluster.kubeconfig_with(&upstream.url, json!({}), "");
        let (gateway, endpoint) = testbed.gateway_to(&kubeconfig, &[WHOLE_KINDS]).await;
        let pid = gateway.id();

        let (empty, mut cpu) = (memory(pid)?, Stopwatch::start(pid)?);
        let _loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).into()]).await?;
        settle(pid).await?;
        table.record(LOAD, column, cpu.lap()? / objects as f64);
        table.record(OBJECT, column, (memory(pid)? - empty) / objects as f64 / KIB);

        // The first half fills the memory that listing freed, which would flatter the smaller run.
        let half = vec![Selection::Key(0).into(); streams / 2];
        let mut streams = Subscribers::connect(&endpoint, &half).await?;
        let half_way = memory(pid)?;
        streams.merge(Subscribers::connect(&endpoint, &half).await?);
        settle(pid).await?;
        table.record(OPEN, column, cpu.lap()? / (2 * half.len()) as f64);
        table.record(STREAM, column, (memory(pid)? - half_way) / half.len() as f64 / KIB);

        // One at a time, as writes that piled up would be sent together and flatter the larger run.
        let mut deliveries = 0;
        for _ in 0..WRITES {
            deliveries += streams.receive_all(&[upstream.write()]).await?;
        }
        table.record(DELIVERY, column, cpu.lap()? / deliveries as f64);

        // Heartbeats and closing connections are no part of a snapshot's cost.
        drop(streams);
        settle(std::process::id()).await?;
        settle(pid).await?;
        cpu.lap()?;
        Subscribers::connect(&endpoint, &vec![Selection::All(objects).into(); SNAPSHOTS]).await?;
        table.record(SNAPSHOT, column, cpu.lap()? / (SNAPSHOTS * objects) as f64);
        Ok(())
    }
}
