//! CEL filters.
//!
//! The `cel` crate parses and evaluates, but checks no names or types, bounds no cost, and recurses
//! as deep as its input. So `check` admits only what `library` declares, and `meter` rewrites the
//! expression to charge each value that it handles to a cost budget.

mod check;
mod hint;
mod input;
mod library;
mod macros;
mod meter;
mod terms;
#[cfg(test)]
mod tests;
mod types;

use std::{sync::Arc, thread};

use cel::{ExecutionError, IdedExpr, parser::PrattParser};
use parking_lot::Mutex;

pub(super) use self::{hint::equivalent_filter, input::Input};
use self::{meter::Metered, terms::Term};
use crate::{
    error::Quoted,
    model::{Digest, Document, FieldMask},
};

/// How deep an expression's tree may be. A macro takes up to four levels.
const MAX_DEPTH: usize = 40;
/// The parser's depth limit does not apply to chains such as `1+1+1`, though they make a deep tree.
/// So operators are counted before parsing.
const MAX_OPERATORS: usize = 4096;
/// Likewise for chains such as `a ? b : c ? d : e`, which take much more stack per operator.
const MAX_QUESTION_MARKS: usize = 256;
/// The parser also copies such chains, recursively. So a longer filter is compiled on a thread whose
/// stack grows with its length.
const MAX_BYTES_ON_ANY_STACK: usize = 512;
const STACK_PER_BYTE: usize = 2 << 10;

/// Whether an object matches, or why the filter failed on it. The cause quotes none of its values.
pub(super) type Verdict = Result<bool, Arc<str>>;

pub(crate) struct Filter {
    text: Box<str>,
    digest: Digest,
    metered: Metered,
    terms: Vec<Term>,
    /// The parts of an object that it reads.
    inputs: FieldMask,
    /// On how many objects it failed, and why on the last.
    failures: Mutex<(u64, String)>,
}

impl Filter {
    pub(super) fn compile(text: &str) -> Result<Self, String> {
        if text.bytes().filter(u8::is_ascii_punctuation).count() > MAX_OPERATORS {
            return Err(format!("has more than {MAX_OPERATORS} operators and marks"));
        }
        if text.matches('?').count() > MAX_QUESTION_MARKS {
            return Err(format!("has more than {MAX_QUESTION_MARKS} question marks"));
        }
        if text.len() <= MAX_BYTES_ON_ANY_STACK {
            return Self::compile_here(text);
        }
        thread::scope(|scope| {
            let builder =
                thread::Builder::new().stack_size((1 << 20) + text.len() * STACK_PER_BYTE);
            let compiling = builder.spawn_scoped(scope, || Self::compile_here(text)).ok();
            let compiled = compiling.and_then(|compiling| compiling.join().ok());
            compiled.unwrap_or_else(|| Err("is too long for the memory that is free".into()))
        })
    }

    fn compile_here(text: &str) -> Result<Self, String> {
        let mut expression = parse(text)?;
        let inputs = check::check(&mut expression, text)?;
        Ok(Self {
            text: text.into(),
            digest: Digest::of(text),
            terms: Term::required_by(&expression),
            metered: Metered::new(expression)?,
            inputs,
            failures: Mutex::default(),
        })
    }

    /// About what it takes in memory.
    pub fn size(&self) -> usize {
        self.metered.size + 3 * self.text.len()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn inputs(&self) -> &FieldMask {
        &self.inputs
    }

    pub(super) fn reads_only_metadata(&self) -> bool {
        self.inputs.is_within_metadata()
    }

    pub(super) fn digest(&self) -> Digest {
        self.digest
    }

    pub fn failures(&self) -> (u64, String) {
        self.failures.lock().clone()
    }

    pub(super) fn record_failure(&self, problem: &str) {
        let mut failures = self.failures.lock();
        if failures.0 == 0 {
            let filter = &self.text[..self.text.floor_char_boundary(200)];
            tracing::info!(
                filter,
                problem,
                "a filter failed on an object, which so does not match"
            );
        }
        *failures = (failures.0 + 1, problem.into());
    }

    /// Whether it is false on the object, as far as that shows without running it.
    pub(super) fn rules_out(&self, object: &Document) -> bool {
        self.terms.iter().any(|term| term.rules_out(object))
    }

    /// `None` if it costs more than the budget.
    pub(super) fn run(&self, input: &Input, budget: usize) -> Option<Verdict> {
        let Some(object) = &input.value else {
            return Some(Err("the object is nested too deeply".into()));
        };
        // The crate's messages quote values, so only what the filter itself says is passed on.
        let problem = match self.metered.run(object.as_ref(), budget)? {
            Ok(Some(matches)) => return Some(Ok(matches)),
            Ok(None) => "its value is not a boolean".into(),
            Err(ExecutionError::NoSuchKey(key)) if self.text.contains(&**key) => {
                format!("no such key: {}", Quoted(&key))
            }
            Err(ExecutionError::NoSuchKey(_)) => "no such key".into(),
            Err(ExecutionError::NoSuchOverload(types)) => types.to_string(),
            Err(ExecutionError::IndexOutOfBounds(_)) => "an index is out of bounds".into(),
            Err(ExecutionError::FunctionError { function, .. }) if function == "#compile" => {
                "a pattern is invalid or too large".into()
            }
            Err(ExecutionError::FunctionError { function, .. }) if !function.is_empty() => {
                format!("{} cannot take the value that it got", Quoted(&function))
            }
            Err(_) => "an operator or function cannot take the value that it got".into(),
        };
        Some(Err(problem.into()))
    }
}

fn parse(text: &str) -> Result<IdedExpr, String> {
    let parser = PrattParser::new().enable_optional_syntax(true).enable_ident_escape_syntax(true);
    let parser = parser.max_recursion_depth(MAX_DEPTH as u16).error_recovery_limit(1);
    parser.parse(text).map_err(|errors| {
        let first = errors.errors.iter().min_by_key(|error| (error.pos.0 < 1, error.pos));
        let ((line, column), message) = first.map_or(((1, 1), ""), |e| (e.pos, &e.msg));
        let message = message.replace(char::is_control, " ");
        format!("at line {}, column {}: {message:.200}", line.max(1), column.max(1))
    })
}
