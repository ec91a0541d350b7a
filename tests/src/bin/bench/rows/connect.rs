//! Opening a stream on a new TLS connection, up to its snapshot of one Pod.

use anyhow::Result;
use rcgen::PKCS_ECDSA_P384_SHA384;
use rustls::NamedGroup;

use crate::{
    limit::Limit,
    load::{Selection, Server, Subscribers},
    meter::{Stopwatch, settle},
    report::{Measure, Table, grouped},
    testbed::{Keys, Testbed},
};

pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let streams = testbed.size.of(1_000);
    table.beside_apiserver(format!("{} new TLS connections", grouped(streams)));
    let subscriptions = vec![Selection::Name(0).in_protobuf(); streams];
    let (scratch, larger) =
        (&testbed.cluster.scratch, testbed.cluster.authority.server_with(&PKCS_ECDSA_P384_SHA384));
    let (certificate, key) =
        (scratch.write("p384.crt", larger.certificate), scratch.write("p384.key", larger.key));

    for (label, keys, group) in [
        ("CPU per stream opened", testbed.keys(), NamedGroup::X25519),
        (
            "The same with P-384 for the key and its exchange",
            Keys { certificate, key },
            NamedGroup::secp384r1,
        ),
    ] {
        let kubeconfig = testbed.cluster.kubeconfig();
        let (gateway, endpoint) = testbed.gateway_with(&kubeconfig, &keys, &[]).await;
        let limit = Limit::start(testbed, &endpoint, &keys, &subscriptions[0]).await?;
        for server in testbed.size.alternate(Server::ALL).flatten() {
            let (to, pid) = match server {
                Server::Apiserver | Server::Limit if group != NamedGroup::X25519 => continue,
                Server::Apiserver => (&testbed.apiserver, testbed.apiserver_pid()),
                Server::Gateway => (&endpoint, gateway.id()),
                Server::Limit => (&limit.endpoint, limit.pid),
            };
            let to = to.preferring(group, &testbed.cluster)?;
            testbed.collect_garbage().await?;
            settle(testbed.apiserver_pid()).await?;
            settle(pid).await?;
            let mut cpu = Stopwatch::start(pid)?;
            let _open = Subscribers::connect(&to, &subscriptions).await?;
            table.record(Measure(label, "µs"), server, cpu.lap()? / streams as f64);
        }
    }
    Ok(())
}
