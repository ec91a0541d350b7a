//! Distinct callers with and without `--auth kubernetes`.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    load::{Load, Selection, Subscribers, Subscription},
    meter::{KIB, Stopwatch, memory},
    report::{Column, Measure, Table, grouped},
    testbed::Testbed,
};

const OPEN: Measure = Measure("CPU of both servers per stream opened", "µs");
const TIME: Measure = Measure("Time to open all", "s");
const MEMORY: Measure = Measure("Memory per stream", "KiB");
const RECHECK: Measure =
    Measure("CPU of both servers per caller and `--auth-recheck` period", "µs");

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let callers = testbed.size.of(1_000);
    let workload = format!("{} callers, each with its own token", grouped(callers));
    table.describe(workload, ["`--auth none`", "`--auth kubernetes`"]);
    let mut subscriptions = subscriptions(testbed, callers + 1).await;
    let first = subscriptions.split_off(callers);
    // The default of a minute would only make the row longer.
    let period = testbed.size.window(10).max(Duration::from_secs(2));
    let recheck = format!("--auth-recheck={}", humantime::format_duration(period));

    let sides = [
        (Column::Reference, &["--auth=none"][..]),
        (Column::Subject, &["--auth=kubernetes", &recheck][..]),
    ];
    for (column, flags) in testbed.size.alternate(sides).flatten() {
        let (gateway, endpoint) = testbed.gateway(flags).await;
        let _loaded = Subscribers::connect(&endpoint, &first).await?;
        testbed.collect_garbage().await?;
        let mut gateway_cpu = Stopwatch::start(gateway.id())?;
        let mut apiserver_cpu = Stopwatch::start(testbed.apiserver_pid())?;
        let mut cpu_per_caller =
            || anyhow::Ok((gateway_cpu.lap()? + apiserver_cpu.lap()?) / callers as f64);

        let (started, before) = (Instant::now(), memory(gateway.id())?);
        let streams = Subscribers::connect(&endpoint, &subscriptions).await?;
        table.record(OPEN, column, cpu_per_caller()?);
        table.record(TIME, column, started.elapsed().as_secs_f64());
        table.record(MEMORY, column, (memory(gateway.id())? - before) / callers as f64 / KIB);

        if column == Column::Subject {
            sleep(period).await;
            table.record(RECHECK, column, cpu_per_caller()?);
        }
        let written = Load::new(100, Duration::ZERO).write(testbed).await?;
        streams.receive_all(&written.writes).await?;
    }
    Ok(())
}

async fn subscriptions(testbed: &Testbed, callers: usize) -> Vec<Subscription> {
    let everyone = json!({ "kind": "Group", "name": "system:serviceaccounts" });
    let rule = json!({ "verbs": ["watch"], "apiGroups": [""], "resources": ["pods"] });
    testbed.api.grant_to(everyone, "", rule).await;
    let subscribe = async |_| {
        let (_, token) = testbed.api.new_account().await;
        Subscription { token: Some(token), ..Selection::Key(0).into() }
    };
    stream::iter(0..callers).map(subscribe).buffer_unordered(8).collect().await
}
