//! What `get` and `watch` print, with kubectl as the judge.

mod custom_kinds;
mod diff;
mod tables;

use futures::{StreamExt, stream};

use crate::support::*;

/// Runs the same command lines through kubectl and through a gateway, in one namespace.
struct Judge {
    gateway: Gateway,
    namespace: String,
    kubeconfig: String,
    cache: Scratch,
}

impl Judge {
    async fn start() -> Self {
        let (api, cluster) = (api(), Cluster::shared());
        let (gateway, namespace) = tokio::join!(Gateway::start(&[]), api.new_namespace());
        let user = json!({ "token": cluster.admin_token });
        let kubeconfig = cluster.kubeconfig_with(&cluster.url(), user, &namespace);
        Self { gateway, namespace, kubeconfig, cache: Scratch::default() }
    }

    async fn kubectl(&self, line: &str) -> Output {
        let mut kubectl = command(tool("kubectl"));
        kubectl.args(["--kubeconfig", &self.kubeconfig, "--cache-dir", &self.cache.path("cache")]);
        kubectl.args(arguments(line));
        run(kubectl).await
    }

    fn watchgate(&self, line: &str) -> std::process::Command {
        let mut command = watchgate();
        command.args(arguments(line)).args(["-n", &self.namespace]);
        command.env("WATCHGATE_SERVER", &self.gateway.address);
        command
    }

    /// Each line must print the same, apart from ages of seconds, and succeed or fail alike.
    async fn assert_same(&self, lines: &[&str]) {
        let compare = async |line: &&str| {
            let (theirs, ours) = tokio::join!(self.kubectl(line), run(self.watchgate(line)));
            let is_same = (theirs.code == Some(0)) == (ours.code == Some(0))
                && steady(&theirs.out) == steady(&ours.out);
            let [theirs, ours] = [theirs, ours].map(|output| output.out + &output.err);
            if is_same {
                String::new()
            } else {
                format!("$ {line}\n{theirs}\nbut we print\n{ours}\n")
            }
        };
        let differences: String = stream::iter(lines).map(compare).buffered(3).collect().await;
        assert!(differences.is_empty(), "{differences}");
    }
}

/// Splits at spaces. A `~` stands for a space within an argument.
fn arguments(line: &str) -> impl Iterator<Item = String> {
    line.split(' ').map(|word| word.replace('~', " "))
}

/// Blanks each age that is in seconds, and keeps the columns where they are.
fn steady(text: &str) -> Vec<String> {
    let is_young = |word: &str| word.strip_suffix('s').is_some_and(|it| it.parse::<u8>().is_ok());
    let steady_line = |line: &str| {
        let words = line.split(' ').map(|word| match is_young(word) {
            true => " ".repeat(word.len()),
            false => word.into(),
        });
        Vec::from_iter(words).join(" ").trim_end().to_owned()
    };
    text.split('\n').map(steady_line).collect()
}

fn hours_ago(hours: u64) -> String {
    let then = std::time::SystemTime::now() - std::time::Duration::from_secs(hours * 3600);
    humantime::format_rfc3339_seconds(then).to_string()
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}
