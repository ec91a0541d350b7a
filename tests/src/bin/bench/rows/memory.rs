//! What subscribers and objects take while nothing happens.

use anyhow::Result;

use crate::{
    load::{Crowd, Endpoint, Selection, Server},
    meter::{KIB, MIB, memory, settle},
    report::{Column, Measure, Table, Target, grouped},
    stage::Stage,
};

/// Each round has new processes, as memory freed earlier would hide the growth.
pub async fn idle(stage: &mut Stage, table: &mut Table) -> Result<()> {
    const RESIDENT: Measure = Measure("Memory per subscriber", "KiB", Target::TimesLess(2.5));
    const LIVE: Measure =
        Measure("The same, less the apiserver's garbage and free heap", "KiB", Target::None);

    let (subscribers, pods) = (stage.size.of(1_000), stage.pods);
    let workload = format!("{} idle subscribers, after {pods} Pods each", grouped(subscribers));
    table.beside_apiserver(workload);
    let each = |bytes: f64| bytes / subscribers as f64 / KIB;
    for (round, servers) in stage.size.alternate(Server::BOTH).enumerate() {
        if round > 0 {
            stage.restart_apiserver().await;
        }
        for server in servers {
            let (resident, live) = match server {
                Server::Apiserver => {
                    let before = stage.live_memory().await?;
                    let pid = stage.apiserver_pid();
                    let (growth, _crowd) = join(&stage.apiserver, pid, pods, subscribers).await?;
                    (growth, stage.live_memory().await? - before)
                }
                Server::Gateway => {
                    let (gateway, endpoint) = stage.gateway(&[]).await;
                    let _loaded = Crowd::gather(&endpoint, &[Selection::All(pods).into()]).await?;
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
async fn join(to: &Endpoint, pid: u32, pods: usize, subscribers: usize) -> Result<(f64, Crowd)> {
    settle(pid).await?;
    let before = memory(pid)?;
    let crowd = Crowd::gather(to, &vec![Selection::All(pods).into(); subscribers]).await?;
    settle(pid).await?;
    crowd.ensure_open()?;
    Ok((memory(pid)? - before, crowd))
}

pub async fn cache(stage: &Stage, table: &mut Table) -> Result<()> {
    const MEMORY: Measure = Measure("Memory", "MiB", Target::AtMostTimes(1.3));

    let workload = format!("{} cached Pods, history empty", grouped(stage.pods));
    table.describe(workload, ["Their JSON", "Watchgate"]);
    for _ in 0..stage.size.rounds {
        let (gateway, endpoint) = stage.gateway(&[]).await;
        let before = memory(gateway.id())?;
        let _loaded = Crowd::gather(&endpoint, &[Selection::Key(0).into()]).await?;
        settle(gateway.id()).await?;
        table.record(MEMORY, Column::Subject, (memory(gateway.id())? - before) / MIB);

        let all = Crowd::gather(&endpoint, &[Selection::All(stage.pods).into()]).await?;
        table.record(MEMORY, Column::Reference, all.object_bytes() as f64 / MIB);
    }
    Ok(())
}
