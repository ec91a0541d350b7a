//! Shared by the tests that compare a list of names with that of the last release.

use std::{collections::BTreeSet, env, fs, path::Path};

/// Asserts that every line of a file in `release/` is among the current ones.
pub fn assert_kept(file: &str, current: &BTreeSet<String>) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../compatibility/release").join(file);
    if env::var_os("WATCHGATE_REGENERATE").is_some() {
        fs::write(&path, Vec::from_iter(current.iter().cloned()).join("\n") + "\n").unwrap();
    }
    let released = fs::read_to_string(path).unwrap();
    let gone: Vec<_> = released.lines().filter(|line| !current.contains(*line)).collect();
    assert!(gone.is_empty(), "released in {file}, but gone or changed: {gone:#?}");
}
