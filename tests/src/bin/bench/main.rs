//! `make bench`: the gateway beside the apiserver, under the same load in one run.
//!
//! `docs/performance.md` describes the method.

mod client;
mod comparison;
mod limit;
mod load;
mod meter;
mod replay;
mod report;
mod rows;
mod rust_client;
mod size;
mod testbed;

use std::{
    panic::AssertUnwindSafe,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use futures::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::time::timeout;

use crate::{
    report::{Results, Table},
    rows::Row,
    size::Size,
    testbed::Testbed,
};

/// These deadlines only turn a hang into one failed row.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(300);
const ROUND_TIMEOUT: Duration = Duration::from_secs(90);
const FRUGAL_TIMEOUT: Duration = Duration::from_secs(900);

/// Measure the gateway beside kube-apiserver
#[derive(Parser)]
struct Arguments {
    /// The rows to run [default: all]
    #[arg(value_name = "ROW")]
    rows: Vec<Row>,

    /// How often to measure each side [default: 3, or 1 with --tiny]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: Option<u32>,

    /// Run at toy size, only to show that it works
    #[arg(long)]
    tiny: bool,

    /// Divide the numbers of objects and subscribers by this
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with = "tiny")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    shrink: u32,

    /// Measure this build of `watchgate`, such as an earlier one, and not the one beside this program
    #[arg(long, value_name = "PATH", conflicts_with = "write")]
    gateway: Option<PathBuf>,

    /// Update performance.md, performance.svg and performance.json in this folder
    #[arg(long, value_name = "DIR")]
    write: Option<PathBuf>,

    /// Measure nothing: rebuild the page and the chart from performance.json
    #[arg(long, requires = "write", conflicts_with_all = ["rows", "rounds", "tiny", "shrink"])]
    render: bool,

    /// Act as a client of the `sdks` row
    #[arg(long, hide = true, num_args = 5, exclusive = true)]
    client: Vec<String>,

    /// Act as the bare server
    #[arg(long, hide = true, num_args = 4, exclusive = true)]
    limit: Vec<String>,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    if !arguments.client.is_empty() {
        return as_child(rust_client::run(&arguments.client)).await;
    }
    if !arguments.limit.is_empty() {
        return as_child(limit::serve(&arguments.limit)).await;
    }
    let mut size = if arguments.tiny { Size::TINY } else { Size::shrunk_by(arguments.shrink) };
    size.rounds = arguments.rounds.unwrap_or(size.rounds);
    let mut results = arguments.write.as_deref().map(Results::open).transpose()?;
    if let Some(results) = results.as_ref().filter(|_| arguments.render) {
        return results.write().map(|()| ExitCode::SUCCESS);
    }
    raise_open_file_limit(&size)?;

    let started = Instant::now();
    let mut testbed = Testbed::start(size, arguments.gateway.clone()).await?;
    let conditions = report::conditions(&testbed).await?;
    println!("{conditions}");

    let wanted = |row: &&Row| arguments.rows.is_empty() || arguments.rows.contains(row);
    let mut failed = Vec::new();
    for &row in Row::value_variants().iter().filter(wanted) {
        println!("\n== {row}");
        let (row_started, mut table) = (Instant::now(), Table::new(row, &conditions));
        let outcome = attempt(row, &mut testbed, &mut table).await;
        print!("{}", report::plain(&table));
        match (outcome, &mut results) {
            (Ok(()), Some(results)) => results.update(table)?,
            (Ok(()), None) => {}
            (Err(error), _) => {
                println!("  FAILED: {error:#}");
                failed.push(row.to_string());
                testbed.recover().await;
            }
        }
        println!("  took {:.1?}", row_started.elapsed());
    }
    println!("\nThe run took {:.0?}.", started.elapsed());
    if failed.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    println!("These rows failed, and their figures were not written: {}", failed.join(", "));
    Ok(ExitCode::FAILURE)
}

/// A child ends when its parent does, as that closes its standard input.
async fn as_child(work: impl Future<Output = Result<()>>) -> Result<ExitCode> {
    // Not one of the runtime's threads, which it would wait for after an error.
    let (closed, stdin_closed) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| closed.send(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())));
    tokio::select! {
        ended = work => ended.map(|()| ExitCode::SUCCESS),
        _ = stdin_closed => Ok(ExitCode::SUCCESS),
    }
}

/// The harness panics where it fails, which must cost no other row.
async fn attempt(row: Row, testbed: &mut Testbed, table: &mut Table) -> Result<()> {
    let run = async {
        let pods = row.pods(&testbed.size);
        timeout(SET_UP_TIMEOUT, testbed.grow_to(pods)).await.context("creating Pods")??;
        let limit = match row {
            Row::Frugal => FRUGAL_TIMEOUT,
            _ => ROUND_TIMEOUT * (testbed.size.rounds + 1).max(3),
        };
        timeout(limit, row.run(testbed, table)).await.context("the row took too long")?
    };
    AssertUnwindSafe(run).catch_unwind().await.unwrap_or_else(|_| Err(anyhow!("it panicked")))
}

/// Children inherit the limit.
fn raise_open_file_limit(size: &Size) -> Result<()> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let needed = size.of(rows::MAX_CONNECTIONS) as u64 + 256;
    ensure!(
        maximum.is_none_or(|maximum| maximum >= needed),
        "the benchmark needs {needed} open files: raise `ulimit -Hn`, or use --shrink"
    );
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
