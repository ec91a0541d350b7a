//! Many clients that load every Pod at once, as after a rollout.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use http::Method;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    load::{Endpoint, Selection, Server, Subscribers, pods, wire},
    meter::{MIB, Stopwatch, settle},
    report::{Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

pub const CLIENTS: usize = 20;

const CPU: Measure = Measure("CPU per object", "µs");
const GROWTH: Measure = Measure("Peak memory growth", "MiB");
const TIME: Measure = Measure("Time until all have all", "s");

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    table.beside_apiserver(format!("{CLIENTS} clients × {} Pods at once", grouped(testbed.pods)));
    let (gateway, endpoint) = testbed.gateway(&[WHOLE_KINDS]).await;
    let _loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).into()]).await?;
    let subscriptions = vec![Selection::All(testbed.pods).into(); CLIENTS];
    // Growth counts from before the first round, as a process keeps what it grew by.
    let sides = [(Server::Apiserver, testbed.cluster.apiserver()), (Server::Gateway, &*gateway)]
        .map(|(server, process)| (server, process, process.resident_bytes()));

    for (server, process, at_rest) in testbed.size.alternate(sides).flatten() {
        if server == Server::Apiserver {
            testbed.collect_garbage().await?;
        }
        settle(testbed.apiserver_pid()).await?;
        process.take_peak_bytes();
        let (started, mut cpu) = (Instant::now(), Stopwatch::start(process.id())?);
        match server {
            Server::Apiserver => {
                let list = |_| tokio::spawn(list(testbed.apiserver.clone(), testbed.pods));
                let lists =
                    try_join_all((0..CLIENTS).map(list).map(AbortOnDropHandle::new)).await?;
                lists.into_iter().collect::<Result<()>>()?;
            }
            Server::Gateway => drop(Subscribers::connect(&endpoint, &subscriptions).await?),
        }
        table.record(CPU, server, cpu.lap()? / (CLIENTS * testbed.pods) as f64);
        table.record(
            GROWTH,
            server,
            process.take_peak_bytes().saturating_sub(at_rest) as f64 / MIB,
        );
        table.record(TIME, server, started.elapsed().as_secs_f64());
    }
    Ok(())
}

/// The apiserver's cheapest way: one protobuf list from its cache.
async fn list(apiserver: Endpoint, due: usize) -> Result<()> {
    let connection = apiserver.connect().await?;
    let request = connection.protobuf(Method::GET, &format!("{}?resourceVersion=0", pods::PATH));
    let listed = wire::length_of(connection.fetch(request, Vec::new()).await?)?;
    ensure!(listed == due, "a list had {listed} Pods instead of {due}");
    Ok(())
}
