//! The CPU time and memory of other processes, from Linux's `/proc`.

use std::{collections::HashMap, ffi::OsString, fs, time::Duration};

use anyhow::{Context, Result};
use tokio::time::sleep;

/// Counts a process's CPU time in nanoseconds. Its own total has only ticks of 10 ms.
pub struct Stopwatch {
    pid: u32,
    threads: HashMap<OsString, u64>,
    ticks: u64,
}

impl Stopwatch {
    pub fn start(pid: u32) -> Result<Self> {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).context("the process is gone")?;
        let threads = threads.flatten().filter_map(|thread| {
            let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            Some((thread.file_name(), stat.split(' ').next()?.parse().ok()?))
        });
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
        let fields = stat.rsplit_once(')').context("unreadable stat")?.1.split_whitespace();
        let ticks = fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
        Ok(Self { pid, threads: threads.collect(), ticks })
    }

    /// Microseconds of CPU in the life of the threads that it had at the start.
    pub fn total(&self) -> f64 {
        self.threads.values().sum::<u64>() as f64 / 1e3
    }

    /// Microseconds of CPU since the start or the last lap.
    pub fn lap(&mut self) -> Result<f64> {
        let before = std::mem::replace(self, Self::start(self.pid)?);
        let spent = |(id, now): (&OsString, &u64)| {
            now.saturating_sub(before.threads.get(id).copied().unwrap_or_default())
        };
        let exact = self.threads.iter().map(spent).sum::<u64>() as f64 / 1e3;
        // A thread that ended shows only in the ticks, which can be two too many.
        let ticks = (self.ticks - before.ticks).saturating_sub(2);
        Ok(exact.max(ticks as f64 * 1e6 / rustix::param::clock_ticks_per_second() as f64))
    }
}

/// Resident bytes, without those of the program's file, which come and go with the code in use.
pub fn memory(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    let kibibytes = line.context("the process is gone")?.trim_end_matches("kB").trim();
    Ok(kibibytes.parse::<f64>()? * KIB)
}

/// Waits, for two seconds at most, until a process uses under a tenth of a core.
pub async fn settle(pid: u32) -> Result<()> {
    const STEP: Duration = Duration::from_millis(50);
    let mut stopwatch = Stopwatch::start(pid)?;
    for _ in 0..40 {
        sleep(STEP).await;
        if stopwatch.lap()? < STEP.as_micros() as f64 / 10.0 {
            break;
        }
    }
    Ok(())
}

pub const KIB: f64 = 1024.0;
pub const MIB: f64 = KIB * KIB;
