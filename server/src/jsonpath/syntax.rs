//! A parsed path, and its canonical text.

use std::fmt;

use serde_json::Value;

/// A path to values within an object. It is parsed as kubectl parses a custom column, where the
/// braces and the first dot are optional, and displayed in one spelling that parses back to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path(pub(crate) Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Member(String),
    /// `['a.b']`: the member `a.b` if there is one, and otherwise `b` in `a`, as kubectl reads it.
    Dotted(String),
    /// Counts from the end if it is negative.
    Item(i128),
    /// `[]`, which kubectl reads as `[0]`.
    EmptyBrackets,
    /// Every item of a list, or every member of a map.
    Every,
    Slice {
        start: Option<i128>,
        end: Option<i128>,
        stride: usize,
    },
    /// `..`: a value and all that it contains, at any depth.
    Descendants,
    Union(Vec<Step>),
    Filter(Box<Predicate>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Predicate {
    Exists(Path),
    Compare(Operand, Operator, Operand),
    Not(Box<Predicate>),
    All(Vec<Predicate>),
    Any(Vec<Predicate>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Path(Path),
    Literal(Value),
}

/// An operator comes before those that are a prefix of it, as the parser tries them in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter, strum::IntoStaticStr)]
pub(crate) enum Operator {
    #[strum(serialize = "==")]
    Equal,
    #[strum(serialize = "!=")]
    NotEqual,
    #[strum(serialize = "<=")]
    LessOrEqual,
    #[strum(serialize = ">=")]
    GreaterOrEqual,
    #[strum(serialize = "<")]
    Less,
    #[strum(serialize = ">")]
    Greater,
}

/// Cursors hold a hash of this text, so it must not change.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("@");
        }
        self.0.iter().try_for_each(|step| match step {
            Step::Member(name)
                if !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric()) =>
            {
                write!(f, ".{name}")
            }
            Step::Descendants => write!(f, "{step}"),
            _ => write!(f, "[{step}]"),
        })
    }
}

/// A step without its brackets.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escaped = |name: &str| name.replace('\\', r"\\").replace('\'', r"\'");
        match self {
            Self::Member(name) => write!(f, "'{}'", escaped(name).replace('.', r"\.")),
            Self::Dotted(name) => write!(f, "'{}'", escaped(name)),
            Self::Item(index) => write!(f, "{index}"),
            Self::EmptyBrackets => Ok(()),
            Self::Every => f.write_str("*"),
            Self::Slice { start, end, stride } => {
                let [start, end] =
                    [start, end].map(|at| at.map_or_else(String::new, |at| at.to_string()));
                write!(f, "{start}:{end}:{stride}")
            }
            Self::Descendants => f.write_str(".."),
            Self::Union(steps) => f.write_str(&joined(steps, ",")),
            Self::Filter(predicate) => write!(f, "?{predicate}"),
        }
    }
}

impl fmt::Display for Predicate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Parentheses go only where they must, so that the text nests no deeper than its source.
        let grouped = |inner: &Self| match (self, inner) {
            (_, Self::Exists(_) | Self::Compare(..)) | (Self::Any(_), Self::All(_)) => {
                inner.to_string()
            }
            (Self::Any(_) | Self::All(_), Self::Not(_)) => inner.to_string(),
            _ => format!("({inner})"),
        };
        match self {
            Self::Exists(path) => write!(f, "{path}"),
            Self::Compare(left, operator, right) => {
                write!(f, "{left}{}{right}", <&str>::from(operator))
            }
            Self::Not(inner) => write!(f, "!{}", grouped(inner)),
            Self::All(all) => f.write_str(&joined(all.iter().map(grouped), "&&")),
            Self::Any(any) => f.write_str(&joined(any.iter().map(grouped), "||")),
        }
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.fmt(f),
            Self::Literal(value) => value.fmt(f),
        }
    }
}

fn joined(parts: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    Vec::from_iter(parts.into_iter().map(|part| part.to_string())).join(separator)
}
