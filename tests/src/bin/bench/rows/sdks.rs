//! What an event costs a client: each SDK beside its language's usual Kubernetes client.

use anyhow::Result;

use crate::{
    client::{Client, Language},
    load::Load,
    report::{Column, Measure, Table},
    testbed::Testbed,
};

fn measure(language: Language) -> Measure<'static> {
    match language {
        Language::Rust => Measure("Rust, beside kube's `watcher`", "µs"),
        Language::Go => Measure("Go, beside client-go", "µs"),
        Language::Python => Measure("Python, beside the official client", "µs"),
    }
}

/// A language's two clients run at once, so they get the very same events on the same machine.
pub async fn run(testbed: &Testbed, table: &mut Table) -> Result<()> {
    let workload = "Client CPU per event, typed Pods, 100 writes/s".into();
    table.describe(workload, ["Usual client", "Watchgate SDK"]);
    let (gateway, _) = testbed.gateway(&[]).await;
    let load = Load::new(100, testbed.size.window(3));
    let arguments = [
        testbed.cluster.kubeconfig(),
        gateway.address.clone(),
        testbed.cluster.scratch.path("ca.crt"),
        load.count.to_string(),
    ];
    for language in [Language::Rust, Language::Go, Language::Python] {
        for _ in 0..testbed.size.rounds {
            let start = |mode| Client::start(language, mode, &arguments);
            let (mut usual, mut sdk) = tokio::try_join!(start("direct"), start("gateway"))?;
            let (usual, sdk, _) = tokio::try_join!(usual.cpu(), sdk.cpu(), load.write(testbed))?;
            table.record(measure(language), Column::Reference, usual / load.count as f64);
            table.record(measure(language), Column::Subject, sdk / load.count as f64);
        }
    }
    Ok(())
}
