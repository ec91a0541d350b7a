//! Runs the robustness suite for as long as asked, and checks that the gateways do not grow.

use std::time::Duration;

use anyhow::{Error, Result, ensure};
use clap::Parser;
use watchgate_tests::robustness::{self, Growth, Report};

/// Check every promise under random writes and faults, against a real cluster on loopback
#[derive(Parser)]
struct Options {
    /// How long to start new rounds for
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    duration: Duration,

    /// Repeats the writes, subscribers and faults of an earlier run [default: random]
    #[arg(long)]
    seed: Option<u64>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Options { duration, seed } = Options::parse();
    let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
    println!("seed {seed}");
    let report = robustness::run(seed, duration, show_round).await.map_err(Error::msg)?;

    let Report { rounds, changes, faults, steps, footprints, .. } = report;
    println!("no violation: {rounds} rounds, {changes} changes, {faults} faults, {steps} events");
    let Report { narrow_informers, widenings, replays, kept, .. } = report;
    println!(
        "{narrow_informers} narrow informers, {widenings} widenings, {replays} replays, {kept} kept"
    );
    let mut is_flat = true;
    for (n, rounds) in footprints.iter().enumerate() {
        match Growth::of(rounds) {
            Some(growth) => {
                println!("gateway {n}: from {} to {}", growth.early, growth.late);
                is_flat &= growth.is_flat();
            }
            None => println!("gateway {n}: too few rounds to judge its growth"),
        }
    }
    ensure!(is_flat, "seed {seed}: a gateway's memory, tasks or sockets grew");
    Ok(())
}

fn show_round(report: &Report) {
    let latest = report.footprints.iter().filter_map(|rounds| Some(rounds.last()?.to_string()));
    println!("round {}: {}", report.rounds, latest.collect::<Vec<_>>().join("; "));
}
