//! What the binary does without a cluster.

#![cfg(test)]

use std::process::Command;

#[test]
fn every_serve_flag_has_a_variable() {
    let help = stdout(&["serve", "--help"]);
    let flags: Vec<_> =
        help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()).collect();
    assert!(flags.contains(&"listen"), "{help}");
    for flag in flags {
        assert!(
            help.contains(&format!("WATCHGATE_{}=", flag.to_uppercase().replace('-', "_"))),
            "{flag}"
        );
    }
}

fn stdout(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_watchgate")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn there_is_a_version_and_every_command_has_examples_and_completions() {
    assert_eq!(stdout(&["--version"]), concat!("watchgate ", env!("CARGO_PKG_VERSION"), "\n"));
    let scripts = ["bash", "zsh", "fish"].map(|shell| stdout(&["completions", shell]));
    for command in ["serve", "watch", "get", "wait", "track", "status", "kubeconfig", "completions"]
    {
        assert!(stdout(&[command, "--help"]).contains("Examples:"), "{command}");
        assert!(scripts.iter().all(|script| script.contains(command)), "{command}");
    }
}

#[test]
fn the_manual_has_every_limit_with_its_default() {
    let (help, manual) = (stdout(&["serve", "--help"]), include_str!("../../docs/security.md"));
    let limits = help.split("\nLimits:").nth(1).unwrap().split("\nLogging:").next().unwrap();
    let flags: Vec<_> = limits.split("      --max-").skip(1).collect();
    assert!(flags.len() > 10, "{help}");
    for text in flags {
        let flag = text.split(' ').next().unwrap();
        let default = text.split("[default:").nth(1).unwrap().split(']').next().unwrap().trim();
        assert!(manual.contains(&format!("| `--max-{flag}` | `{default}` |")), "{flag}: {default}");
    }
}
