//! Kubernetes' semantic version library.

use semver::{BuildMetadata, Version};

use super::Library;

pub(super) const FUNCTIONS: Library = functions! {
    "semver(string) Semver" => |text: &str| parse(text, false),
    "semver(string, bool) Semver" => |text: &str, normalize: bool| parse(text, normalize),
    "isSemver(string) bool" => |text: &str| parse(text, false).is_some(),
    "isSemver(string, bool) bool" => |text: &str, normalize: bool| parse(text, normalize).is_some(),
    "Semver.major() int" => |version: &Version| i64::try_from(version.major).ok(),
    "Semver.minor() int" => |version: &Version| i64::try_from(version.minor).ok(),
    "Semver.patch() int" => |version: &Version| i64::try_from(version.patch).ok(),
    "Semver.isLessThan(Semver) bool" => |a: &Version, b: &Version| a < b,
    "Semver.isGreaterThan(Semver) bool" => |a: &Version, b: &Version| a > b,
    "Semver.compareTo(Semver) int" => |a: &Version, b: &Version| a.cmp(b),
};

/// Drops the build metadata, which no comparison may look at.
fn parse(text: &str, normalize: bool) -> Option<Version> {
    let text = if normalize { &normalized(text)? } else { text };
    Some(Version { build: BuildMetadata::EMPTY, ..Version::parse(text).ok()? })
}

/// Without a `v` and leading zeros, and with a zero for a missing minor or patch number.
fn normalized(text: &str) -> Option<String> {
    let trim = |part: &str| match part.trim_start_matches('0') {
        rest if rest == part || rest.starts_with(|c: char| c.is_ascii_digit()) => rest.to_owned(),
        rest => format!("0{rest}"),
    };
    let mut parts = Vec::from_iter(text.strip_prefix('v').unwrap_or(text).splitn(3, '.').map(trim));
    if parts.len() < 3 && text.contains(['+', '-']) {
        return None;
    }
    parts.resize(3, "0".into());
    Some(parts.join("."))
}
