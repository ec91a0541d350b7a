//! What a row measured.

use serde::{Deserialize, Serialize};

use super::numbers::{median, percentile, rounded};
use crate::{load::Server, rows::Row};

const SERVERS: [&str; 2] = ["kube-apiserver", "Watchgate"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Column {
    /// What the subject is compared with.
    Reference,
    Subject,
}

impl From<Server> for Column {
    fn from(server: Server) -> Self {
        match server {
            Server::Apiserver => Self::Reference,
            Server::Gateway => Self::Subject,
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

    /// Empty where it would be a ratio of noise.
    pub fn ratio(&self, line: &Line) -> String {
        if self.row.is_within_noise() { String::new() } else { line.ratio() }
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
    /// The rounds of the reference and of the subject.
    pub samples: [Vec<f64>; 2],
}

impl Line {
    fn medians(&self) -> [f64; 2] {
        self.samples.each_ref().map(|samples| median(samples))
    }

    /// Each column's median, with the lowest and the highest round if they differ.
    pub fn cells(&self) -> [String; 2] {
        self.samples.each_ref().map(|samples| {
            let [lowest, highest] = [0.0, 1.0].map(|share| rounded(percentile(samples, share)));
            match samples.len() {
                0 => String::new(),
                _ if lowest == highest => self.quantity(median(samples)),
                _ => format!("{} ({lowest}–{highest})", self.quantity(median(samples))),
            }
        })
    }

    /// Empty if a side is missing, or has a round that is not positive, as when noise exceeds a
    /// subtracted cost.
    fn ratio(&self) -> String {
        let [reference, subject] = self.medians();
        if !self.samples.iter().all(|rounds| percentile(rounds, 0.0) > 0.0) {
            String::new()
        } else if subject == reference {
            "the same".into()
        } else if subject < reference {
            format!("{}× less", rounded(reference / subject))
        } else {
            format!("{}× more", rounded(subject / reference))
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
    fn a_ratio_compares_the_medians_of_rounds_that_are_all_positive() {
        let ratio = |reference: &[f64], subject: &[f64]| {
            let samples = [reference.into(), subject.into()];
            Line { label: String::new(), unit: "ms".into(), samples }.ratio()
        };
        assert_eq!(ratio(&[10.0], &[1.0, 2.0, 9.0]), "5× less");
        assert_eq!(ratio(&[10.0], &[16.0]), "1.60× more");
        assert_eq!(ratio(&[10.0], &[-1.0]), "");
        assert_eq!(ratio(&[], &[501.0]), "");
        assert_eq!(ratio(&[-1_146.0, 1.6, 1_012.0], &[1_303.0]), "");
        assert_eq!(ratio(&[100.0], &[100.0]), "the same");
    }

    #[test]
    fn a_row_within_the_noise_has_no_ratio() {
        let ratio = |row| {
            let mut table = Table::new(row, "");
            table.record(Measure("CPU", "µs"), Column::Reference, 2.0);
            table.record(Measure("CPU", "µs"), Column::Subject, 1_000.0);
            table.ratio(&table.lines[0])
        };
        assert_eq!([Row::Labels, Row::Names].map(ratio), ["500× more", ""]);
    }
}
