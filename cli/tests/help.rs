//! What the binary does without a cluster.

use std::process::Command;

#[test]
fn every_serve_flag_has_a_variable() {
    let output =
        Command::new(env!("CARGO_BIN_EXE_watchgate")).args(["serve", "--help"]).output().unwrap();
    let help = String::from_utf8(output.stdout).unwrap();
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
