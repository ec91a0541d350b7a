//! Statistics and their formatting.

/// Interpolates between the nearest samples. It is not a number if there are none.
pub fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let rank = share * sorted.len().saturating_sub(1) as f64;
    match (sorted.get(rank.floor() as usize), sorted.get(rank.ceil() as usize)) {
        (Some(below), Some(above)) => below + (above - below) * rank.fract(),
        _ => f64::NAN,
    }
}

pub fn median(samples: &[f64]) -> f64 {
    percentile(samples, 0.5)
}

/// With commas between the thousands.
pub fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// To about three digits.
pub fn rounded(value: f64) -> String {
    match value {
        ..0.0 => format!("−{}", rounded(-value)),
        _ if value >= 99.95 || value.fract() == 0.0 => grouped(value.round() as usize),
        9.995.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate() {
        assert_eq!(median(&[9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&[4.0, 1.0]), 2.5);
        assert_eq!(percentile(&[0.0, 100.0], 0.99), 99.0);
        assert!(median(&[]).is_nan());
    }

    #[test]
    fn numbers_keep_about_three_digits() {
        let spelled = [0.0, 1.234, 12.34, 99.96, 12_034.5, -3.5].map(rounded);
        assert_eq!(spelled, ["0", "1.23", "12.3", "100", "12,035", "−3.50"]);
    }
}
