//! Kubernetes' own clients, at the apiserver and through `--kube-listen`.

use std::time::Instant;

use anyhow::{Result, ensure};
use http::Method;
use watchgate_tests::{Process, eventually};

use super::snapshot::CLIENTS;
use crate::{
    client::{Client, Language},
    comparison::Comparison,
    load::{Load, Selection, Server, pods},
    meter::{MIB, Stopwatch, settle},
    report::{Measure, Table, grouped, median, percentile},
    testbed::Testbed,
};

pub async fn informers(testbed: &mut Testbed, table: &mut Table) -> Result<()> {
    // A process keeps what it grew by.
    testbed.restart_apiserver().await;
    let objects = (CLIENTS * testbed.pods) as f64;
    table.beside_apiserver(format!(
        "`--kube-listen`: {CLIENTS} informers start on {} Pods",
        grouped(testbed.pods)
    ));
    let (gateway, _) = testbed.kube_gateway(&["--warm=pods:protobuf"]).await;
    eventually(async || gateway.admin("/readyz").await.0 == 200).await;
    let processes = [testbed.cluster.apiserver(), &gateway];
    let at_rest = processes.map(Process::resident_bytes);
    for server in testbed.size.alternate(Server::BOTH).flatten() {
        let side = usize::from(server == Server::Gateway);
        let url = if side == 0 { testbed.cluster.url() } else { gateway.kube_url() };
        let kubeconfigs = vec![testbed.cluster.kubeconfig_via(&url); CLIENTS];
        testbed.collect_garbage().await?;
        settle(testbed.apiserver_pid()).await?;
        processes[side].take_peak_bytes();
        let [apiserver_cpu, gateway_cpu] = processes.map(|process| Stopwatch::start(process.id()));
        let client = Client::start(Language::Go, "informers", &kubeconfigs).await?;
        let cpu = apiserver_cpu?.lap()? + gateway_cpu?.lap()? * side as f64;
        let growth = processes[side].take_peak_bytes().saturating_sub(at_rest[side]);
        table.record(Measure("CPU of both servers per object", "µs"), server, cpu / objects);
        table.record(Measure("Peak memory growth", "MiB"), server, growth as f64 / MIB);
        table.record(
            Measure("The client's CPU per object", "µs"),
            server,
            client.total_cpu()? / objects,
        );
    }
    let passed = gateway.metric("watchgate_kube_requests_total", &[r#"result="pass""#]).await;
    ensure!(passed == 0.0 || !testbed.size.tolerates_loss(), "{passed} requests were passed");
    Ok(())
}

pub async fn watches(testbed: &Testbed, table: &mut Table) -> Result<()> {
    const CPU: Measure = Measure("CPU of both servers per delivery, less that of the writes", "µs");
    const TOTAL: Measure = Measure("The same, with all of the apiserver's", "µs");

    let count = testbed.size.of(1_000);
    table.beside_apiserver(format!("`--kube-listen`: {} watches, 100 writes/s", grouped(count)));
    let load = Load::new(100, testbed.size.window(5)).cut_off_on_time();
    let subscriptions = vec![Selection::All(testbed.pods).in_protobuf(); count];
    let comparison =
        Comparison::with(testbed, testbed.kube_gateway(&[]).await, subscriptions, load);
    let measured = comparison.run(Server::BOTH, table, |table, server, window, baseline| {
        let deliveries = window.delivery.latencies.len() as f64;
        let for_writes = baseline.total_cpu() / baseline.writes() * window.writes();
        table.record(CPU, server, (window.total_cpu() - for_writes) / deliveries);
        table.record(TOTAL, server, window.total_cpu() / deliveries);
        table.record(
            Measure("p99 latency", "ms"),
            server,
            percentile(&window.delivery.latencies, 0.99),
        );
        table.record(Measure("Write rate reached", "/s"), server, window.written.rate);
    });
    measured.await
}

pub async fn passing(testbed: &Testbed, table: &mut Table) -> Result<()> {
    table.beside_apiserver("`--kube-listen`: one client".into());
    let (gateway, endpoint) = testbed.kube_gateway(&[]).await;
    let connections = [testbed.apiserver.connect().await?, endpoint.connect().await?];
    for _ in 0..testbed.size.rounds {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..testbed.size.repeats(500) {
            for (connection, times) in connections.iter().zip(&mut times) {
                let (request, started) =
                    (connection.protobuf(Method::GET, &pods::path(0)), Instant::now());
                connection.fetch(request, Vec::new()).await?;
                times.push(started.elapsed().as_secs_f64() * 1e3);
            }
        }
        for (server, times) in Server::BOTH.into_iter().zip(times) {
            table.record(
                Measure("Median time of a get, which is passed", "ms"),
                server,
                median(&times),
            );
        }
    }

    let load = Load::new(100, testbed.size.window(3));
    let [direct, through] = [testbed.cluster.url(), gateway.kube_url()].map(|url| {
        [testbed.cluster.kubeconfig_via(&url), String::new(), String::new(), load.count.to_string()]
    });
    for _ in 0..testbed.size.rounds {
        let start = |arguments| Client::start(Language::Go, "direct", arguments);
        let (mut direct, mut through) = tokio::try_join!(start(&direct), start(&through))?;
        let (direct, through, _) =
            tokio::try_join!(direct.cpu(), through.cpu(), load.write(testbed))?;
        for (server, cpu) in Server::BOTH.into_iter().zip([direct, through]) {
            table.record(
                Measure("client-go's CPU per event, 100 writes/s", "µs"),
                server,
                cpu / load.count as f64,
            );
        }
    }
    Ok(())
}
