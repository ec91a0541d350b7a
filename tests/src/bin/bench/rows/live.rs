//! The rows in which subscribers follow writes.

use anyhow::{Result, ensure};

use crate::{
    comparison::{Comparison, Window},
    load::{Load, Selection, Server},
    report::{Measure, Table, grouped, median, percentile},
    testbed::Testbed,
};

const SUBSCRIBERS: usize = 1_000;

pub async fn latency(testbed: &Testbed, table: &mut Table) -> Result<()> {
    const MEDIAN: Measure = Measure("Median latency", "ms");
    const P99: Measure = Measure("p99 latency", "ms");

    table.beside_apiserver("One subscriber, 50 writes/s".into());
    let load = Load::new(50, testbed.size.window(2));
    let comparison =
        Comparison::new(testbed, vec![Selection::All(testbed.pods).into()], load).await;
    for server in testbed.size.alternate(Server::BOTH).flatten() {
        let delivery = comparison.window(server).await?.delivery;
        ensure!(delivery.lost == 0, "the {server:?} lost the stream");
        table.record(MEDIAN, server, median(&delivery.latencies));
        table.record(P99, server, percentile(&delivery.latencies, 0.99));
    }
    Ok(())
}

pub async fn fanout(testbed: &Testbed, table: &mut Table) -> Result<()> {
    const CPU: Measure = Measure("CPU per delivery", "µs");
    const P99: Measure = Measure("p99 latency", "ms");
    const RATE: Measure = Measure("Write rate reached", "/s");

    let comparison = broadcast(testbed, table, 100).await;
    comparison
        .run(table, |table, server, window, baseline| {
            table.record(CPU, server, cpu_per_delivery(window, baseline));
            table.record(P99, server, percentile(&window.delivery.latencies, 0.99));
            table.record(RATE, server, window.written.rate);
        })
        .await
}

pub async fn trickle(testbed: &Testbed, table: &mut Table) -> Result<()> {
    const CPU: Measure = Measure("CPU per delivery", "µs");
    const P99: Measure = Measure("p99 latency", "ms");

    let comparison = broadcast(testbed, table, 10).await;
    comparison
        .run(table, |table, server, window, baseline| {
            table.record(CPU, server, cpu_per_delivery(window, baseline));
            table.record(P99, server, percentile(&window.delivery.latencies, 0.99));
        })
        .await
}

async fn broadcast<'a>(testbed: &'a Testbed, table: &mut Table, rate: u32) -> Comparison<'a> {
    let subscribers = testbed.size.of(SUBSCRIBERS);
    table.beside_apiserver(format!("{} subscribers, {rate} writes/s", grouped(subscribers)));
    let load = Load::new(rate, testbed.size.window(4)).cut_off_on_time();
    Comparison::new(testbed, vec![Selection::All(testbed.pods).into(); subscribers], load).await
}

fn cpu_per_delivery(window: &Window, baseline: &Window) -> f64 {
    window.cpu_beyond(baseline) / window.delivery.latencies.len() as f64
}

pub async fn labels(testbed: &Testbed, table: &mut Table) -> Result<()> {
    selectors(testbed, table, "label selectors", Selection::Label, 20).await
}

/// The apiserver indexes these fields, so it has time for more writes, which steadies the figure.
pub async fn indexed(
    testbed: &Testbed,
    table: &mut Table,
    field: &str,
    select: fn(usize) -> Selection,
) -> Result<()> {
    selectors(testbed, table, &format!("selectors on `{field}`"), select, 50).await
}

/// Each Pod has a subscriber of its own, so every write matches once.
async fn selectors(
    testbed: &Testbed,
    table: &mut Table,
    what: &str,
    select: fn(usize) -> Selection,
    rate: u32,
) -> Result<()> {
    let cpu = Measure("CPU per write", "µs");
    table.beside_apiserver(format!("{} {what}, {rate} writes/s", grouped(testbed.pods)));
    let subscriptions = (0..testbed.pods).map(|pod| select(pod).into()).collect();
    let comparison =
        Comparison::new(testbed, subscriptions, Load::new(rate, testbed.size.window(3))).await;
    comparison
        .run(table, |table, server, window, baseline| {
            table.record(cpu, server, window.cpu_per_write_beyond(baseline));
        })
        .await
}
