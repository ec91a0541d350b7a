//! The rows in which subscribers follow writes.

use anyhow::{Result, ensure};

use crate::{
    comparison::Comparison,
    load::{Load, Selection, Server},
    report::{Measure, Table, grouped, median, percentile},
    testbed::Testbed,
};

const SUBSCRIBERS: usize = 1_000;

pub async fn latency(testbed: &Testbed, table: &mut Table) -> Result<()> {
    const MEDIAN: Measure = Measure("Median latency", "ms");
    const P99: Measure = Measure("p99 latency", "ms");

    table.beside_apiserver("One subscriber, 50 writes/s".into());
    let load = Load::new(50, testbed.size.window(4));
    let comparison =
        Comparison::new(testbed, vec![Selection::All(testbed.pods).in_protobuf()], load).await;
    for server in testbed.size.alternate(Server::BOTH).flatten() {
        let delivery = comparison.window(server).await?.delivery;
        ensure!(delivery.lost == 0, "the {server:?} lost the stream");
        table.record(MEDIAN, server, median(&delivery.latencies));
        table.record(P99, server, percentile(&delivery.latencies, 0.99));
    }
    Ok(())
}

pub async fn broadcast(testbed: &Testbed, table: &mut Table, rate: u32) -> Result<()> {
    const CPU: Measure = Measure("CPU per delivery", "µs");
    const TOTAL: Measure = Measure("The same, with all of the apiserver's", "µs");
    const P99: Measure = Measure("p99 latency", "ms");
    const RATE: Measure = Measure("Write rate reached", "/s");

    let subscribers = testbed.size.of(SUBSCRIBERS);
    table.beside_apiserver(format!("{} subscribers, {rate} writes/s", grouped(subscribers)));
    let load = Load::new(rate, testbed.size.window(5)).cut_off_on_time();
    let subscriptions = vec![Selection::All(testbed.pods).in_protobuf(); subscribers];
    let comparison = Comparison::new(testbed, subscriptions, load).await;
    let measured = comparison.run(Server::ALL, table, |table, server, window, baseline| {
        let deliveries = window.delivery.latencies.len() as f64;
        table.record(CPU, server, window.cpu_for_subscribers(baseline) / deliveries);
        table.record(TOTAL, server, window.total_cpu() / deliveries);
        table.record(P99, server, percentile(&window.delivery.latencies, 0.99));
        table.record(RATE, server, window.written.rate);
    });
    measured.await
}

/// Each Pod has a subscriber of its own, so every write matches once.
pub async fn selectors(
    testbed: &Testbed,
    table: &mut Table,
    what: &str,
    select: fn(usize) -> Selection,
) -> Result<()> {
    const CPU: Measure = Measure("CPU per write", "µs");
    const TOTAL: Measure = Measure("CPU per write, with all of the apiserver's", "µs");

    // The apiserver indexes the other selectors, so they cost it less than a write's cost varies.
    let is_indexed = !matches!(select(0), Selection::Label(_));
    table.beside_apiserver(format!("{} {what}, 50 writes/s", grouped(testbed.pods)));
    let subscriptions = (0..testbed.pods).map(|pod| select(pod).in_protobuf()).collect();
    let load = Load::new(50, testbed.size.window(5));
    let comparison = Comparison::new(testbed, subscriptions, load).await;
    let measured = comparison.run(Server::BOTH, table, |table, server, window, baseline| {
        if !is_indexed {
            table.record(CPU, server, window.cpu_for_subscribers(baseline) / window.writes());
        }
        table.record(TOTAL, server, window.total_cpu() / window.writes());
    });
    measured.await
}
