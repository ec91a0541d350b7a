//! Label and field selectors, with the apiserver's syntax and meaning.

mod fields;
mod labels;

pub(crate) use fields::{Field, FieldSelector, FieldTerm};
pub(crate) use labels::LabelSelector;
