//! Clients that hold every Pod move to a replica with no history, after a few have changed.

use anyhow::{Result, ensure};
use prost::Message;
use watchgate_proto::v1 as pb;

use super::snapshot::{CLIENTS, list_all};
use crate::{
    load::{
        Endpoint, Load, Selection, Server, Subscribers, Subscription,
        wire::{self, Event},
    },
    meter::{Stopwatch, settle},
    report::{Measure, Table, grouped},
    testbed::{Testbed, WHOLE_KINDS},
};

const CPU: Measure = Measure("CPU per object", "µs");
const BYTES: Measure = Measure("Bytes per object, both ways", "B");
const LOAD: Measure = Measure("The replica's own load: CPU of both servers per Pod, once", "µs");

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let pods = grouped(testbed.pods);
    table.beside_apiserver(format!(
        "{CLIENTS} clients × {pods} Pods move to a cold replica, 1% changed"
    ));
    let objects = (CLIENTS * testbed.pods) as f64;
    let moving = {
        let (_gateway, endpoint) = testbed.gateway(&[]).await;
        vec![synced(&endpoint, Selection::All(testbed.pods).in_protobuf()).await?; CLIENTS]
    };
    let changed = testbed.pods.div_ceil(100);
    Load::burst(changed).write(testbed).await?;

    for server in testbed.size.alternate(Server::BOTH).flatten() {
        testbed.collect_garbage().await?;
        settle(testbed.apiserver_pid()).await?;
        let mut apiserver_cpu = Stopwatch::start(testbed.apiserver_pid())?;
        if server == Server::Apiserver {
            let bytes = list_all(testbed).await?;
            table.record(CPU, server, apiserver_cpu.lap()? / objects);
            table.record(BYTES, server, bytes as f64 / objects);
            continue;
        }
        let (gateway, endpoint) = testbed.gateway(&[WHOLE_KINDS]).await;
        let mut cpu = Stopwatch::start(gateway.id())?;
        let _loaded = Subscribers::connect(&endpoint, &[Selection::Key(0).in_protobuf()]).await?;
        settle(gateway.id()).await?;
        let load = cpu.lap()? + apiserver_cpu.lap()?;
        let streams = Subscribers::connect(&endpoint, &moving).await?;
        table.record(CPU, server, cpu.lap()? / objects);
        let bytes = streams.snapshot_bytes() + CLIENTS * moving[0].request().len();
        table.record(BYTES, server, bytes as f64 / objects);
        table.record(LOAD, server, load / testbed.pods as f64);
        ensure!(streams.object_bytes() > 0, "the changed Pods were not sent");
    }
    Ok(())
}

/// The subscription of a client that has had its snapshot.
async fn synced(gateway: &Endpoint, mut subscription: Subscription) -> Result<Subscription> {
    let (mut messages, mut is_synced) = (subscription.open(gateway).await?, false);
    while !is_synced {
        let message = messages.next().await?;
        subscription.cursor = pb::WatchResponse::decode(message.clone())?.cursor;
        wire::events(Server::Gateway, message, |event| match event {
            Event::Added(_, fingerprint) => subscription.held.push(fingerprint),
            other => is_synced |= matches!(other, Event::Synced),
        })?;
    }
    Ok(subscription)
}
