//! The hardware and the versions that figures come from.

use std::{ffi::OsStr, fs};

use anyhow::{Context, Result};
use watchgate_tests::{command, tool};

use super::grouped;
use crate::{load::pods, meter::MIB, testbed::Testbed};

pub async fn conditions(testbed: &Testbed) -> Result<String> {
    let cores = std::thread::available_parallelism()?;
    let processor = entry("/proc/cpuinfo", "model name");
    let processor = processor.unwrap_or_else(|| std::env::consts::ARCH.into());
    let memory = entry("/proc/meminfo", "MemTotal").context("cannot read the size of memory")?;
    let memory = memory.trim_end_matches(" kB").parse::<f64>()? / MIB;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let kernel = kernel.split(['-', '\n']).next().unwrap_or_default();
    let (apiserver, etcd) = (version(tool("kube-apiserver"))?, version(tool("etcd-3.6"))?);
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    let pod = grouped(pods::sample(&testbed.apiserver).await?.len());
    Ok(format!(
        "Measured on {cores} cores ({processor}) with {memory:.0} GiB and Linux {kernel}, using \
         kube-apiserver {apiserver}, etcd {etcd} and a {build} build of Watchgate {}. \
         A Pod is {pod} bytes of JSON. Rounds: {}.",
        env!("CARGO_PKG_VERSION"),
        testbed.size.rounds,
    ))
}

fn entry(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let (_, value) = text.lines().find(|line| line.starts_with(name))?.split_once(':')?;
    Some(value.trim().into())
}

/// The last word of the first line of `--version`.
fn version(program: impl AsRef<OsStr>) -> Result<String> {
    let output = String::from_utf8(command(program).arg("--version").output()?.stdout)?;
    let word = output.lines().next().and_then(|line| line.rsplit(' ').next());
    Ok(word.context("a tool did not give its version")?.trim_start_matches('v').into())
}
