//! How an object's name and times are shown, whatever its kind.

use kube::core::TypeMeta;
use watchgate_client::RawObject;

pub struct Summary {
    /// As in `kubectl get -o name`: `deployment.apps/web`.
    pub qualified_name: String,
}

impl Summary {
    pub fn of(object: &RawObject) -> Self {
        let TypeMeta { api_version, kind } = object.decode().unwrap_or_default();
        let (kind, name) = (kind.to_lowercase(), object.name());
        let qualified_name = match api_version.split_once('/') {
            Some((group, _)) => format!("{kind}.{group}/{name}"),
            None => format!("{kind}/{name}"),
        };
        Self { qualified_name }
    }
}

/// A duration as kubectl shows it: in one or two units, and the longer the coarser.
pub fn age(seconds: i64) -> String {
    const MINUTE: i64 = 60;
    const HOUR: i64 = 60 * MINUTE;
    const DAY: i64 = 24 * HOUR;
    const YEAR: i64 = 365 * DAY;
    let [s, m, h, d, y] = [(1, 's'), (MINUTE, 'm'), (HOUR, 'h'), (DAY, 'd'), (YEAR, 'y')];
    let ranges = [
        (2 * MINUTE, s, s),
        (10 * MINUTE, m, s),
        (3 * HOUR, m, m),
        (8 * HOUR, h, m),
        (2 * DAY, h, h),
        (8 * DAY, d, h),
        (2 * YEAR, d, d),
        (8 * YEAR, y, d),
    ];
    // Clocks may be a second apart.
    if seconds < -1 {
        return "<invalid>".into();
    }
    let seconds = seconds.max(0);
    let range = ranges.into_iter().find(|(end, ..)| seconds < *end);
    let (_, (major, major_unit), (minor, minor_unit)) = range.unwrap_or((i64::MAX, y, y));
    match seconds % major / minor {
        0 => format!("{}{major_unit}", seconds / major),
        rest => format!("{}{major_unit}{rest}{minor_unit}", seconds / major),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_durations_keep_their_seconds() {
        let shown = [-2, -1, 119, 120, 599, 600, 10_799, 10_860].map(age);
        assert_eq!(shown, ["<invalid>", "0s", "119s", "2m", "9m59s", "10m", "179m", "3h1m"]);
    }
}
