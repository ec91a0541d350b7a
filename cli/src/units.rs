//! Sizes, counts and durations as people type them.

use std::time::Duration;

/// Longer than anybody means, and short enough to add to a clock.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub fn size(text: &str) -> Result<usize, &'static str> {
    let bytes =
        text.trim().parse::<bytesize::ByteSize>().ok().and_then(|size| size.0.try_into().ok());
    bytes.ok_or("expected a size such as 64Mi, 64MiB or 1G")
}

pub fn positive_size(text: &str) -> Result<usize, &'static str> {
    Some(size(text)?).filter(|bytes| *bytes > 0).ok_or("must be at least 1 byte")
}

pub fn count(text: &str) -> Result<usize, &'static str> {
    let count = text.trim().replace(['_', ','], "").parse().ok();
    count.filter(|count| *count > 0).ok_or("expected a whole number of at least 1")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = humantime::parse_duration(text.trim());
    duration.map(|d| d.min(LONGEST)).map_err(|_| "expected a duration such as 500ms, 30s or 2m")
}

pub fn whole_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|d| d.as_secs() > 0).ok_or("must be at least 1s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubernetes_and_go_spellings_work() {
        assert_eq!(["64Mi", "64MiB", "64 mib", "67108864"].map(size), [Ok(64 << 20); 4]);
        assert_eq!(
            ["90s", "1m30s", "1.5m", "90000ms"].map(duration),
            [Ok(Duration::from_secs(90)); 4]
        );
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        assert!(size("-1").is_err() && duration("5").is_err() && whole_seconds("10ms").is_err());
    }
}
