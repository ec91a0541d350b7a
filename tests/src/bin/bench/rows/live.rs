//! The rows in which subscribers follow writes.

use anyhow::{Result, ensure};

use crate::{
    duel::{Duel, Window},
    load::{Load, Selection, Server},
    report::{Measure, Table, Target, grouped, median, percentile},
    stage::Stage,
};

const SUBSCRIBERS: usize = 1_000;

pub async fn latency(stage: &Stage, table: &mut Table) -> Result<()> {
    const MEDIAN: Measure = Measure("Median latency", "ms", Target::AtMostAbove(1.0));
    const P99: Measure = Measure("p99 latency", "ms", Target::None);

    table.beside_apiserver("One subscriber, 50 writes/s".into());
    let load = Load::new(50, stage.size.window(2));
    let duel = Duel::new(stage, vec![Selection::All(stage.pods).into()], load).await;
    for server in stage.size.alternate(Server::BOTH).flatten() {
        let delivery = duel.window(server).await?.delivery;
        ensure!(delivery.lost == 0, "the {server:?} lost the stream");
        table.record(MEDIAN, server, median(&delivery.latencies));
        table.record(P99, server, percentile(&delivery.latencies, 0.99));
    }
    Ok(())
}

pub async fn fanout(stage: &Stage, table: &mut Table) -> Result<()> {
    const CPU: Measure = Measure("CPU per delivery", "µs", Target::TimesLess(5.0));
    const P99: Measure = Measure("p99 latency", "ms", Target::TimesLess(1.0));
    const RATE: Measure = Measure("Write rate reached", "/s", Target::Context);

    let duel = broadcast(stage, table, 100).await;
    duel.run(table, |table, server, window, baseline| {
        table.record(CPU, server, cpu_per_delivery(window, baseline));
        table.record(P99, server, percentile(&window.delivery.latencies, 0.99));
        table.record(RATE, server, window.written.rate);
    })
    .await
}

pub async fn trickle(stage: &Stage, table: &mut Table) -> Result<()> {
    const CPU: Measure = Measure("CPU per delivery", "µs", Target::TimesLess(1.5));
    const P99: Measure = Measure("p99 latency", "ms", Target::None);

    let duel = broadcast(stage, table, 10).await;
    duel.run(table, |table, server, window, baseline| {
        table.record(CPU, server, cpu_per_delivery(window, baseline));
        table.record(P99, server, percentile(&window.delivery.latencies, 0.99));
    })
    .await
}

async fn broadcast<'a>(stage: &'a Stage, table: &mut Table, rate: u32) -> Duel<'a> {
    let subscribers = stage.size.of(SUBSCRIBERS);
    table.beside_apiserver(format!("{} subscribers, {rate} writes/s", grouped(subscribers)));
    let load = Load::new(rate, stage.size.window(4)).cut_off_on_time();
    Duel::new(stage, vec![Selection::All(stage.pods).into(); subscribers], load).await
}

fn cpu_per_delivery(window: &Window, baseline: &Window) -> f64 {
    window.cpu_beyond(baseline) / window.delivery.latencies.len() as f64
}

pub async fn labels(stage: &Stage, table: &mut Table) -> Result<()> {
    selectors(stage, table, "label selectors", Selection::Label, 20, 15.0).await
}

/// The apiserver indexes these fields, so it has time for more writes, which steadies the figure.
pub async fn indexed(
    stage: &Stage,
    table: &mut Table,
    field: &str,
    select: fn(usize) -> Selection,
) -> Result<()> {
    selectors(stage, table, &format!("selectors on `{field}`"), select, 50, 1.0).await
}

/// Each Pod has a subscriber of its own, so every write matches once.
async fn selectors(
    stage: &Stage,
    table: &mut Table,
    what: &str,
    select: fn(usize) -> Selection,
    rate: u32,
    times_less: f64,
) -> Result<()> {
    let cpu = Measure("CPU per write", "µs", Target::TimesLess(times_less));
    table.beside_apiserver(format!("{} {what}, {rate} writes/s", grouped(stage.pods)));
    let subscriptions = (0..stage.pods).map(|pod| select(pod).into()).collect();
    let duel = Duel::new(stage, subscriptions, Load::new(rate, stage.size.window(3))).await;
    duel.run(table, |table, server, window, baseline| {
        table.record(cpu, server, window.cpu_per_write_beyond(baseline));
    })
    .await
}
