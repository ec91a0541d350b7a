//! What a row measured, and whether that meets its targets.

use serde::{Deserialize, Serialize};

use super::numbers::{median, percentile, rounded};
use crate::{load::Server, rows::Row};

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

/// What the subject's median should be.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    None,
    /// Not a cost, so it has no ratio either.
    Context,
    TimesLess(f64),
    AtMostTimes(f64),
    AtMostAbove(f64),
    AtMost(f64),
    /// In every round.
    Zero,
}

/// A label, a unit and a target.
#[derive(Clone, Copy)]
pub struct Measure(pub &'static str, pub &'static str, pub Target);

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
        self.describe(workload, ["kube-apiserver", "Watchgate"]);
    }

    /// Adds one round's figure.
    pub fn record(&mut self, measure: Measure, column: impl Into<Column>, value: f64) {
        let Measure(label, unit, target) = measure;
        let index = self.lines.iter().position(|line| line.label == label).unwrap_or_else(|| {
            let (label, unit) = (label.into(), unit.into());
            self.lines.push(Line { label, unit, target, samples: Default::default() });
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
    pub target: Target,
    /// The rounds of the reference and of the subject.
    pub samples: [Vec<f64>; 2],
}

impl Line {
    pub fn medians(&self) -> [f64; 2] {
        self.samples.each_ref().map(|samples| median(samples))
    }

    /// `None` without a target.
    pub fn is_met(&self) -> Option<bool> {
        let [reference, subject] = self.medians();
        match self.target {
            Target::None | Target::Context => None,
            // A cost that drowned in the noise of the subtraction shows nothing.
            Target::TimesLess(factor) => Some(subject > 0.0 && subject * factor <= reference),
            Target::AtMostTimes(factor) => Some(subject <= reference * factor),
            Target::AtMostAbove(margin) => Some(subject <= reference + margin),
            Target::AtMost(limit) => Some(subject <= limit),
            Target::Zero => Some(percentile(&self.samples[1], 1.0) == 0.0),
        }
    }

    pub fn verdict(&self) -> &'static str {
        self.is_met().map_or("", |met| if met { "met" } else { "missed" })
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

    pub fn ratio(&self) -> String {
        let [reference, subject] = self.medians();
        match self.target {
            Target::Context | Target::Zero => String::new(),
            Target::AtMostAbove(_) if subject >= reference => {
                format!("{} above", self.quantity(subject - reference))
            }
            _ if !(reference > 0.0 && subject > 0.0) => String::new(),
            Target::AtMostTimes(_) => format!("{}×", rounded(subject / reference)),
            _ if subject <= reference => format!("{}× less", rounded(reference / subject)),
            _ => format!("{}× more", rounded(subject / reference)),
        }
    }

    pub fn goal(&self) -> String {
        match self.target {
            Target::None | Target::Context => String::new(),
            Target::TimesLess(1.0) => "no more".into(),
            Target::TimesLess(factor) => format!("{factor}× less"),
            Target::AtMostTimes(factor) => format!("at most {factor}×"),
            Target::AtMostAbove(margin) => format!("at most {} above", self.quantity(margin)),
            Target::AtMost(limit) => format!("at most {}", self.quantity(limit)),
            Target::Zero => "none".into(),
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

    fn judge(target: Target, reference: &[f64], subject: &[f64]) -> String {
        let samples = [reference.into(), subject.into()];
        let line = Line { label: String::new(), unit: "ms".into(), target, samples };
        format!("{}, {}", line.ratio(), line.verdict())
    }

    #[test]
    fn medians_decide() {
        assert_eq!(judge(Target::TimesLess(5.0), &[10.0], &[1.0, 2.0, 9.0]), "5× less, met");
        assert_eq!(judge(Target::TimesLess(1.0), &[10.0], &[20.0]), "2× more, missed");
        assert_eq!(judge(Target::AtMostTimes(1.5), &[10.0], &[16.0]), "1.60×, missed");
        assert_eq!(judge(Target::AtMostAbove(1.0), &[4.0], &[4.5]), "0.50 ms above, met");
        assert_eq!(judge(Target::AtMost(500.0), &[], &[501.0]), ", missed");
    }

    #[test]
    fn one_bad_round_or_no_evidence_is_a_miss() {
        assert_eq!(judge(Target::Zero, &[0.0], &[0.0, 0.0, 1.0]), ", missed");
        assert_eq!(judge(Target::TimesLess(1.0), &[10.0], &[-1.0]), ", missed");
        assert_eq!(judge(Target::TimesLess(1.0), &[10.0], &[]), ", missed");
    }
}
