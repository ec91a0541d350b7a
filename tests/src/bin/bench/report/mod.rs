//! Figures, and how they reach the terminal and the docs.

mod chart;
mod conditions;
mod figures;
mod numbers;
mod results;
mod text;

pub use conditions::conditions;
pub use figures::{Column, Measure, Table};
pub use numbers::{grouped, median, percentile};
pub use results::Results;
pub use text::plain;
