//! What an event costs a client: each SDK beside its language's usual Kubernetes client.

use std::{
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

use crate::{
    load::Load,
    meter::{Stopwatch, settle},
    report::{Column, Measure, Table},
    testbed::Testbed,
};

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
enum Language {
    Rust,
    Go,
    Python,
}

impl Language {
    fn measure(self) -> Measure {
        match self {
            Self::Rust => Measure("Rust, beside kube's `watcher`", "µs"),
            Self::Go => Measure("Go, beside client-go", "µs"),
            Self::Python => Measure("Python, beside the official client", "µs"),
        }
    }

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
            table.record(language.measure(), Column::Reference, usual / load.count as f64);
            table.record(language.measure(), Column::Subject, sdk / load.count as f64);
        }
    }
    Ok(())
}

/// It also ends by itself when this process does, as its standard input closes.
struct Client {
    name: String,
    pid: u32,
    lines: Lines<BufReader<ChildStdout>>,
    _child: Child,
}

impl Client {
    /// Returns once it has the initial Pods.
    async fn start(language: Language, mode: &str, arguments: &[String]) -> Result<Self> {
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
    async fn cpu(&mut self) -> Result<f64> {
        let mut stopwatch = Stopwatch::start(self.pid)?;
        self.await_line("done").await?;
        stopwatch.lap()
    }

    async fn await_line(&mut self, expected: &str) -> Result<()> {
        match timeout(TIMEOUT, self.lines.next_line()).await {
            Ok(Ok(Some(line))) if line == expected => Ok(()),
            other => bail!("{} did not print {expected:?}: {other:?}", self.name),
        }
    }
}
