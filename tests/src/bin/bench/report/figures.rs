//! What a row measured.

use serde::{Deserialize, Serialize};

use super::numbers::{median, percentile, rounded};
use crate::{load::Server, rows::Row};

const SERVERS: [&str; 2] = ["kube-apiserver", "Watchgate"];
/// A side whose rounds differ by more than this factor has no one figure to divide by.
const STEADY: f64 = 1.15;
const TIMES: [&str; 3] = ["µs", "ms", "s"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Column {
    /// What the subject is compared with.
    Reference,
    Subject,
    Limit,
}

impl From<Server> for Column {
    fn from(server: Server) -> Self {
        match server {
            Server::Apiserver => Self::Reference,
            Server::Gateway => Self::Subject,
            Server::Limit => Self::Limit,
        }
    }
}

/// A label and a unit.
#[derive(Clone, Copy)]
pub struct Measure<'a>(pub &'a str, pub &'a str);

#[derive(Serialize, Deserialize)]
pub struct Table {
    pub row: Row,
    pub workload: String,
    pub columns: [String; 2],
    pub conditions: String,
    pub lines: Vec<Line>,
}

impl Table {
    pub fn new(row: Row, conditions: &str) -> Self {
        let (workload, columns, lines) = Default::default();
        Self { row, workload, columns, conditions: conditions.into(), lines }
    }

    pub fn describe(&mut self, workload: String, columns: [&str; 2]) {
        (self.workload, self.columns) = (workload, columns.map(String::from));
    }

    pub fn beside_apiserver(&mut self, workload: String) {
        self.describe(workload, SERVERS);
    }

    pub fn is_beside_apiserver(&self) -> bool {
        self.columns == SERVERS
    }

    /// Adds one round's figure.
    pub fn record(&mut self, measure: Measure, column: impl Into<Column>, value: f64) {
        let Measure(label, unit) = measure;
        let index = self.lines.iter().position(|line| line.label == label).unwrap_or_else(|| {
            let (label, unit) = (label.into(), unit.into());
            self.lines.push(Line { label, unit, samples: Default::default() });
            self.lines.len() - 1
        });
        // JSON has no notation for the others.
        if value.is_finite() {
            self.lines[index].samples[column.into() as usize].push((value * 1e3).round() / 1e3);
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Line {
    pub label: String,
    pub unit: String,
    /// The rounds of each [`Column`].
    pub samples: [Vec<f64>; 3],
}

impl Line {
    /// Each column's median, with the lowest and the highest round if they differ.
    pub fn cells(&self) -> [String; 3] {
        self.samples.each_ref().map(|samples| {
            let [lowest, highest] = [0.0, 1.0].map(|share| rounded(percentile(samples, share)));
            match samples.len() {
                0 => String::new(),
                _ if lowest == highest => self.quantity(median(samples)),
                _ => format!("{} ({lowest}–{highest})", self.quantity(median(samples))),
            }
        })
    }

    /// How the subject compares with another column, as far as the rounds show. It is a range unless
    /// both are steady, and empty if a side is missing or zero, or is a time that was taken once.
    pub fn ratio(&self, to: Column) -> String {
        let sides = [&self.samples[Column::Subject as usize], &self.samples[to as usize]];
        let spread = |rounds: &Vec<f64>| [0.0, 0.5, 1.0].map(|share| percentile(rounds, share));
        let least_rounds = if TIMES.contains(&&*self.unit) { 2 } else { 1 };
        if !sides.iter().all(|rounds| rounds.len() >= least_rounds && spread(rounds)[0] > 0.0) {
            return String::new();
        }
        let ([low, middle, high], smaller, word) = match sides.map(spread) {
            [subject, other] if subject[2] < other[0] => (other, subject, "less"),
            [subject, other] if subject[0] > other[2] => (subject, other, "more"),
            [subject, other] if subject == other => return "the same".into(),
            _ => return "within the spread".into(),
        };
        match high <= STEADY * low && smaller[2] <= STEADY * smaller[0] {
            true => format!("{}× {word}", rounded(middle / smaller[1])),
            false => {
                format!("{}–{}× {word}", rounded(low / smaller[2]), rounded(high / smaller[0]))
            }
        }
    }

    pub fn quantity(&self, value: f64) -> String {
        let space = if self.unit.starts_with(char::is_alphabetic) { " " } else { "" };
        format!("{}{space}{}", rounded(value), self.unit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_says_no_more_than_the_rounds_show() {
        for (unit, reference, subject, expected) in [
            ("ms", &[10.0, 11.0, 10.0][..], &[2.0, 2.0][..], "5× less"),
            ("ms", &[10.0, 10.0], &[16.0, 16.0], "1.60× more"),
            ("ms", &[10.0, 20.0], &[1.0, 2.0, 5.0], "2–20× less"),
            ("ms", &[10.0, 12.0], &[11.0, 30.0], "within the spread"),
            ("ms", &[-1_146.0, 1.6, 1_012.0], &[1_303.0, 1_303.0], ""),
            ("ms", &[], &[501.0, 501.0], ""),
            ("ms", &[10.0], &[20.0], ""),
            ("MiB", &[10.0], &[20.0], "2× more"),
            ("", &[100.0], &[100.0], "the same"),
        ] {
            let samples = [reference.into(), subject.into(), Vec::new()];
            let line = Line { label: String::new(), unit: unit.into(), samples };
            assert_eq!(line.ratio(Column::Reference), expected);
        }
    }
}
