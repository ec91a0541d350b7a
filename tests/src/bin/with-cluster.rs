//! `with-cluster PROGRAM [ARGUMENT...]` runs a program beside a real cluster on loopback, for the
//! tests of the other languages' SDKs. The program gets these variables:
//!
//! - `WATCHGATE_TEST_KUBECONFIG`: an administrator's kubeconfig;
//! - `WATCHGATE_TEST_BINARY`: the `watchgate` binary;
//! - `WATCHGATE_TEST_PKI`: a folder with `ca.crt`, a loopback server's `tls.crt` and `tls.key`, and
//!   an administrator's `client.crt`, `client.key` and `token`.

use std::process::ExitCode;

use anyhow::Context;
use watchgate_tests::{Cluster, command, watchgate};

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let program = arguments.next().context("usage: with-cluster PROGRAM [ARGUMENT...]")?;
    let cluster = Cluster::start().await;
    let admin = cluster.authority.client("admin", "system:masters");
    cluster.scratch.write("client.crt", admin.certificate);
    cluster.scratch.write("client.key", admin.key);
    cluster.scratch.write("token", &cluster.admin_token);

    let mut child = command(&program);
    // Toolchains keep their caches under the real home; KUBECONFIG hides its clusters.
    child.args(arguments).envs(std::env::var_os("HOME").map(|home| ("HOME", home)));
    child.env("KUBECONFIG", cluster.scratch.write("no-kubeconfig", ""));
    child.env("WATCHGATE_TEST_KUBECONFIG", cluster.kubeconfig());
    child.env("WATCHGATE_TEST_BINARY", watchgate().get_program());
    child.env("WATCHGATE_TEST_PKI", cluster.scratch.path(""));
    let status = child.status().with_context(|| format!("cannot run {}", program.display()))?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
