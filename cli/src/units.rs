//! Sizes, counts and durations as people type them.

use std::{fmt, time::Duration};

/// Longer durations are clamped to this, so that adding one to an `Instant` cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A flag's number of bytes. It is shown as Kubernetes writes quantities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub usize);

impl Size {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let bytes =
            text.trim().parse::<bytesize::ByteSize>().ok().and_then(|size| size.0.try_into().ok());
        bytes.map(Self).ok_or("expected a size such as 64Mi, 64MiB or 1G")
    }

    pub fn positive(text: &str) -> Result<Self, &'static str> {
        Some(Self::parse(text)?).filter(|size| size.0 > 0).ok_or("must be at least 1 byte")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() / 10).min(3);
        write!(f, "{}{}", self.0 >> (10 * power), ["", "Ki", "Mi", "Gi"][power as usize])
    }
}

/// A flag's duration, for one whose default is shown.
#[derive(Clone, Copy)]
pub struct Period(pub Duration);

impl Period {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        duration(text).map(Self)
    }

    pub fn whole_seconds(text: &str) -> Result<Self, &'static str> {
        whole_seconds(text).map(Self)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

pub fn count(text: &str) -> Result<usize, &'static str> {
    let count = text.trim().replace(['_', ','], "").parse().ok();
    count.filter(|count| *count > 0).ok_or("expected a whole number of at least 1")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = humantime::parse_duration(text.trim());
    duration
        .map(|d| d.min(MAX_DURATION))
        .map_err(|_| "expected a duration such as 500ms, 30s or 2m")
}

pub fn whole_seconds(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|d| d.as_secs() > 0).ok_or("must be at least 1s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubernetes_and_go_notations_work() {
        assert_eq!(
            ["64Mi", "64MiB", "64 mib", "67108864"].map(Size::parse),
            [Ok(Size(64 << 20)); 4]
        );
        assert_eq!(
            ["90s", "1m30s", "1.5m", "90000ms"].map(duration),
            [Ok(Duration::from_secs(90)); 4]
        );
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        assert!(
            Size::parse("-1").is_err() && duration("5").is_err() && whole_seconds("10ms").is_err()
        );
    }
}
