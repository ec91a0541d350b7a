//! Many clients that load every Pod at once, as after a rollout.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use http::Method;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    limit::Limit,
    load::{Endpoint, Selection, Server, Subscribers, pods, wire},
    meter::{MIB, Stopwatch, settle},
    report::{Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

pub const CLIENTS: usize = 20;

pub async fn run(testbed: &mut Testbed, table: &mut Table) -> Result<()> {
    table.beside_apiserver(format!("{CLIENTS} clients × {} Pods at once", grouped(testbed.pods)));
    for is_watch_list in [false, true] {
        // A process keeps what it grew by.
        testbed.restart_apiserver().await;
        storm(testbed, table, is_watch_list).await?;
    }
    Ok(())
}

/// The apiserver sends watch-lists, or else lists.
async fn storm(testbed: &Testbed, table: &mut Table, is_watch_list: bool) -> Result<()> {
    let subscriptions = vec![Selection::All(testbed.pods).in_protobuf(); CLIENTS];
    let (gateway, endpoint) = testbed.gateway(&[WHOLE_KINDS]).await;
    let _loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).in_protobuf()]).await?;
    let apiserver = testbed.cluster.apiserver();
    let at_rest = [apiserver.resident_bytes(), gateway.resident_bytes()];
    let limit = Limit::start(testbed, &endpoint, &testbed.keys(), &subscriptions[0]).await?;
    let path = if is_watch_list { "watch-lists" } else { "lists" };
    let mut record = |what: &str, unit, server, value| {
        table.record(Measure(&format!("{what}, beside {path}"), unit), server, value);
    };

    for server in testbed.size.alternate(Server::ALL).flatten() {
        let (to, pid, memory) = match server {
            Server::Apiserver => {
                (&testbed.apiserver, apiserver.id(), Some((apiserver, at_rest[0])))
            }
            Server::Gateway => (&endpoint, gateway.id(), Some((&*gateway, at_rest[1]))),
            Server::Limit => (&limit.endpoint, limit.pid, None),
        };
        testbed.collect_garbage().await?;
        settle(testbed.apiserver_pid()).await?;
        memory.inspect(|(process, _)| _ = process.take_peak_bytes());
        let (started, mut cpu) = (Instant::now(), Stopwatch::start(pid)?);
        match server {
            Server::Apiserver if !is_watch_list => drop(list_all(testbed).await?),
            _ => drop(Subscribers::connect(to, &subscriptions).await?),
        }
        record("CPU per object", "µs", server, cpu.lap()? / (CLIENTS * testbed.pods) as f64);
        record("Time until all have all", "s", server, started.elapsed().as_secs_f64());
        if let Some((process, at_rest)) = memory {
            let growth = process.take_peak_bytes().saturating_sub(at_rest);
            record("Peak memory growth", "MiB", server, growth as f64 / MIB);
        }
    }
    Ok(())
}

/// Each client takes one protobuf list from the apiserver's cache. Returns the bytes of all.
pub async fn list_all(testbed: &Testbed) -> Result<usize> {
    let list = |_| tokio::spawn(list(testbed.apiserver.clone(), testbed.pods));
    try_join_all((0..CLIENTS).map(list).map(AbortOnDropHandle::new)).await?.into_iter().sum()
}

async fn list(apiserver: Endpoint, due: usize) -> Result<usize> {
    let connection = apiserver.connect().await?;
    let request = connection.protobuf(Method::GET, &format!("{}?resourceVersion=0", pods::PATH));
    let list = connection.fetch(request, Vec::new()).await?;
    let listed = wire::length_of(list.clone())?;
    ensure!(listed == due, "a list had {listed} Pods instead of {due}");
    Ok(list.len())
}
