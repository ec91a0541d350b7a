//! kubectl's JSONPath, the one dialect of a query's `fields` and of the command line.
//!
//! ```
//! use watchgate_server::jsonpath::{Path, Template};
//!
//! let pod = serde_json::json!({ "ports": [{ "name": "web", "port": 80 }, { "port": 81 }] });
//! let path: Path = r#"ports[?(@.name=="web")].port"#.parse()?;
//! assert_eq!(path.find(&pod)?, [80]);
//! let template: Template = "{range .ports[*]}{.port};{end}".parse()?;
//! assert_eq!(template.render(&pod)?, "80;81;");
//! # Ok::<(), watchgate_server::jsonpath::Error>(())
//! ```
//!
//! `docs/paths.md` has the syntax, and says where it goes beyond kubectl's.

mod find;
mod parse;
mod print;
mod syntax;
mod template;
#[cfg(test)]
mod tests;

pub(crate) use find::Search;
pub(crate) use parse::MAX_STEPS;
pub use parse::split;
pub use print::text;
pub use syntax::Path;
pub(crate) use syntax::Step;
pub use template::Template;

/// Why a text is no path or template, or why one cannot be applied to a value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);
