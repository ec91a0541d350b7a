//! Runs the `console` blocks of the manual on a real cluster, and compares what they print.
//!
//! A command that streams is stopped once it has printed the lines shown. UIDs, cursors, versions
//! and ages may differ.

use std::{fs, path::Path};

use crate::support::*;

const ADDRESS: &str = "127.0.0.1:7443";

fn examples(page: &str) -> Vec<(String, Vec<&str>)> {
    let blocks = page.split("```console\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let mut examples: Vec<(String, Vec<&str>)> = Vec::new();
    for line in blocks.flat_map(str::lines) {
        match (line.strip_prefix("$ "), examples.last_mut()) {
            (Some(command), _) => examples.push((command.into(), Vec::new())),
            (None, Some((command, _)))
                if command.ends_with('\\') || command.matches('\'').count() % 2 == 1 =>
            {
                *command += &format!("\n{line}")
            }
            (None, last) => last.unwrap().1.push(line),
        }
    }
    examples
}

fn steady(line: &str) -> String {
    let words = line
        .split(|c: char| c.is_whitespace() || "\",\\".contains(c))
        .filter(|word| !word.is_empty());
    let is_number = |word: &str| word.trim_end_matches('s').parse::<u64>().is_ok();
    let is_opaque = |word: &str| {
        word.len() >= 36 && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
    };
    Vec::from_iter(words.map(|word| if is_number(word) || is_opaque(word) { "*" } else { word }))
        .join(" ")
}

#[tokio::test]
async fn every_console_example_prints_what_the_manual_shows() {
    let (root, cluster) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), Cluster::start().await);
    let gateway = Gateway::start_with(&cluster.kubeconfig(), &[]).await;
    let programs = [watchgate().get_program().into(), tool("kubectl"), tool("grpcurl")];
    let folders = programs.iter().map(|program| program.parent().unwrap().to_owned());
    let path = std::env::join_paths(
        folders.chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())),
    )
    .unwrap();
    let home = Scratch::default();
    for page in ["docs/queries.md", "docs/track.md", "docs/cli.md", "docs/output.md", "README.md"] {
        let text = fs::read_to_string(root.join(page)).unwrap();
        let examples = examples(&text);
        assert!(!examples.is_empty(), "{page}");
        for (line, shown) in examples {
            let mut shell = command("bash");
            shell
                .args(["-c", &format!("exec 2>&1 {}", line.replace(ADDRESS, &gateway.address))])
                .current_dir(&root);
            shell
                .env("PATH", &path)
                .env("HOME", home.path(""))
                .env("KUBECONFIG", cluster.kubeconfig());
            shell.env("WATCHGATE_SERVER", &gateway.address);
            let mut running = Running::start(shell);
            for expected in shown {
                assert_eq!(steady(&running.line().await), steady(expected), "{page}: {line}");
            }
            if !["watchgate watch", "watchgate track", "grpcurl"]
                .iter()
                .any(|streaming| line.starts_with(streaming))
            {
                assert_eq!(soon(running.lines.next_line()).await.unwrap(), None, "{page}: {line}");
            }
        }
    }
}

#[test]
fn the_readme_s_go_and_python_are_those_that_their_sdks_test() {
    let block = |language: &str| {
        include_str!("../../README.md")
            .split(&format!("```{language}\n"))
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(
        words(include_str!("../../sdk/go/examples/pods/main.go")).contains(&words(block("go")))
    );
    assert!(include_str!("../../docs/python.md").contains(block("python")));
}

#[tokio::test]
async fn every_limit_is_in_the_manual_with_its_default() {
    let mut help = watchgate();
    help.args(["serve", "--help"]);
    let (help, manual) = (run(help).await.out, include_str!("../../docs/security.md"));
    let limits: Vec<_> = help.split_once("Limits:").unwrap().1.split("  --max-").skip(1).collect();
    assert!(limits.len() > 10);
    for limit in limits {
        let default = limit.split_once("[default:").unwrap().1.split(']').next().unwrap().trim();
        let row = format!("| `--max-{}` | `{default}` |", limit.split(' ').next().unwrap());
        assert!(manual.contains(&row), "{row}");
    }
}
