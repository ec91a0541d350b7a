//! Parses what a caller asks for, and matches objects against it: selectors with the apiserver's
//! syntax and meaning, CEL filters, projections and shards.

mod etag;
mod evaluation;
mod evaluator;
mod field_path;
mod fields;
mod filter;
mod labels;
mod namespaces;
mod parse;
mod projection;
mod selectable;
mod selection;
mod shard;

pub(crate) use etag::Etag;
pub(crate) use evaluation::{Evaluated, Evaluation, NotEvaluated, ViewInput};
pub(crate) use evaluator::Evaluator;
pub(crate) use field_path::FieldPath;
pub(crate) use fields::{FieldSelector, FieldTerm};
pub(crate) use filter::Filter;
pub(crate) use labels::LabelSelector;
pub(crate) use namespaces::Namespaces;
pub(crate) use parse::{Query, RawQuery};
pub(crate) use projection::Projection;
pub(crate) use selectable::SelectableFields;
pub(crate) use selection::{Extensions, Selection};
pub(crate) use shard::Shard;
