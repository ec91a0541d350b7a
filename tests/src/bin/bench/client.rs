//! Client programs in each language, as child processes.

use std::{
    ffi::OsStr,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout},
    time::timeout,
};
use watchgate_tests::command;

use crate::meter::{Stopwatch, memory, settle};

const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub enum Language {
    Rust,
    Go,
    Python,
}

impl Language {
    fn program(self) -> Result<Command> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let (program, argument) = match self {
            Self::Rust => (std::env::current_exe()?, Some("--client".into())),
            Self::Go => (root.join(".tools/bin/go-bench"), None),
            Self::Python => (
                root.join(".tools/python/bin/python"),
                Some(root.join("sdk/python/bench/client.py")),
            ),
        };
        let mut program = command(program);
        program.args(argument);
        Ok(program)
    }
}

/// It also ends by itself when this process does, as its standard input closes.
pub struct Client {
    name: String,
    pid: u32,
    lines: Lines<BufReader<ChildStdout>>,
    _child: Child,
}

impl Client {
    /// Returns once it has the initial objects.
    pub async fn start(
        language: Language,
        mode: &str,
        arguments: &[impl AsRef<OsStr>],
    ) -> Result<Self> {
        let name = format!("the {mode} client in {language:?}");
        let mut program = tokio::process::Command::from(language.program()?);
        program.arg(mode).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = (program.kill_on_drop(true).spawn())
            .with_context(|| format!("cannot run {name}, which `make bench` builds"))?;
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let mut client = Self { name, pid: child.id().context("no id")?, lines, _child: child };
        client.await_line("synced").await?;
        settle(client.pid).await?;
        Ok(client)
    }

    /// Its microseconds of CPU from now until it has seen every write.
    pub async fn cpu(&mut self) -> Result<f64> {
        let mut stopwatch = Stopwatch::start(self.pid)?;
        self.await_line("done").await?;
        stopwatch.lap()
    }

    /// Since it started.
    pub fn total_cpu(&self) -> Result<f64> {
        Ok(Stopwatch::start(self.pid)?.total())
    }

    pub fn memory(&self) -> Result<f64> {
        memory(self.pid)
    }

    /// Skips any other lines.
    pub async fn await_line(&mut self, expected: &str) -> Result<()> {
        loop {
            match timeout(TIMEOUT, self.lines.next_line()).await {
                Ok(Ok(Some(line))) if line == expected => return Ok(()),
                Ok(Ok(Some(_))) => {}
                other => bail!("{} did not print {expected:?}: {other:?}", self.name),
            }
        }
    }
}
