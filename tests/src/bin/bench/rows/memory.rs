//! What subscribers and objects take while nothing happens.

use anyhow::Result;

use crate::{
    load::{Endpoint, Selection, Server, Subscribers},
    meter::{KIB, MIB, memory, settle},
    report::{Column, Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

/// Each round has new processes, as memory freed earlier would hide the growth.
pub async fn idle(testbed: &mut Testbed, table: &mut Table) -> Result<()> {
    const RESIDENT: Measure = Measure("Memory per subscriber", "KiB");
    const LIVE: Measure = Measure("The same, less the apiserver's garbage and free heap", "KiB");

    let (subscribers, pods) = (testbed.size.of(1_000), testbed.pods);
    let workload = format!("{} idle subscribers, after {pods} Pods each", grouped(subscribers));
    table.beside_apiserver(workload);
    let each = |bytes: f64| bytes / subscribers as f64 / KIB;
    for (round, servers) in testbed.size.alternate(Server::BOTH).enumerate() {
        if round > 0 {
            testbed.restart_apiserver().await;
        }
        for server in servers {
            let (resident, live) = match server {
                Server::Apiserver => {
                    let before = testbed.live_memory().await?;
                    let pid = testbed.apiserver_pid();
                    let (growth, _streams) =
                        join(&testbed.apiserver, pid, pods, subscribers).await?;
                    (growth, testbed.live_memory().await? - before)
                }
                Server::Gateway | Server::Limit => {
                    let (gateway, endpoint) = testbed.gateway(&[]).await;
                    let _loaded =
                        Subscribers::connect(&endpoint, &[Selection::All(pods).into()]).await?;
                    let (growth, _) = join(&endpoint, gateway.id(), pods, subscribers).await?;
                    (growth, growth)
                }
            };
            table.record(RESIDENT, server, each(resident));
            table.record(LIVE, server, each(live));
        }
    }
    Ok(())
}

/// How much the server grew by taking these subscribers.
async fn join(
    to: &Endpoint,
    pid: u32,
    pods: usize,
    subscribers: usize,
) -> Result<(f64, Subscribers)> {
    settle(pid).await?;
    let before = memory(pid)?;
    let streams = Subscribers::connect(to, &vec![Selection::All(pods).into(); subscribers]).await?;
    settle(pid).await?;
    streams.ensure_open()?;
    Ok((memory(pid)? - before, streams))
}

pub async fn cache(testbed: &Testbed, table: &mut Table) -> Result<()> {
    const MEMORY: Measure = Measure("Memory", "MiB");

    let workload = format!("{} cached Pods, history empty", grouped(testbed.pods));
    table.describe(workload, ["Their JSON", "Watchgate"]);
    for _ in 0..testbed.size.rounds {
        let (gateway, endpoint) = testbed.gateway(&[WHOLE_KINDS]).await;
        let before = memory(gateway.id())?;
        let _loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).into()]).await?;
        settle(gateway.id()).await?;
        table.record(MEMORY, Column::Subject, (memory(gateway.id())? - before) / MIB);

        let all = Subscribers::connect(&endpoint, &[Selection::All(testbed.pods).into()]).await?;
        table.record(MEMORY, Column::Reference, all.object_bytes() as f64 / MIB);
    }
    Ok(())
}
